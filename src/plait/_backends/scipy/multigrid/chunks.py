"""Work on chunks of a matrix's rows. NumPy and SciPy release the interpreter's lock, so threads share it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from plait._matrix.pattern import Pattern, cut_rows
from plait._runtime.arrays import Array
from plait._runtime.host.thread_limits import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST, _MOST = 1 << 17, 1 << 20  # numbers in a chunk


class Chunk(NamedTuple):
    rows: slice
    entries: slice
    indptr: Array  # from 0
    indices: Array

    def spread(self, of_rows: Array) -> Array:
        """Gives each entry its row's element."""
        return np.repeat(of_rows, np.diff(self.indptr), axis=0)

    def own_rows(self) -> Array:
        return self.spread(np.arange(self.rows.start, self.rows.stop, dtype=self.indices.dtype))

    def reduce(self, function: np.ufunc, of_entries: Array) -> Array:
        """An empty row gives zero."""
        starts = self.indptr[:-1]
        if (are_filled := starts < self.indptr[1:]).all():
            return function.reduceat(of_entries, starts)
        result = np.zeros((len(starts), *of_entries.shape[1:]), of_entries.dtype)
        result[are_filled] = function.reduceat(of_entries, starts[are_filled])
        return result


def chunks_of(pattern: Pattern, numbers_an_entry: int = 1) -> list[Chunk]:
    """Gives one at least. No result may depend on the cuts, since they follow the number of threads."""
    numbers = min(max(pattern.nnz * numbers_an_entry // thread_count() + pattern.longest_row, _FEWEST), _MOST)
    ends, chunks = pattern.indptr, []
    for first, last in [*pairwise(cut_rows(ends, numbers // numbers_an_entry))] or [(0, 0)]:
        entries = slice(int(ends[first]), int(ends[last]))
        chunks.append(
            Chunk(slice(first, last), entries, ends[first : last + 1] - ends[first], pattern.indices[entries])
        )
    return chunks


@lru_cache(1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "plait", lambda: np.seterr(all="ignore"))


def for_each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) == 1 or (threads := thread_count()) == 1:
        return [*map(function, items)]
    return [*_pool(os.getpid(), threads).map(function, items)]


def joined(function: Callable[[Item], Array], items: Sequence[Item]) -> Array:
    return np.concatenate(for_each(function, items))


def stacked(columns: int, dtype: np.dtype[np.integer], parts: Sequence[tuple[Array, Array]]) -> Pattern:
    """Gives the pattern of these `indptr` and `indices`, one below the other."""
    lengths = np.concatenate([[0], *(np.diff(indptr) for indptr, _ in parts)])
    dtype = np.promote_types(dtype, np.int64 if lengths.sum() >= 2**31 else np.int32)
    indices = np.concatenate([each for _, each in parts], dtype=dtype)
    return Pattern((len(lengths) - 1, columns), np.cumsum(lengths, dtype=dtype), indices, int(lengths.max()))
