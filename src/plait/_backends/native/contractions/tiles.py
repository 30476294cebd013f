"""A contraction of two tensors by tiles.cu: the order of each space, the panels' layouts, and the arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from plait._backends.native.contractions.tilings import DEPTH, Tile, Tiling, has_tensor_cores
from plait._backends.shared.contractions.launches import OneLaunch, conjugation_bits, with_inputs_swapped
from plait._backends.shared.contractions.loops import in_parts, parts_fields
from plait._backends.shared.contractions.spaces import Space, divisor, encode, following, interleaved
from plait._backends.shared.contractions.staging import with_copies
from plait._core.kernel import GpuKernel
from plait._kernels import kernel
from plait._problems.step import Mode, Step, rounded_up, volume
from plait._runtime.cuda.launch import WARP, blocks_for, lanes_for
from plait._runtime.numbers.contraction_types import accumulator_dtype

_A, _B, _C = range(3)
_SECTOR_RUN, _SECTOR_BYTES = 4, 32
_MOST_TERMS_TO_STAGE = 100  # longer sums hide their stores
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
    build = partial(in_parts, parts=tiling.parts, build=partial(_one_launch, tiling))
    return with_inputs_swapped(step, build) if tiling.swapped else build(step)


def _one_launch(tiling: Tiling, step: Step, parts: int) -> GpuKernel:
    tile, groups = tiling.tile, step.groups
    rows = _space(step, groups.rows, _C, _A, max(_spread_run(tile.rows), _SECTOR_RUN))
    columns = _space(step, groups.columns, _C, _B, _SECTOR_RUN)
    terms = _space(step, groups.terms, _B, _A, _SECTOR_RUN)
    batches = following(groups.batches, max((_A, _B, _C), key=step.bytes_of))
    spaces = [rows, columns, terms, batches]
    a = _panel(step, _A, spaces, tile.rows, start=0)
    b = _panel(step, _B, spaces, tile.columns, start=a.end)
    stores_pairs = _in_pairs(step, _C, spaces, columns)
    is_staged, stored_columns = _stores(step, tile, stores_pairs)
    row_tiles, column_tiles = blocks_for(rows.size, tile.rows), blocks_for(columns.size, tile.columns)
    blocks, encoded = row_tiles * column_tiles * batches.size, encode(step, spaces)
    types = step.tensors[_A].dtype, accumulator_dtype(step.dtype), step.dtype
    resident = tile.resident if types[1] == np.float64 else max(tile.resident - 1, 2)  # others need more registers
    resident, stages = min(resident, tile.resident_for(step)), tile.stages_for(step)
    name = kernel("tiles", encoded.index_dtype, encoded.capacity, *types, *tile[:3], stages, resident)
    fields = [
        *encoded.spaces,
        *(rows.size, columns.size, terms.size),
        *parts_fields(step, blocks, rounded_up(blocks_for(terms.size, parts), DEPTH)),
        *divisor(row_tiles),
        *divisor(column_tiles),
        *(*a, *b, b.end),
        *(is_staged, stored_columns.bit_length() - 1, stores_pairs, conjugation_bits(step)),
        *encoded.modes,
    ]
    shared_bytes = max(stages * b.end, is_staged * tile.rows * (tile.columns + 1)) * types[1].itemsize
    return OneLaunch(step, tiling.name, name, blocks * parts, fields, shared_bytes)


def _stores(step: Step, tile: Tile, in_pairs: bool) -> tuple[bool, int]:
    """Says whether the sums go through shared memory, and how many columns a warp should then store at once."""
    modes = [mode for mode in step.modes_of(_C) if not all(mode.strides)]
    are_columns = modes[0] in step.groups.columns
    run = volume(takewhile(lambda mode: (mode in step.groups.columns) == are_columns, modes))
    # Tensor cores leave a lane two neighbouring columns, and neighbouring lanes eight rows.
    always = not has_tensor_cores(step) or step.dtype.itemsize < 8
    if are_columns:
        return always or not in_pairs, lanes_for(min(run, tile.columns))
    cuts_sectors = run * step.dtype.itemsize % _SECTOR_BYTES != 0 and step.sizes[2] <= _MOST_TERMS_TO_STAGE
    return always or cuts_sectors, min(WARP // lanes_for(run), lanes_for(tile.columns))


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
    own, terms, slots, on_cores = spaces[tensor], spaces[2], rounded_up(lines, 16), has_tensor_cores(step)
    padded = slots + (32 if on_cores else 16) // accumulator_dtype(step.dtype).itemsize
    if _fastest(step, tensor) in step.groups.terms:
        return _Panel(
            start, True, slots if on_cores else padded, False, on_cores and _in_pairs(step, tensor, spaces, terms)
        )
    spread = own.first_run == _spread_run(lines) != 0 and own.modes[0].strides[tensor] != 1
    in_pairs = _in_pairs(step, tensor, spaces, own, own.first_run if spread else 1)
    return _Panel(start, False, padded + (spread and on_cores) * rounded_up(slots // 8, 16), spread, in_pairs)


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
