"""The memory in which the threads of a sparse product each work on a row. `SparseProductJob` says what it holds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait._backends.threads import board, pool
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import ProductProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.memory import available_host_bytes

_SPARE_COLUMNS = 64  # which the sort needs, and which keep the threads off each other's cache lines
_ALWAYS_FITS = 1 << 27  # bytes


class Scratch(NamedTuple):
    """Each array but the last has a row for each thread."""

    marks: Array
    found: Array
    words: Array
    used: Array
    sums: Array
    known: Array


class Accumulators:
    def __init__(self, problem: ProductProblem, b: Pattern, index: DType) -> None:
        """`b` is the problem's, or that without its empty columns."""
        a, (self._b_rows, columns) = problem.a, b.shape
        self._index, self._dtype, self._limit = index, problem.dtype, problem.memory_limit
        self._work = a.shape[0] + int(a.nnz * (b.mean_row + 1))
        self._columns = columns + _SPARE_COLUMNS
        self._found = min(columns, a.longest_row * b.longest_row) + _SPARE_COLUMNS
        self._words = 2 * board.LINE + 128 * (columns // 4096 + 1)  # the sort's, between the state and a spare line

    @property
    def bytes_a_thread(self) -> int:
        """Gives twice what a thread holds, which leaves as much of a limit for the work beside it."""
        of_indices = (self._columns + self._found) * self._index.itemsize
        return 2 * (of_indices + self._columns * self._dtype.itemsize + 9 * self._words + self._b_rows)

    def allocate(self, tasks: int, finds: bool = True) -> Scratch:
        """Serves as many threads as the work is worth and the memory allows. Unless it `finds` columns, only sums."""
        threads = 1 if tasks == 1 else pool.threads_for(self._work)
        if threads > 1 and (self._limit or threads * self.bytes_a_thread > _ALWAYS_FITS):
            most_bytes = min(self._limit or 2**62, available_host_bytes() // 2)
            threads = max(min(threads, most_bytes // self.bytes_a_thread), 1)
        words = self._words if finds else board.LINE
        return Scratch(
            np.empty((threads, self._columns * finds), self._index),
            np.empty((threads, self._found * finds), self._index),
            np.zeros((threads, words), np.int64),
            np.zeros((threads, words), np.int8),
            np.empty((threads, self._columns), self._dtype),
            np.zeros(self._b_rows * finds, np.int8),
        )
