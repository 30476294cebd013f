"""plait's own kernel for a step on blocks. It takes every step with at most 32 modes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from plait._backends.native.blocks.paths import choose_paths, may_tile, parts_for
from plait._backends.native.blocks.table import TableLaunch
from plait._core.choice import Candidate, Declined, Offers
from plait._core.kernel import GpuKernel
from plait._core.program import Launch, Program, Slot
from plait._problems.block_step import Blocks, BlockStep, row_major
from plait._problems.step import rounded_up
from plait._runtime.cuda.launch import WARP
from plait._runtime.numbers.contraction_types import widened

_PART = -1  # the label of the parts of a sum


def offers(step: BlockStep) -> Offers[GpuKernel]:
    if (modes := len(step.spaces.kept) + len(step.spaces.terms)) > WARP - 1:
        return [Declined(f"the step has {modes} indices that cannot be merged, and the limit is {WARP - 1}")]
    others = [Candidate(name, partial(kernel_for, step, name == "tiles")) for name in ("tiles", "elements")]
    return [Candidate("table", partial(kernel_for, step), step.suits_a_library), *others * may_tile(step)]


def kernel_for(step: BlockStep, tiles: bool | None = None) -> GpuKernel:
    paths = choose_paths(step, tiles)
    parts = parts_for(step, paths, int(paths.warps.sum()))
    if parts > 1:
        output = step.output
        partial_sums, size = row_major(*output[:3], step.units, widened(output.dtype))
        parts = int(min(parts, step.room / max(size * partial_sums.dtype.itemsize, 1) - 1))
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
    adding = replace(step, inputs=(stacked,), factors=(np.arange(count),), starts=np.arange(count + 1))
    return TableLaunch(adding, choose_paths(adding))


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
