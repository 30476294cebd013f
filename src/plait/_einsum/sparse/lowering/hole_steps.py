"""The steps that clear the places where a contraction has no term (see holes.py)."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._core.program import Launch
from plait._einsum.sparse.lowering.buffers import Buffers
from plait._einsum.sparse.lowering.steps import OnArrays, Settings, Step, index_along
from plait._kernels import kernel
from plait._matrix.pattern import Gaps
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, blocks_for, lanes_for, launch
from plait._runtime.numbers.scalars import factor_of
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

ROWS_A_GROUP, ITEMS_A_THREAD = 4, 8
_WORDS = [*map(np.dtype, ("complex128", "uint64", "uint32", "uint8"))]


class Put(OnArrays):
    """This step writes its source at some places along one axis, as the inverse of `Gather`."""

    def __init__(self, place: Place, source: int, places: Array, target: int, axis: int) -> None:
        super().__init__(place, source, target)
        self._index = index_along(axis, places)

    def _write(self, source: Array, target: Array) -> None:
        target[self._index] = source


class PutZeros(Put):
    """This step writes zeros. Its source is a single zero."""

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        if self._gpu and arrays[self._target].flags.c_contiguous:
            zero_rows(self._gpu, arrays[self._target], self._index[-1], len(self._index) - 1, stream)
        else:
            super().run(arrays, alpha, beta, stream)

    def explain(self) -> list[str]:
        return ["zeros where there is no term"]


def zero_rows(gpu: Gpu, target: Array, places: Array, axis: int, stream: int) -> None:
    """Writes zeros at those places along one axis of a contiguous array, several times faster than CuPy's indexing."""
    batch, row_bytes = math.prod(target.shape[:axis]), math.prod(target.shape[axis + 1 :]) * target.itemsize
    word = next(each for each in _WORDS if not (gpu.address(target) | row_bytes) % each.itemsize)
    lanes = lanes_for(width := row_bytes // word.itemsize)
    blocks = blocks_for(blocks_for(batch * len(places), ROWS_A_GROUP) * lanes)
    arguments = target, batch, target.shape[axis], width, places, len(places), lanes.bit_length() - 1
    launch(gpu, kernel("zero_rows", word, ROWS_A_GROUP), blocks, stream, *arguments)


class CopyWithZeros(OnArrays):
    """This step copies an array, but writes `zero` at the gaps along one axis."""

    def __init__(self, place: Place, source: int, gaps: Gaps, target: int, axis: int, zero: Array) -> None:
        super().__init__(place, source, target)
        self._gaps, self._axis, self._zero = gaps, axis, zero

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        source = arrays[self._source]
        if self._gpu and source.ndim == 1 and source.flags.c_contiguous and source.itemsize >= 4:
            copy_with_zeros(self._gpu, source, self._gaps.mask, arrays[self._target], stream)
        else:
            super().run(arrays, alpha, beta, stream)

    def _write(self, source: Array, target: Array) -> None:
        if self._gpu:
            mask = self._gaps.mask.reshape(-1, *[1] * (target.ndim - self._axis - 1))
            _selecting_kernel(self._gpu.xp)(mask, self._zero, source, target)
        else:
            target[...] = source
            target[index_along(self._axis, self._gaps.places)] = self._zero

    def explain(self) -> list[str]:
        return ["a copy, with zeros where there is no term"]


def copy_with_zeros(gpu: Gpu, source: Array, mask: Array, target: Array, stream: int) -> None:
    """Copies a contiguous vector of elements of 4 bytes or more. CuPy's kernel has too few loads in flight for them."""
    word = next(each for each in _WORDS if each.itemsize == source.itemsize)
    blocks = blocks_for(len(source), BLOCK * ITEMS_A_THREAD)
    launch(gpu, kernel("copy_with_zeros", word, ITEMS_A_THREAD), blocks, stream, source, mask, target, len(source))


@cache
def _selecting_kernel(cupy: Any) -> Any:
    """Gives a `where` that takes an `out`. `cupy.where` takes none, so a plan could not be captured with it."""
    return cupy.ElementwiseKernel("bool is_first, T first, T second", "T y", "y = is_first ? first : second", "pick")


class IfBeta(Step):
    """This step runs another only in the calls that add to the old result."""

    is_last = True

    def __init__(self, step: Step) -> None:
        self._step, step.is_last = step, True

    def prepare(self, arrays: list[Any], settings: Settings, room: int | None, alpha: Any, beta: Any) -> None:
        self._step.prepare(arrays, settings._replace(tune=False), room, alpha, beta)

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        if factor_of(beta, "beta"):
            self._step.run(arrays, alpha, beta, stream)

    def launches(self, buffers: Buffers, adds: bool) -> list[Launch]:
        return self._step.launches(buffers, adds) if adds else []

    def close(self) -> None:
        self._step.close()
