"""The CUDA sources, and the name of each kernel in them."""

from pathlib import Path

from plait._runtime.arrays import DType
from plait._runtime.launch import KernelName


def kernel(function: str, *template_arguments: DType | int) -> KernelName:
    return KernelName(Path(__file__).with_name(f"{function}.cu"), function, template_arguments)
