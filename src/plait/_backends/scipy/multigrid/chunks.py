"""Work on chunks of a matrix's rows. NumPy and SciPy release the interpreter's lock, so threads share it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

import numpy as np

from plait._matrix.entries.host import along_rows
from plait._matrix.pattern import Pattern, cut_rows
from plait._runtime.arrays import Array, DType
from plait._runtime.host.thread_limits import thread_count
from plait._runtime.numbers.sparse_types import index_dtype

Item = TypeVar("Item")
Result = TypeVar("Result")

# Threads take turns between their calls of NumPy, which costs about as much as work on the first of these numbers.
_NUMBERS_A_TURN, _MOST_NUMBERS = 1 << 17, 1 << 21


class Chunk:
    def __init__(self, rows: slice, ends: Array, indices: Array) -> None:
        """`ends` is these rows' part of an `indptr` of the `indices`."""
        self.rows, self.entries = rows, slice(int(ends[0]), int(ends[-1]))
        self.indices, self.indptr, self.lengths = indices[self.entries], ends - ends[0], np.diff(ends)

    def spread(self, of_rows: Array) -> Array:
        """Gives each entry its row's element."""
        return np.repeat(of_rows, self.lengths, axis=0)

    def own_rows(self) -> Array:
        return self.spread(np.arange(self.rows.start, self.rows.stop, dtype=self.indices.dtype))

    def reduce(self, function: np.ufunc, of_entries: Array) -> Array:
        return along_rows(function, self.indptr, of_entries)


def chunks_of(pattern: Pattern, numbers_an_entry: int = 1) -> list[Chunk]:
    """Gives one at least. No result may depend on the cuts, since they follow the number of threads."""
    numbers = pattern.nnz * numbers_an_entry
    count = max(min(math.isqrt(numbers // _NUMBERS_A_TURN), thread_count()), numbers // _MOST_NUMBERS, 1)
    cuts = [*pairwise(cut_rows(pattern.indptr, pattern.nnz // count + pattern.longest_row))] or [(0, 0)]
    return [Chunk(slice(first, last), pattern.indptr[first : last + 1], pattern.indices) for first, last in cuts]


@lru_cache(1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "plait", lambda: np.seterr(all="ignore"))


def for_each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) == 1 or (threads := thread_count()) == 1:
        return [*map(function, items)]
    return [*_pool(os.getpid(), threads).map(function, items)]


def concatenated(parts: Sequence[Array]) -> Array:
    ends = np.cumsum([len(each) for each in parts])
    whole = np.empty((ends[-1], *parts[0].shape[1:]), np.result_type(*{each.dtype for each in parts}))
    for_each(lambda pair: np.copyto(*pair), [*zip(np.split(whole, ends[:-1]), parts, strict=True)])
    return whole


def joined(function: Callable[[Item], Array], items: Sequence[Item]) -> Array:
    return concatenated(for_each(function, items))


def stacked(columns: int, dtype: DType, parts: Sequence[tuple[Array, Array]]) -> Pattern:
    """Gives the pattern of these `indptr` and `indices`, one below the other, with indices of `dtype` at least."""
    lengths, indices = (
        np.concatenate([[0], *(np.diff(each[0]) for each in parts)]),
        concatenated([each[1] for each in parts]),
    )
    dtype = np.promote_types(dtype, index_dtype(len(indices)))
    return Pattern(
        (len(lengths) - 1, columns),
        np.cumsum(lengths, dtype=dtype),
        indices.astype(dtype, copy=False),
        int(lengths.max()),
    )
