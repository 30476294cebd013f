"""A run of `plait bench --einsum`."""

import re
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from rich.console import Console

from plait._bench.einsum.case import EinsumCase, EinsumResult
from plait._bench.einsum.contenders import ONE_CALL, everyone
from plait._errors import InvalidValueError, OutOfMemoryError
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.numbers.sparse_types import matrix_dtype
from plait._runtime.places import Place


def parse_shapes(words: Sequence[str]) -> list[tuple[int, ...]]:
    """Parses shapes. `2x3 4`, `2,3 4`, `2x3,4` and `(2, 3) (4,)` are the same, and a scalar's shape is `()`."""
    text = " ".join(words)
    if "(" in text or "[" in text:
        groups, rest = re.findall(r"[(\[]([^()\[\]]*)[)\]]", text), re.sub(r"[(\[][^()\[\]]*[)\]]", "", text)
        if re.search(r"\w", rest):  # some shapes are bare
            groups = [word.strip("()[]") for word in words]
    else:
        groups = re.split(r"[\s,;]+" if re.search("[xX\u00d7]", text) and len(words) == 1 else r"[\s;]+", text.strip())
    shapes = [re.split(r"[\s,xX\u00d7]+", group.strip(" ,")) if group.strip() else [] for group in groups]
    if not words or not all(extent.isdecimal() for shape in shapes for extent in shape):
        raise InvalidValueError(f"--shapes {text}: give one shape for each operand, such as 200x300 300x64")
    return [tuple(map(int, shape)) for shape in shapes]


class EinsumSuite:
    baseline, plain_call = "the fastest peer", ONE_CALL.name

    def __init__(self, subscripts: str, shapes: Sequence[str], device: str, dtype: str | None) -> None:
        self._subscripts, self._shapes = subscripts, parse_shapes(shapes)
        self._dtype = matrix_dtype(np.dtype(float), dtype)
        self._place = place = Place.on(resolve_device(device, CPU))
        self.hardware = place.gpu.name if place.gpu else "the CPU"
        self.work = f"A contraction on {self.hardware}"

    def run(self, progress: Console) -> list[EinsumResult]:
        gpu = self._place.gpu
        try:
            with gpu.made_current() if gpu else nullcontext():
                return EinsumCase(self._subscripts, self._shapes, self._dtype, self._place).measure(everyone(bool(gpu)))
        except MemoryError as error:
            raise OutOfMemoryError(f"not enough memory to time it: {error}") from None
