"""plait's own kernel for a step on blocks. It takes every step with at most 31 modes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from plait._backends.native.blocks.paths import Paths, parts_for, paths_for
from plait._backends.native.blocks.table import TableLaunch
from plait._core.choice import Candidate, Declined, Offers
from plait._core.kernel import GpuKernel
from plait._core.program import Launch, Program, Slot
from plait._problems.block_step import Blocks, BlockStep, row_major
from plait._problems.step import rounded_up
from plait._runtime.cuda.launch import WARP
from plait._runtime.numbers.sparse_types import sum_dtype

_PART = -1  # the label of the parts of a sum
_HOPELESS = 1.6  # times the best estimate


def offers(step: BlockStep) -> Offers[GpuKernel]:
    if (modes := len(step.spaces.kept) + len(step.spaces.terms)) > WARP - 1:
        return [Declined(f"the step has {modes} indices that cannot be merged, and the limit is {WARP - 1}")]
    found = paths_for(step)
    close = (each for each in found if each.cost <= _HOPELESS * found[0].cost)
    return [Candidate(each.name, partial(_build, step, each), step.suits_a_library) for each in close]


def _build(step: BlockStep, paths: Paths) -> GpuKernel:
    parts = parts_for(step, paths)
    if parts > 1:
        output = step.output
        partial_sums, size = row_major(*output[:3], step.units, sum_dtype(output.dtype))
        parts = int(min(parts, step.room / (size * partial_sums.dtype.itemsize) - 1)) if size else 1
    if parts <= 1:
        return TableLaunch(step, paths)
    first = TableLaunch(replace(step, output=partial_sums, adds=False), paths, parts, size)
    return _InParts(step, first, _adding(step, partial_sums, parts, size), parts, size * partial_sums.dtype.itemsize)


def _adding(step: BlockStep, sums: Blocks, parts: int, size: int) -> TableLaunch:
    """Gives the launch that adds the parts' results, which lie `size` elements apart."""
    count = len(sums.offsets)
    firsts = zip((0, parts, size), (sums.coordinates, sums.extents, sums.strides), strict=True)
    coordinates, extents, strides = (np.vstack([np.full(count, first), rest]) for first, rest in firsts)
    stacked = sums._replace(labels=(_PART, *sums.labels), coordinates=coordinates, extents=extents, strides=strides)
    numbers, reach = np.arange(count + 1), max(step.reach, parts * size)
    adding = replace(step, inputs=(stacked,), factors=(numbers[:-1],), starts=numbers, reach=reach)
    return TableLaunch(adding, paths_for(adding)[0])


class _InParts(Program):
    def __init__(self, step: BlockStep, first: TableLaunch, adding: TableLaunch, parts: int, part_bytes: int) -> None:
        assert step.place.gpu
        *inputs, output, scratch = map(Slot, range(len(step.tensors) + 1))
        launches = [Launch(first, [*inputs, scratch]), Launch(adding, [scratch, output], is_scaled=True)]
        description = f"{first.description}, in {parts} parts"
        super().__init__(step.place.gpu, launches, description, rounded_up(parts * part_bytes))
        self._table_bytes = first.workspace_bytes + adding.workspace_bytes

    @property
    def workspace_bytes(self) -> int:
        return self._table_bytes
