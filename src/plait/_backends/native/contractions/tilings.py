"""The shapes of tile that tiles.cu is compiled for, and a rough model of their times."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait._core.cost_model import ADDING_SHARE
from plait._problems.step import Step, rounded_up, volume
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for
from plait._runtime.numbers.contraction_types import sum_dtype

DEPTH = 16  # as in panel.cuh
_MOST_SUM_BYTES = 288  # of a thread's registers
_OFFSET_BYTES = 4096
_PADDING_LINES = 40  # at most, of both panels
# The shares of a multiprocessor's peak that tiles reach: at best, and where lanes load every factor from shared memory.
_BEST_SHARE, _SHARE_OF_LANES = 110 / 128, 40 / 128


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

    @property
    def lines(self) -> int:
        return self.rows + rounded_up(self.columns, 16)

    def fits(self, step: Step) -> bool:
        itemsize = sum_dtype(step.dtype).itemsize
        shared_bytes = self.stages * (self.lines + _PADDING_LINES) * DEPTH * itemsize + _OFFSET_BYTES
        return shared_bytes <= step.gpu.most_shared_bytes and self.down * self.across * 4 * itemsize <= _MOST_SUM_BYTES

    def resident_for(self, step: Step) -> int:
        """Gives the blocks that fit a multiprocessor: fewer than `resident` if its shared memory is too small."""
        # complex128 counts as float64: it computes so long on each panel that half as many blocks hide the waits.
        panel_bytes = self.lines * DEPTH * min(sum_dtype(step.dtype).itemsize, 8)
        return max(min(self.resident, step.gpu.most_shared_bytes // (self.stages * panel_bytes)), 1)


TILES = (
    Tile(8, 1, 1, 3, 3),
    Tile(8, 1, 2, 3, 3),
    Tile(8, 1, 3, 3, 3),
    Tile(8, 1, 4, 3, 3),
    Tile(8, 1, 6, 3, 2),
    Tile(8, 1, 9, 3, 2),
    Tile(4, 2, 4, 3, 2),
    Tile(4, 1, 4, 3, 3),
    Tile(2, 1, 1, 3, 4),
)


class Tiling(NamedTuple):
    tile: Tile
    swapped: bool
    parts: int
    seconds: float

    @property
    def name(self) -> str:
        return f"tiles {self.tile.rows}x{self.tile.columns}" + " swapped" * self.swapped


def has_tensor_cores(step: Step) -> bool:
    return step.dtype in (np.float64, np.complex128) and step.gpu.architecture >= 80


def tilings(step: Step) -> list[Tiling]:
    """Gives the tilings that fit the step, fastest first."""
    found = [_best_parts(step, tile, swapped) for tile in TILES if tile.fits(step) for swapped in (False, True)]
    return sorted(found, key=lambda tiling: tiling.seconds)


def _products_a_cycle(step: Step) -> float:
    best = _BEST_SHARE * step.gpu.products_a_cycle(sum_dtype(step.dtype))
    by_lanes = _SHARE_OF_LANES * step.gpu.float_lanes / (4 if step.dtype.kind == "c" else 1)
    return best if has_tensor_cores(step) else min(best, by_lanes)


def _best_parts(step: Step, tile: Tile, swapped: bool) -> Tiling:
    rows, columns, terms, batches = map(volume, step.groups)
    down, across = (columns, rows) if swapped else (rows, columns)
    itemsize, processors = sum_dtype(step.dtype).itemsize, step.gpu.multiprocessors
    blocks, panels = blocks_for(down, tile.rows) * blocks_for(across, tile.columns) * batches, blocks_for(terms, DEPTH)
    resident, clock = tile.resident_for(step), step.gpu.cycles_a_second
    bytes_a_cycle = ADDING_SHARE * step.gpu.bytes_a_second / clock
    busy = tile.rows * tile.columns * DEPTH / _products_a_cycle(step) + (tile.rows + tile.columns) * itemsize / 6
    options = []
    for parts in {1, *(max(1, min(processors * share // blocks, panels // 2)) for share in (1, resident))}:
        each, waves = blocks_for(panels, parts), blocks_for(blocks * parts, processors)
        cycles = waves * (each * busy + 150 + tile.rows * tile.columns / 8) + 2500
        cycles += each * 350 * blocks_for(waves, resident) / min(waves, resident) ** 2  # waiting, if alone
        cycles += (parts > 1) * (4500 + parts * rows * columns * batches * itemsize / bytes_a_cycle)
        options.append(Tiling(tile, swapped, parts, cycles / clock))
    return min(options, key=lambda option: option.seconds)
