"""The shapes of patch that boxes.cu is compiled for, and a rough model of their times."""

from __future__ import annotations

from typing import NamedTuple

from plait._backends.native.contractions.tilings import has_tensor_cores
from plait._backends.native.contractions.walks import MOST_ELEMENTS, MOST_GRID_MODES
from plait._problems.step import OUTPUT, Step, by_stride, merged, overlapped
from plait._runtime.cuda.launch import WARP, blocks_for
from plait._runtime.numbers.contraction_types import sum_dtype

UNPADDED_SHARE = 0.8  # of the shared memory, which leaves room for the padding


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
        itemsize = sum_dtype(step.dtype).itemsize
        return 4 - (self.sums * itemsize > 64) - (itemsize == 16)


PATCHES = (Patch(0, 2, 2), Patch(0, 4, 2), Patch(0, 4, 4), Patch(1, 1, 1), Patch(1, 1, 2), Patch(1, 2, 2))
_MOST_SUM_BYTES = 128  # of a thread's registers


def shared_itemsizes(step: Step) -> tuple[int, int, int]:
    """Gives the size of each tensor's elements in shared memory."""
    return step.tensors[0].dtype.itemsize, step.tensors[1].dtype.itemsize, sum_dtype(step.dtype).itemsize


def fits_a_box(step: Step) -> bool:
    rows, columns, terms, _ = step.sizes
    narrow = min(rows, columns)
    least_bytes = (narrow * terms + narrow + terms) * shared_itemsizes(step)[OUTPUT]
    return (
        0 < narrow * terms <= MOST_ELEMENTS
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
    most_sums, on_cores = _MOST_SUM_BYTES // sum_dtype(step.dtype).itemsize, has_tensor_cores(step)
    return sorted((_seconds(step, each), each) for each in PATCHES if each.sums <= most_sums and each.on_cores <= on_cores)


P = dict(nar=1.6, hnar=6.7, long=0.57, crowd=50.0, base=5.1, el=4.1, hel=5.4, patch=10.0, cpatch=15.0, sum=1.1, load=0.61, cload=0.59, alu=1.1, lat=7.2)


from functools import cache
from itertools import groupby
from plait._problems.step import volume
@cache
def _w(step):
    return [(step.bytes_of(t) // step.dtype.itemsize, _moves_wide(step, t)) for t in range(3)]


def _moves_wide(step: Step, tensor: int) -> bool:
    """Guesses whether the tensor's walk moves 16 bytes a step: its runs are that long, or a box is all of one piece."""
    runs = [(group, volume(modes)) for group, modes in groupby(step.modes_of(tensor), _group_of)]
    if not runs or runs[0][1] * step.dtype.itemsize % 16 == 0:
        return True
    (last, _), groups = runs[-1], {group for group, _ in runs}
    return len(groups) == len(runs) and (all(last) or runs[-1][1] == max(step.sizes))


def _group_of(mode):
    return tuple(map(bool, mode.strides))


def _seconds(step: Step, patch: Patch) -> float:
    gpu, (rows, columns, terms, batches), itemsize = step.gpu, step.sizes, step.tensors[0].dtype.itemsize
    rows, columns = max(rows, columns), min(rows, columns)
    warps = blocks_for(rows, patch.rows) * blocks_for(columns, patch.columns) * batches / (1 if patch.on_cores else WARP)
    c = "c" * patch.on_cores
    rounds = blocks_for(terms, 8) * 2 if patch.on_cores and itemsize == 2 else blocks_for(terms, 4) if patch.on_cores else terms
    loads = patch.down * (1 + patch.on_cores) + patch.across
    products = patch.rows * patch.columns * (4 if patch.on_cores else WARP)
    rate = gpu.products_a_cycle(step.dtype if patch.on_cores else sum_dtype(step.dtype))
    each = P[c + "patch"] + P["sum"] * patch.sums + rounds * (P[c + "load"] * loads * max(itemsize / 4, 1) + P["alu"] * products / rate)
    moving = sum(n * (P["hel" if itemsize < 4 else "el"] + (not w) * P["hnar" if itemsize < 4 else "nar"]) for n, w in _w(step))
    cycles = (warps * each + moving / WARP) / gpu.multiprocessors * (1 + P["long"] * terms / 256)
    crowded = _lies_along_batches(step) and not takes_whole_matrices(step)
    cycles *= 1 + P["crowd"] * crowded * columns * terms / MOST_ELEMENTS
    latency = min(rounds, 32) * P["lat"] * (loads + products / rate) + columns * terms * P["lat"] / 20
    return P["base"] * 1e-6 + latency / gpu.cycles_a_second + overlapped(step.least_seconds_of_each[1], cycles / gpu.cycles_a_second)
