"""The shapes of patch that boxes.cu is compiled for, and a rough model of their times."""

from __future__ import annotations

import math
from itertools import groupby
from typing import NamedTuple

from plait._backends.native.contractions.tilings import has_tensor_cores
from plait._backends.native.contractions.walks import MOST_ELEMENTS, MOST_GRID_MODES, WIDE_BYTES
from plait._problems.step import OUTPUT, Step, by_stride, merged, overlapped, rounded_up, volume
from plait._runtime.cuda.launch import WARP, blocks_for
from plait._runtime.numbers.contraction_types import accumulator_dtype

UNPADDED_SHARE = 0.78  # of the shared memory, which leaves room for the padding


class Patch(NamedTuple):
    """A group of lanes sums `down` x `across` elements at once, or a warp on tensor cores as many blocks of 16 x 8."""

    on_cores: int
    down: int
    across: int

    @property
    def rows(self) -> int:
        return self.down * (16 if self.on_cores else 1)

    @property
    def columns(self) -> int:
        return self.across * (8 if self.on_cores else 1)

    @property
    def sums(self) -> int:
        """Each lane holds this many."""
        return self.down * self.across * (4 if self.on_cores else 1)

    @property
    def name(self) -> str:
        return f"boxes {self.rows}x{self.columns}"

    def resident_for(self, step: Step) -> int:
        """Gives the blocks that a multiprocessor has registers for."""
        itemsize = accumulator_dtype(step.dtype).itemsize
        return 4 - (self.sums * itemsize > 64) - (itemsize == 16)


PATCHES = (Patch(0, 2, 2), Patch(0, 4, 2), Patch(0, 4, 4), Patch(1, 1, 1), Patch(1, 1, 2), Patch(1, 2, 2))
_MOST_SUM_BYTES = 128  # of a thread's registers

# These cycles of a multiprocessor, for one warp's work, were fitted on an H100.
_WIDE_CYCLES, _NARROW_CYCLES = (4.1, 5.4), (5.7, 12.1)  # for an element in each lane; the second is for halves
_PATCH_CYCLES = (10, 18)  # the second is on tensor cores
_LOAD_CYCLES, _LATENCY_CYCLES = 0.6, 7.2
_TERMS_THAT_DOUBLE, _ELEMENTS_THAT_DOUBLE = 450, 82
_START_SECONDS = 5.1e-6


def shared_itemsizes(step: Step) -> tuple[int, int, int]:
    """Gives the size of each tensor's elements in shared memory."""
    return step.tensors[0].dtype.itemsize, step.tensors[1].dtype.itemsize, accumulator_dtype(step.dtype).itemsize


def fits_a_box(step: Step) -> bool:
    rows, columns, terms, _ = step.sizes
    narrow = min(rows, columns)
    least_bytes = (narrow * terms + narrow + terms) * shared_itemsizes(step)[OUTPUT]
    return (
        0 < narrow * terms <= MOST_ELEMENTS
        and all(sum(map(bool, mode.strides)) > 1 for mode in step.modes)  # no input is broadcast, or summed alone
        and least_bytes <= UNPADDED_SHARE * step.gpu.most_shared_bytes
        and (len(step.kept) <= MOST_GRID_MODES or len(merged(by_stride(step.kept, OUTPUT))) <= MOST_GRID_MODES)
    )


def _lies_along_batches(step: Step) -> bool:
    return any(1 in mode.strides for mode in step.groups.batches)


def takes_whole_matrices(step: Step) -> bool:
    """Says whether a box has room for all the rows of enough batches, so that no part of B is read twice."""
    rows, columns, terms, batches = step.sizes
    elements = (rows * terms + columns * terms + rows * columns) * (8 if _lies_along_batches(step) else 1)
    return batches > 1 and elements <= min(MOST_ELEMENTS, (32 << 10) // step.dtype.itemsize)


def patches(step: Step) -> list[tuple[float, Patch]]:
    """Gives the patches that suit the step with their seconds, fastest first."""
    if not fits_a_box(step):
        return []
    most_sums, has_cores = _MOST_SUM_BYTES // accumulator_dtype(step.dtype).itemsize, has_tensor_cores(step)
    suitable = [patch for patch in PATCHES if patch.sums <= most_sums and patch.on_cores <= has_cores]
    rows, columns, terms, _ = step.sizes
    # The more terms a box holds, the fewer rows; and fewer still where it needs many batches for whole sectors.
    crowding = 1 + terms / _TERMS_THAT_DOUBLE
    if _lies_along_batches(step) and not takes_whole_matrices(step):
        crowding *= 1 + min(rows, columns) * terms / _ELEMENTS_THAT_DOUBLE
    moving = sum(_moving_cycles(step, tensor) for tensor in range(3))
    return sorted((_seconds(step, patch, moving, crowding), patch) for patch in suitable)


def _moving_cycles(step: Step, tensor: int) -> float:
    """Estimates a tensor's walks. They are wide if its runs are long enough, or a box of it is all of one piece."""
    runs = [
        (kind, volume(modes)) for kind, modes in groupby(step.modes_of(tensor), lambda mode: [*map(bool, mode.strides)])
    ]
    is_wide = not runs or runs[0][1] * step.dtype.itemsize % WIDE_BYTES == 0
    if not is_wide and len({tuple(kind) for kind, _ in runs}) == len(runs):
        is_wide = all(runs[-1][0]) or runs[-1][1] == max(step.sizes)
    cycles = (_WIDE_CYCLES if is_wide else _NARROW_CYCLES)[step.dtype.itemsize < 4]
    return math.prod(length for _, length in runs) / WARP * cycles


def _seconds(step: Step, patch: Patch, moving: float, crowding: float) -> float:
    gpu, (rows, columns, terms, batches), itemsize = step.gpu, step.sizes, step.dtype.itemsize
    rows, columns = max(rows, columns), min(rows, columns)
    warps = blocks_for(rows, patch.rows) * blocks_for(columns, patch.columns) * batches * 1.0
    if patch.on_cores:
        rounds, loads = rounded_up(terms, 8 if itemsize == 2 else 4) // 4, 2 * patch.down + patch.across
        multiplying = patch.rows * patch.columns * 4 / gpu.products_a_cycle(step.dtype)
    else:
        warps, rounds, loads = warps / WARP, terms, patch.down + patch.across
        multiplying = patch.sums * WARP / gpu.products_a_cycle(accumulator_dtype(step.dtype))
    once = _PATCH_CYCLES[patch.on_cores] + patch.sums
    each = once + rounds * (_LOAD_CYCLES * loads * max(itemsize / 4, 1) + 1.1 * multiplying)
    cycles = (warps * each + moving) * crowding / gpu.multiprocessors
    first_box = _LATENCY_CYCLES * (min(rounds, 32) * (loads + multiplying) + columns * terms / 20)
    busy = overlapped(cycles / gpu.cycles_a_second, step.least_seconds_of_each[1])
    return _START_SECONDS + first_box / gpu.cycles_a_second + busy
