"""Refuses a sparse product that cannot fit, without counting all its entries: that can take hours."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from plait._errors import OutOfMemoryError
from plait._matrix.pattern import cut_rows
from plait._problems.sparse_results import ProductProblem
from plait._runtime.arrays import Array
from plait._runtime.devices import device_name
from plait._runtime.memory import available_host_bytes, format_bytes
from plait._runtime.numbers.sparse_types import index_dtype

_SOON_COUNTED_BYTES = 1 << 30  # for a smaller result, it does not pay to ask what is free


class Room:
    """This checks a product's result against the memory that there is for it.

    On a GPU the values may go into a matrix that exists, so they count only `with_values`.
    """

    def __init__(self, problem: ProductProblem, *, with_values: bool = False) -> None:
        self._problem, self._place = problem, problem.place
        self._value_bytes = problem.dtype.itemsize if with_values or not problem.place.gpu else 0
        self._free: float | None = None

    def check_patterns(self) -> None:
        """Refuses what the operands' patterns show to be too large, in a pass or two over A's."""
        a, b = self._problem.a, self._problem.b
        bound = min(a.shape[0], a.nnz) * b.longest_row  # of what `fewest_entries` can give
        if self._place.gpu and self._bytes_for(bound) > _SOON_COUNTED_BYTES:
            bound = min(bound, self._problem.most_terms)  # there, counting is quicker than asking what is free
        if not self._fits(bound) and not self._fits(self._problem.most_terms):
            self.require(fewest_entries(self._problem))

    def require(self, entries: int) -> None:
        """Refuses a result that has at least this many entries, if they do not fit."""
        if self._fits(entries):
            return
        needed = self._bytes_for(entries)
        if self._allocator_grants(needed):
            self._free = math.inf
            return
        rows, columns = self._problem.shape
        raise OutOfMemoryError(
            f"the {rows} x {columns} product has at least {entries} entries, which need {format_bytes(needed)}, but "
            f"{format_bytes(self._free or 0)} is available on {device_name(self._place.device)}. Apply the two "
            "matrices in turn, as in A @ (B @ x), or multiply some rows at a time."
        )

    def _bytes_for(self, entries: int) -> int:
        return entries * (index_dtype(*self._problem.shape, entries).itemsize + self._value_bytes)

    def _fits(self, entries: int) -> bool:
        if (needed := self._bytes_for(entries)) <= _SOON_COUNTED_BYTES:
            return True
        if self._free is None:
            self._free = self._place.gpu.free_bytes() if self._place.gpu else available_host_bytes()
        return needed <= self._free

    def _allocator_grants(self, needed: int) -> bool:
        """Tries the allocation, since CuPy may draw on managed memory or another pool, which do not count as free."""
        if not self._place.gpu:
            return False
        try:
            with self._place.allocating("trying the memory for a product"):
                self._place.result(needed, np.dtype(np.uint8))
        except MemoryError:
            return False
        return True


def fewest_entries(problem: ProductProblem) -> int:
    """Gives a lower bound: each row of the result is as long as the longest row of B that it draws on, or longer."""
    gpu, a = problem.place.gpu, problem.a

    def on_host(array: Array) -> Array:
        if not gpu:
            return array
        with problem.place.allocating("bounding the size of a product"):
            return gpu.to_host(array)

    ends, b_ends, total = on_host(a.indptr), on_host(problem.b.indptr), 0
    for start, end in pairwise(cut_rows(ends, problem.entries_at_a_time)):
        own_ends = ends[start : end + 1] - ends[start]
        if own_ends[-1]:
            named = on_host(a.indices[int(ends[start]) : int(ends[end])])
            starts = own_ends[:-1][own_ends[1:] > own_ends[:-1]]
            total += int(np.maximum.reduceat(b_ends[1:][named] - b_ends[named], starts).sum(dtype=np.int64))
    return total
