"""The operands of a batch as stacks.cuh takes them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from operator import mul
from typing import Any, TypeAlias

from plait._core.kernel import GpuKernel
from plait._problems.batches import BatchProblem
from plait._problems.layouts import LONGEST_STRIDE
from plait._runtime.arrays import ALIGNMENT, DType
from plait._runtime.numbers.scalars import Factor, factor_fields

Stack: TypeAlias = list[Any]  # the address, and the strides of two leading axes, of rows and of columns


class OnStacks(GpuKernel, ABC):
    """A launch has two leading axes. Those that do not merge into two take a launch each."""

    def __init__(self, problem: BatchProblem) -> None:
        self.problem = problem

    @abstractmethod
    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        """`batch` has the fields of `Batch`, and `scalars` the last ones of `Output`."""

    def run(
        self, addresses: Sequence[int], strides: Sequence[Sequence[int]], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        batch, scalars = self.problem.batch, [*factor_fields(alpha * 1.0), *factor_fields(beta * 1.0)]  # no integers
        scratch = addresses[-1] if self.scratch_bytes else 0
        if len(batch) > 1:
            batch, strides = _merged(batch, strides)
        outer, inner = (1, 1, *batch)[-2:]
        for index in product(*map(range, batch[:-2])):
            stacks = [
                [address + sum(map(mul, index, own)) if index else address, *(0, 0, *own)[-4:]]
                for address, own in zip(addresses, strides, strict=False)
            ]
            self._launch([outer * inner, inner], stacks, scalars, scratch, stream)


def _merged(batch: tuple[int, ...], strides: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], list[list[int]]]:
    extents: list[int] = []
    axes: list[int] = []
    for axis, extent in enumerate(batch):
        if extent == 1:
            continue
        if axes and all(own[axes[-1]] == own[axis] * extent for own in strides):
            extents[-1], axes[-1] = extents[-1] * extent, axis
        else:
            extents.append(extent)
            axes.append(axis)
    return tuple(extents), [[own[axis] for axis in (*axes, -2, -1)] for own in strides]


def longest_run(width: int, result: DType, *operands: tuple[Stack, DType]) -> int:
    """Gives how many neighbours in a row a thread can load at once from each operand, and store to the result."""
    bits = width | max(ALIGNMENT // result.itemsize, 1)
    for (address, outer, inner, down, across), dtype in operands:
        if across != (size := dtype.itemsize) or abs(down) >= LONGEST_STRIDE:
            return 1
        bits |= (address | outer | inner | down | ALIGNMENT) // size
    return bits & -bits
