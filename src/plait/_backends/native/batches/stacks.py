"""The kernel for every problem on a batch. It brings the operands into the form of stacks.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from operator import mul

from plait._backends.native.batches.launches import BatchLaunch, Walk, launch_for
from plait._core.kernel import GpuKernel
from plait._problems.batches import BatchProblem
from plait._problems.layouts import LONGEST_STRIDE
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.scalars import Factor, factor_fields


class OnStacks(GpuKernel):
    """A launch has two leading axes. Those that do not merge into two take a launch each."""

    def __init__(self, problem: BatchProblem) -> None:
        self._problem, self._walk = problem, Walk.of(problem.pattern, problem.order)
        self._longest_run = problem.width | max(ALIGNMENT // problem.dtypes[-1].itemsize, 1)
        if problem.members and (problem.width or problem.gives_values):
            run = self._longest_run
            for place in problem.dense_places:
                run |= ALIGNMENT // problem.dtypes[place].itemsize
            likely = self._launch_for(problem.members, problem.members, run)
            self.description, self.scratch_bytes = likely.description, likely.scratch_bytes(self._walk)

    def _launch_for(self, members: int, inner: int, run: int) -> BatchLaunch:
        problem = self._problem
        kind = type(problem), problem.variant, self._walk.index_dtype, problem.dtypes, members, inner, problem.width
        return launch_for(problem.gpu, *kind, run & -run)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Sequence[int]], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        problem, scalars = self._problem, [*factor_fields(alpha), *factor_fields(beta)]
        batch, strides = _merged(problem.batch, strides)
        members, inner, scratch = math.prod(batch[-2:]), math.prod(batch[-1:]), addresses[-1] * bool(self.scratch_bytes)
        for index in product(*map(range, batch[:-2])):
            stacks = [
                (address + sum(map(mul, index, own)), *(0, 0, *own)[-4:])
                for address, own in zip(addresses, strides, strict=False)
            ]
            run = self._longest_run
            for place in problem.dense_places:
                run |= run_bits(stacks[place], problem.dtypes[place].itemsize)
            launch = self._launch_for(members, inner, run)
            launch(launch.sizes(self._walk), scratch, stream, [*sum(stacks, ()), *scalars])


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


def run_bits(stack: Sequence[int], size: int) -> int:
    """Gives a number whose lowest bit says how many neighbours in a row a thread can load at once."""
    address, outer, inner, down, across = stack
    if across != size or not -LONGEST_STRIDE < down < LONGEST_STRIDE:
        return 1
    return (address | outer | inner | down | ALIGNMENT) // size
