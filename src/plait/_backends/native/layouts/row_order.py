"""Orders the rows of a square matrix so that neighbours in its graph come together, however it is numbered."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import blocks_for, launch

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_NO_SEED = 2**31 - 1  # as in clusters_build.cu
_STEPS_BETWEEN_COUNTS, _MOST_COUNTS = 8, 10
_FEW_LEFT = 0.01


def order_by_cells(gpu: Gpu, stream: int, pattern: Pattern, longest_row: int, sizes: tuple[int, int]) -> Array:
    """Gives the rows cell by cell. A cell is the rows nearest to a random seed, and lies in its seed's larger cell.

    `sizes` has the mean rows of the small and the large cells. Each keeps its own order. Call while `allocating`.
    """
    xp = gpu.xp
    rows = xp.arange(pattern.shape[0], dtype=np.int32)
    draws = rows.astype(np.uint32)
    for factor in (2654435761, 2246822519, 3266489917):  # a hash, so that the order is the same each time
        draws = (draws ^ draws >> 15) * np.uint32(factor)
    may_seed = pattern.indptr[1:] - pattern.indptr[:-1] <= longest_row
    keys, seeds = xp.zeros(len(rows), np.int64), rows
    for level, size in enumerate(sizes):
        nearest = _nearest_seeds(gpu, stream, pattern, longest_row, may_seed & (draws < 2**32 // size))
        seeds = nearest[seeds]
        keys += seeds.astype(np.int64) << 31 * level
    return xp.argsort(keys).astype(np.int32)


def _nearest_seeds(gpu: Gpu, stream: int, pattern: Pattern, longest_row: int, is_seed: Array) -> Array:
    """Gives each row's seed. One that the search does not reach is its own."""
    xp, left = gpu.xp, len(is_seed)
    rows = xp.arange(left, dtype=np.int32)
    seeds, others = xp.where(is_seed, rows, np.int32(_NO_SEED)), xp.empty_like(rows)
    for _ in range(_MOST_COUNTS):
        for _ in range(_STEPS_BETWEEN_COUNTS):
            matrix = pattern.csr, len(rows), longest_row
            launch(gpu, kernel("spread_seeds"), blocks_for(len(rows)), stream, *matrix, seeds, others)
            seeds, others = others, seeds
        before, left = left, int(xp.count_nonzero(seeds == _NO_SEED))
        if left == before or left < _FEW_LEFT * len(rows):
            break
    return xp.where(seeds == _NO_SEED, rows, seeds)
