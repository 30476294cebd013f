"""A contraction of two tensors by tiles.cu: the shapes of tile, a model of their times, and their arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._runtime.launch import BLOCK, WARP, blocks_for
from plait._runtime.scalars import Factor
from plait._tensor.dtypes import sum_dtype
from plait._tensor.kernels import kernel
from plait._tensor.launches import bind, conjugation_bits
from plait._tensor.loops import in_parts, parts_fields
from plait._tensor.spaces import Space, divisor, encode, following, interleaved
from plait._tensor.step import Kernel, Mode, Step, rounded_up, size_of

_DEPTH = 16  # as in warp_product.cuh
_A, _B, _C = range(3)
_SECTOR_RUN = 4
SPREADS = True


class Tile(NamedTuple):
    """Each warp has `down` x `across` blocks of 16 x 8 sums. `resident` blocks should fit a multiprocessor."""

    warps_down: int
    down: int
    across: int
    stages: int
    resident: int

    @property
    def rows(self) -> int:
        return self.warps_down * self.down * 16

    @property
    def columns(self) -> int:
        return BLOCK // WARP // self.warps_down * self.across * 8

    def shared_bytes(self, itemsize: int) -> int:
        return self.stages * (self.rows + rounded_up(self.columns, 16)) * _DEPTH * itemsize


TILES = (
    Tile(8, 1, 1, 3, 3),
    Tile(8, 1, 2, 3, 3),
    Tile(8, 1, 3, 3, 3),
    Tile(8, 1, 4, 3, 3),
    Tile(8, 1, 6, 3, 2),
    Tile(8, 1, 9, 3, 2),
    Tile(4, 2, 4, 3, 2),
    Tile(4, 1, 4, 3, 3),
    Tile(2, 1, 1, 4, 4),
)


class Tiling(NamedTuple):
    tile: Tile
    swapped: bool
    parts: int
    seconds: float

    @property
    def name(self) -> str:
        return f"tiles {self.tile.rows}x{self.tile.columns}" + " swapped" * self.swapped


def tilings(step: Step) -> list[Tiling]:
    """Fastest first, by a rough model of an H100."""
    return sorted(_tilings(step), key=lambda tiling: tiling.seconds)


def _tilings(step: Step) -> Iterator[Tiling]:
    rows, columns, terms, batches = map(size_of, step.groups)
    itemsize, processors = sum_dtype(step.dtype).itemsize, step.gpu.multiprocessors
    for tile in TILES:
        if tile.shared_bytes(itemsize) + 4096 > step.gpu.most_shared_bytes or tile.down * tile.across * itemsize > (
            72 if itemsize == 8 else 64
        ):
            continue
        for swapped, (down, across) in enumerate([(rows, columns), (columns, rows)]):
            blocks = blocks_for(down, tile.rows) * blocks_for(across, tile.columns) * batches
            panels = blocks_for(terms, _DEPTH)
            busy = max(tile.rows * tile.columns * _DEPTH / 110, (tile.rows + tile.columns) * _DEPTH / 4)
            options = []
            for parts in {1, *(max(1, min(processors * share // blocks, panels // 2)) for share in (1, tile.resident))}:
                each = blocks_for(panels, parts)
                waves = blocks_for(blocks * parts, processors)
                cycles = max(waves * (each * busy + 150 + tile.rows * tile.columns / 4), each * 350) + 2500
                cycles += (parts > 1) * (4500 + parts * rows * columns * batches * itemsize / 1500)
                options.append(Tiling(tile, bool(swapped), parts, cycles / 1.7e9))
            yield min(options, key=lambda option: option.seconds)


def tiles_kernel(step: Step, tiling: Tiling) -> Kernel:
    oriented = step.swapped() if tiling.swapped else step
    inner = in_parts(oriented, tiling.parts, lambda step, parts: _one_launch(step, tiling, parts))
    if not tiling.swapped:
        return inner

    def run(addresses: Sequence[int], scratch: int, alpha: Factor, beta: Factor, stream: Any) -> None:
        inner.run((addresses[_B], addresses[_A], addresses[_C]), scratch, alpha, beta, stream)

    return inner._replace(run=run)


def _one_launch(step: Step, tiling: Tiling, parts: int) -> Kernel:
    tile, groups = tiling.tile, step.groups
    spread_run = tile.rows // 16
    rows = _space(step, groups.rows, _C, _A, max(spread_run, _SECTOR_RUN) if SPREADS else _SECTOR_RUN)
    columns = _space(step, groups.columns, _C, _B, _SECTOR_RUN)
    terms = _space(step, groups.terms, _B, _A, _SECTOR_RUN)
    batches = following(groups.batches, max((_A, _B, _C), key=step.bytes_of))
    row_tiles, column_tiles = blocks_for(rows.size, tile.rows), blocks_for(columns.size, tile.columns)
    blocks = row_tiles * column_tiles * batches.size
    encoded = encode(step, [rows, columns, terms, batches])
    types = step.tensors[_A].dtype, sum_dtype(step.dtype), step.dtype
    resident = tile.resident if types[1] == np.float64 else max(tile.resident - 1, 2)  # others need more registers
    name = kernel(
        "tiles", encoded.index_dtype, encoded.capacity, *types, *tile[:-1], resident, int(rows.first_run == spread_run)
    )
    fields = [
        *encoded.spaces,
        *(rows.size, columns.size, terms.size),
        *parts_fields(step, blocks, rounded_up(blocks_for(terms.size, parts), _DEPTH)),
        *divisor(row_tiles),
        *divisor(column_tiles),
        *(int(_fastest(step, tensor) in groups.terms) for tensor in (_A, _B)),
        conjugation_bits(step),
        *encoded.modes,
    ]
    return Kernel(bind(step, name, blocks * parts, fields, tile.shared_bytes(types[1].itemsize)), tiling.name)


def _fastest(step: Step, tensor: int) -> Mode | None:
    """Batches aside, since a block has only one."""
    return next((mode for mode in step.modes_of(tensor) if not all(mode.strides)), None)


def _space(step: Step, modes: list[Mode], first: int, second: int, run: int) -> Space:
    """Follows whichever of the two tensors that have these modes has its fastest one among them."""
    leading = {tensor: mode for tensor in (first, second) if (mode := _fastest(step, tensor)) in modes}
    if len(leading) == 2 and (leading[first] != leading[second] or leading[first].extent < run):
        return interleaved(modes, first, run, second)
    return following(modes, max(leading or (first, second), key=step.bytes_of))
