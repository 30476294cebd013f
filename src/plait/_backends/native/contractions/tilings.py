"""The shapes of tile that tiles.cu is compiled for, and a rough model of their times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait._core.cost_model import ADDING_SHARE
from plait._problems.step import OUTPUT, Step, overlapped, rounded_up
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for
from plait._runtime.numbers.contraction_types import sum_dtype
from plait._runtime.numbers.halves import is_half

DEPTH = 16  # as in panel.cuh
_MOST_SUM_BYTES = 288  # of a thread's registers
_OFFSET_BYTES = 4096
_PADDING_LINES = 48  # at most, of both panels
# The shares of a multiprocessor's peak that tiles reach: at best, and where lanes load every factor from shared memory.
_BEST_SHARE, _SHARE_OF_LANES = 110 / 128, 40 / 128


class Tile(NamedTuple):
    """Each warp has `down` x `across` blocks of 16 x 8 sums. `resident` blocks should fit a multiprocessor."""

    warps_down: int
    down: int
    across: int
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

    def stages_for(self, step: Step) -> int:
        """Gives the panels in shared memory at once. A wide tile of complex128 computes long enough on each for two."""
        return 2 if step.dtype.itemsize == 16 and self.across > 2 else 3

    def fits(self, step: Step) -> bool:
        itemsize = sum_dtype(step.dtype).itemsize
        elements = max(self.stages_for(step) * (self.lines + _PADDING_LINES) * DEPTH, self.rows * (self.columns + 1))
        sum_bytes = self.down * self.across * 4 * itemsize
        return elements * itemsize + _OFFSET_BYTES <= step.gpu.most_shared_bytes and sum_bytes <= _MOST_SUM_BYTES

    def resident_for(self, step: Step) -> int:
        """Gives the blocks that fit a multiprocessor: fewer than `resident` if its shared memory is too small."""
        # complex128 counts as float64: it computes so long on each panel that half as many blocks hide the waits.
        panel_bytes = self.lines * DEPTH * min(sum_dtype(step.dtype).itemsize, 8)
        return max(min(self.resident, step.gpu.most_shared_bytes // (self.stages_for(step) * panel_bytes)), 1)


TILES = (
    Tile(8, 1, 1, 3),
    Tile(8, 1, 2, 3),
    Tile(8, 1, 3, 3),
    Tile(8, 1, 4, 3),
    Tile(8, 1, 6, 2),
    Tile(8, 1, 9, 2),
    Tile(2, 4, 4, 2),
    Tile(4, 2, 6, 2),
    Tile(4, 2, 4, 2),
    Tile(4, 1, 4, 3),
    Tile(4, 1, 3, 3),
    Tile(2, 1, 1, 4),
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
    return (step.dtype in (np.float64, np.complex128) or is_half(step.tensors[0].dtype)) and step.gpu.architecture >= 80


def tilings(step: Step) -> list[Tiling]:
    """Gives the tilings that fit the step, fastest first."""
    model = _Model(step)
    found = [tiling for tile in TILES if tile.fits(step) for tiling in model.both_ways(tile)]
    return sorted(found, key=lambda tiling: tiling.seconds)


P = dict(alu=1.1, lalu=1.0, cload=0.37, lload=2.4, copy=1.1, hcopy=3.7, block=600.0, store=0.27, start=5900.0, wait=370.0, parts=7000.0, mem=1.0, alone=0.34, lat=7.2, sector=0.97, cross=1.7, tail=0.36)


class _Model:
    def __init__(self, step: Step) -> None:
        self._step, self._on_cores, self._itemsize = step, has_tensor_cores(step), sum_dtype(step.dtype).itemsize
        rate = step.gpu.products_a_cycle(step.dtype if self._on_cores else sum_dtype(step.dtype))
        self._product = DEPTH * P["alu" if self._on_cores else "lalu"] / rate
        self._load = self._itemsize * P["cload" if self._on_cores else "lload"]
        self._copy = P["hcopy" if step.dtype.itemsize < 4 else "copy"]
        self._store = P["store"]
        a, b, c = (min(step.modes, key=lambda mode: abs(mode.strides[tensor]) or math.inf) for tensor in range(3))
        self._copy += P["sector"] * 4 * (all(a.strides) + all(b.strides))
        self._store += P["sector"] * all(c.strides)
        self._copy += P["cross"] * (a != b and not a.strides[OUTPUT] and not b.strides[OUTPUT])

    def both_ways(self, tile: Tile) -> Iterator[Tiling]:
        step, gpu, (rows, columns, terms, batches) = self._step, self._step.gpu, self._step.sizes
        resident, clock, processors = tile.resident_for(step), gpu.cycles_a_second, gpu.multiprocessors
        sums, panels = tile.rows * tile.columns, blocks_for(terms, DEPTH)
        panel = sums * self._product + (16 * tile.down + 8 * tile.across) * self._load + tile.lines * self._copy
        panel *= 1 + P["alone"] * (tile.stages_for(step) * tile.lines * DEPTH * self._itemsize * 2 > gpu.most_shared_bytes)
        adding = rows * columns * batches * self._itemsize * clock / (ADDING_SHARE * gpu.bytes_a_second)
        for swapped, (down, across) in enumerate([(rows, columns), (columns, rows)]):
            blocks, options = blocks_for(down, tile.rows) * blocks_for(across, tile.columns) * batches, []
            for parts in {1, *(max(1, min(processors * share // blocks, panels // 2)) for share in (1, resident))}:
                each, waves = blocks_for(panels, parts), blocks_for(blocks * parts, processors)
                cycles = waves * ((each - P["tail"] * (parts == 1 and 0 < terms % DEPTH <= 8)) * panel + P["block"] + sums * self._store)
                cycles += (each * P["wait"] + P["lat"]) * blocks_for(waves, resident) / min(waves, resident) ** 2
                options.append((cycles + (parts > 1) * (P["parts"] + parts * adding), parts))
            cycles, parts = min(options)
            yield Tiling(tile, bool(swapped), parts, P["start"] / clock + overlapped(cycles / clock, P["mem"] * step.least_seconds_of_each[1]))
