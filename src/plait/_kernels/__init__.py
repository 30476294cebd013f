"""The CUDA sources, and the name of each kernel in them."""

import re
from functools import cache
from pathlib import Path

from plait._runtime.arrays import DType
from plait._runtime.cuda.launch import KernelName

# A kernel's name is the first word after its launch bounds.
_DEFINITION = re.compile(r"^__global__ .*?\)\s+(\w+)\(", re.MULTILINE | re.DOTALL)


@cache
def sources() -> dict[str, Path]:
    """Returns the file of each kernel, by its name."""
    files = sorted(Path(__file__).parent.glob("*/*.cu"))
    return {function: file for file in files for function in _DEFINITION.findall(file.read_text(encoding="utf-8"))}


@cache
def kernel(function: str, *template_arguments: DType | int) -> KernelName:
    return KernelName(sources()[function], function, template_arguments)
