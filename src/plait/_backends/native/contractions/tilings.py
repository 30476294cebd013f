"""The shapes of tile that tiles.cu is compiled for, and a rough model of their times."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait._core.cost_model import ADDING_SHARE
from plait._problems.step import OUTPUT, Step, overlapped, rounded_up, volume
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for
from plait._runtime.numbers.contraction_types import accumulator_dtype
from plait._runtime.numbers.halves import is_half

DEPTH = 16  # as in panel.cuh
_MOST_SUM_BYTES = 288  # of a thread's registers
_OFFSET_BYTES = 4096
_PADDING_LINES = 48  # at most, of both panels

# These cycles of a multiprocessor were fitted on an H100. For each panel:
_OVER_LEAST_PRODUCTS = 1.08
_CORE_LOAD_CYCLES, _LANE_LOAD_CYCLES = 0.37, 2.2  # for each byte of a warp's lines
_COPY_CYCLES, _CONVERTING_CYCLES = 1.1, 3.7  # for each line
_SCATTERED_CYCLES, _CROSSED_CYCLES = 4, 1.7  # more, if an input lies along batches, or the two along different terms
_WAIT_CYCLES = 370  # if no other block works meanwhile
_SLOWER_IF_ALONE = 1.34
# For each block, for each of its sums, and once:
_BLOCK_CYCLES, _STORE_CYCLES, _SCATTERED_STORE_CYCLES, _START_CYCLES, _PARTS_CYCLES = 600, 0.27, 1.24, 5900, 7000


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
        itemsize = accumulator_dtype(step.dtype).itemsize
        elements = max(self.stages_for(step) * (self.lines + _PADDING_LINES) * DEPTH, self.rows * (self.columns + 1))
        sum_bytes = self.down * self.across * 4 * itemsize
        return elements * itemsize + _OFFSET_BYTES <= step.gpu.most_shared_bytes and sum_bytes <= _MOST_SUM_BYTES

    def resident_for(self, step: Step) -> int:
        """Gives the blocks that fit a multiprocessor: fewer than `resident` if its shared memory is too small."""
        # complex128 counts as float64: it computes so long on each panel that half as many blocks hide the waits.
        panel_bytes = self.lines * DEPTH * min(accumulator_dtype(step.dtype).itemsize, 8)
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


class _Model:
    """This holds the cycles that are the same for all tiles."""

    def __init__(self, step: Step) -> None:
        on_cores, sums = has_tensor_cores(step), accumulator_dtype(step.dtype)
        a, b, c = (step.modes_of(tensor)[:1] or step.modes for tensor in range(3))
        a_strides, b_strides, c_strides = a[0].strides, b[0].strides, c[0].strides
        self._step, self._itemsize = step, sums.itemsize
        self._product = DEPTH * _OVER_LEAST_PRODUCTS / step.gpu.products_a_cycle(step.dtype if on_cores else sums)
        self._load = sums.itemsize * (_CORE_LOAD_CYCLES if on_cores else _LANE_LOAD_CYCLES)
        self._copy = _CONVERTING_CYCLES if step.dtype.itemsize < 4 else _COPY_CYCLES
        self._copy += _SCATTERED_CYCLES * (all(a_strides) + all(b_strides))
        self._copy += _CROSSED_CYCLES * (a_strides != b_strides and not a_strides[OUTPUT] and not b_strides[OUTPUT])
        self._store = _SCATTERED_STORE_CYCLES if all(c_strides) else _STORE_CYCLES
        self._adding = (
            volume(step.kept) * sums.itemsize * step.gpu.cycles_a_second / (ADDING_SHARE * step.gpu.bytes_a_second)
        )

    def both_ways(self, tile: Tile) -> Iterator[Tiling]:
        """Gives the tile with its best number of parts, for the step as it is and swapped."""
        step, gpu, (rows, columns, terms, batches) = self._step, self._step.gpu, self._step.sizes
        resident, processors, panels = tile.resident_for(step), gpu.multiprocessors, blocks_for(terms, DEPTH)
        high, wide, lines = tile.rows, tile.columns, tile.lines
        panel = high * wide * self._product + (16 * tile.down + 8 * tile.across) * self._load + lines * self._copy
        if 2 * tile.stages_for(step) * lines * DEPTH * self._itemsize > gpu.most_shared_bytes:
            panel *= _SLOWER_IF_ALONE
        block = _BLOCK_CYCLES + high * wide * self._store - panel / 3 * (0 < terms % DEPTH <= DEPTH // 2)
        for swapped, (down, across) in enumerate([(rows, columns), (columns, rows)]):
            blocks, options = blocks_for(down, high) * blocks_for(across, wide) * batches, []
            for parts in {1, *(max(1, min(processors * share // blocks, panels // 2)) for share in (1, resident))}:
                each, waves = blocks_for(panels, parts), blocks_for(blocks * parts, processors)
                cycles = waves * (each * panel + block) + (parts > 1) * (_PARTS_CYCLES + parts * self._adding)
                cycles += each * _WAIT_CYCLES * blocks_for(waves, resident) / min(waves, resident) ** 2
                options.append((cycles, parts))
            cycles, parts = min(options)
            busy = overlapped(cycles / gpu.cycles_a_second, step.least_seconds_of_each[1])
            yield Tiling(tile, bool(swapped), parts, _START_CYCLES / gpu.cycles_a_second + busy)
