"""A contraction of two tensors by tiles.cu: the order of each space, the panels' layouts, and the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from plait._backends.native.contractions.tilings import DEPTH, Tiling, has_tensor_cores
from plait._backends.shared.contractions.launches import OneLaunch, conjugation_bits
from plait._backends.shared.contractions.loops import in_parts, parts_fields
from plait._backends.shared.contractions.spaces import Space, divisor, encode, following, interleaved
from plait._backends.shared.contractions.staging import with_copies
from plait._core.kernel import GpuKernel
from plait._core.program import Launch, Program, Slot
from plait._kernels import kernel
from plait._problems.step import Mode, Step, rounded_up
from plait._runtime.cuda.launch import blocks_for
from plait._runtime.numbers.contraction_types import sum_dtype

_A, _B, _C = range(3)
_SECTOR_RUN = 4
_FEWEST_BYTES_TO_PACK = 1 << 26  # of the largest tensor, so that a launch more does not count
_SMALL_SHARE = 32


class _Panel(NamedTuple):
    """This mirrors `PanelLayout` in panel.cuh."""

    start: int
    along_terms: int
    term_stride: int
    spread: int
    in_pairs: int

    @property
    def end(self) -> int:
        return self.start + self.term_stride * DEPTH


def tiles_kernel(step: Step, tiling: Tiling) -> GpuKernel:
    return with_copies(step, _small_inputs_that_lie_badly(step), partial(_oriented, tiling))


def _small_inputs_that_lie_badly(step: Step) -> dict[int, list[int]]:
    """Gives the copies of small inputs that lie badly. Packed with its terms fastest, one suits any order of lines."""
    largest, copies = max(map(step.bytes_of, (_A, _B, _C))), {}
    for tensor, lines in ((_A, step.groups.rows), (_B, step.groups.columns)):
        nbytes, fastest = step.bytes_of(tensor), _fastest(step, tensor)
        conflicts = _fastest(step, _C) in lines and _fastest(step, _C) != fastest
        is_small = largest >= max(_FEWEST_BYTES_TO_PACK, _SMALL_SHARE * nbytes) and 4 * nbytes <= step.whole_room
        if is_small and fastest in lines and (conflicts or not has_tensor_cores(step)):
            own = step.places_of(tensor)
            terms = [
                place for place in step.places_of(1 - tensor) if place in own and not step.modes[place].strides[_C]
            ]
            copies[tensor] = [*terms, *(place for place in own if place not in terms)]
    return copies


def _oriented(tiling: Tiling, step: Step) -> GpuKernel:
    inner = in_parts(step.swapped() if tiling.swapped else step, tiling.parts, partial(_one_launch, tiling))
    if not tiling.swapped:
        return inner
    swapping = Launch(inner, [Slot(_B), Slot(_A), Slot(_C)], is_scaled=True, scratch=Slot(_C + 1))
    return Program(step.gpu, [swapping], inner.description, inner.scratch_bytes)


def _one_launch(tiling: Tiling, step: Step, parts: int) -> GpuKernel:
    tile, groups = tiling.tile, step.groups
    rows = _space(step, groups.rows, _C, _A, max(_spread_run(tile.rows), _SECTOR_RUN))
    columns = _space(step, groups.columns, _C, _B, _SECTOR_RUN)
    terms = _space(step, groups.terms, _B, _A, _SECTOR_RUN)
    batches = following(groups.batches, max((_A, _B, _C), key=step.bytes_of))
    spaces = [rows, columns, terms, batches]
    a = _panel(step, _A, spaces, tile.rows, start=0)
    b = _panel(step, _B, spaces, tile.columns, start=a.end)
    row_tiles, column_tiles = blocks_for(rows.size, tile.rows), blocks_for(columns.size, tile.columns)
    blocks, encoded = row_tiles * column_tiles * batches.size, encode(step, spaces)
    types = step.tensors[_A].dtype, sum_dtype(step.dtype), step.dtype
    resident = tile.resident if types[1] == np.float64 else max(tile.resident - 1, 2)  # others need more registers
    resident = min(resident, tile.resident_for(step))
    name = kernel("tiles", encoded.index_dtype, encoded.capacity, *types, *tile._replace(resident=resident))
    fields = [
        *encoded.spaces,
        *(rows.size, columns.size, terms.size),
        *parts_fields(step, blocks, rounded_up(blocks_for(terms.size, parts), DEPTH)),
        *divisor(row_tiles),
        *divisor(column_tiles),
        *(*a, *b, b.end),
        *(_in_pairs(step, _C, spaces, columns), conjugation_bits(step)),
        *encoded.modes,
    ]
    return OneLaunch(step, tiling.name, name, blocks * parts, fields, tile.stages * b.end * types[1].itemsize)


def _fastest(step: Step, tensor: int) -> Mode | None:
    """Gives the tensor's fastest mode other than a batch, since a block works on only one batch."""
    return next((mode for mode in step.modes_of(tensor) if not all(mode.strides)), None)


def _space(step: Step, modes: list[Mode], first: int, second: int, run: int) -> Space:
    """Orders the modes after whichever of the two tensors that have them has its fastest mode among them."""
    leading = {tensor: mode for tensor in (first, second) if (mode := _fastest(step, tensor)) in modes}
    if len(leading) == 2 and (leading[first] != leading[second] or leading[first].extent < run):
        return interleaved(modes, first, run, second)
    return following(modes, max(leading or (first, second), key=step.bytes_of))


def _spread_run(lines: int) -> int:
    """Gives the run for a spread panel, or 0. A thread reads every eighth line, so the run must divide that."""
    return lines // 16 if lines in (64, 128) else 0


def _panel(step: Step, tensor: int, spaces: Sequence[Space], lines: int, start: int) -> _Panel:
    own, terms, slots = spaces[tensor], spaces[2], rounded_up(lines, 16)
    if _fastest(step, tensor) in step.groups.terms:
        return _Panel(start, True, slots, False, _in_pairs(step, tensor, spaces, terms))
    spread = own.first_run == _spread_run(lines) != 0 and own.modes[0].strides[tensor] != 1
    in_pairs = _in_pairs(step, tensor, spaces, own, own.first_run if spread else 1)
    return _Panel(start, False, slots + 4 + spread * rounded_up(slots // 8, 16), spread, in_pairs)


def _in_pairs(step: Step, tensor: int, spaces: Sequence[Space], along: Space, distance: int = 1) -> bool:
    """Says whether, in one space, each number and the one `distance` after it are aligned neighbours in the tensor."""
    kind, passed = step.tensors[tensor], 1
    odd = [mode for space in spaces for mode in space.modes if mode.strides[tensor] % 2]
    for mode in along.modes:
        if passed == distance:
            is_whole = mode.extent % 2 == 0 and (not mode.strides[-1] or along.cut_extent % 2 == 0)
            return (
                is_whole and odd == [mode] and mode.strides[tensor] == 1 and kind.alignment >= 2 * kind.dtype.itemsize
            )
        passed *= mode.extent
    return False
