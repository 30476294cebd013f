"""Where a matrix's entries are: CSR, sorted, with no duplicates. A pattern never changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import scipy.sparse

from plait._matrix.derived.conversion import converted
from plait._matrix.on_gpu.rows import expand_rows
from plait._matrix.on_gpu.sorting import sort_entries
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place

Derived = TypeVar("Derived")


@dataclass(frozen=True, eq=False)
class Gaps:
    """Gaps are the places along one axis that have no entry."""

    places: Array
    mask: Array  # true at each of them; None if there are none

    @classmethod
    def where(cls, mask: Array) -> Gaps:
        (places,) = mask.nonzero()
        return cls(places, mask if len(places) else None)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        return int(self.places.nbytes + self.mask.nbytes) if self else 0


@dataclass(eq=False)  # frozen, it would take three times as long to make
class Pattern:
    shape: tuple[int, int]
    indptr: Array
    indices: Array  # of the same dtype as indptr
    longest_row: int
    is_lent: bool = False  # whether it may be the user's memory, which no result must go on using
    kept: dict[Hashable, Any] = field(init=False, default_factory=dict)  # of what was worked out from it, for good

    @classmethod
    def of(cls, shape: tuple[int, int], indptr: Array, indices: Array) -> Pattern:
        return cls(shape, indptr, indices, int((indptr[1:] - indptr[:-1]).max()) if shape[0] else 0)

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @property
    def nbytes(self) -> int:
        return int(self.indptr.nbytes + self.indices.nbytes)

    @property
    def csr(self) -> list[Array]:
        """Gives the fields of `Csr` in csr.cuh."""
        return [self.indptr, self.indices]

    @property
    def mean_row(self) -> float:
        return self.nnz / max(self.shape[0], 1)

    def skews(self, xp: Any) -> tuple[float, float]:
        """Gives the root mean square over the mean, of rows' and of columns' lengths. Call while `allocating`."""
        if not self.nnz:
            return 1.0, 1.0
        is_wide = self.shape[1] > 4 * self.nnz
        of_columns = xp.unique(self.indices, return_counts=True)[1] if is_wide else xp.bincount(self.indices)
        rows, columns = (float(xp.square(each.astype(float)).sum()) for each in (xp.diff(self.indptr), of_columns))
        return math.sqrt(rows * self.shape[0]) / self.nnz, math.sqrt(columns * self.shape[1]) / self.nnz

    def gaps(self, place: Place, axis: int) -> Gaps:
        """Gives the empty rows, or for axis 1 the empty columns. They are found once."""

        def find() -> Gaps:
            with place.allocating("finding a matrix's empty rows and columns") as xp:
                gaps = Gaps.where(unused(xp, self.indices, self.shape[1]) if axis else xp.diff(self.indptr) == 0)
                place.wait()
            return gaps

        return self.derive(place, ("gaps", axis), find, keep=True)

    def entries_of_source(self, place: Place, order: Array, starts: Array | None) -> Array:
        """Gives the entry that each of those of the source has become, given the `Assembly`. They are found once."""

        def find() -> Array:
            count = len(order)
            with place.allocating("finding the entries of a matrix's source") as xp:
                entries = xp.empty(count, order.dtype)
                entries[order] = xp.arange(count, dtype=order.dtype) if starts is None else expand(place, starts, count)
                place.wait()
            return entries

        return self.derive(place, "entries of source", find, keep=True)

    def shared(self, key: Hashable) -> Any:
        """Gives what `derive` has worked out for that key, or None if no one holds it."""
        return vars(self).get("_shared", {}).get(key)

    def derive(self, place: Place, key: Hashable, work_out: Callable[[], Derived], keep: bool) -> Derived:
        """Gives `work_out`'s result, shared while anyone holds it (with `keep`, the pattern). `work_out` must wait."""
        derived = self.shared(key)
        if derived is None:
            derived = work_out()
            if place.allocator:
                return derived  # a workspace, which belongs to one call or plan
            # Most patterns never need the dictionary. By `setdefault`, two threads get the same.
            derived = vars(self).setdefault("_shared", WeakValueDictionary()).setdefault(key, derived)
        if keep:
            self.kept[key] = derived
        return derived

    def for_a_result(self, place: Place) -> Pattern:
        if not self.is_lent:
            return self
        with place.allocating("copying a pattern"):
            indptr, indices = (place.result(len(array), array.dtype) for array in self.csr)
            indptr[...], indices[...] = self.csr
            place.wait()
        return Pattern(self.shape, indptr, indices, self.longest_row)

    def for_all_results(self, place: Place) -> Pattern:
        """The results on a lent pattern share one copy, so that each can be a later call's `out`."""
        return self.derive(place, "copy", lambda: self.for_a_result(place), keep=False) if self.is_lent else self

    def with_indices(self, dtype: DType) -> Pattern:
        """Gives this pattern with indices of `dtype`. Call while `allocating`."""
        if dtype == self.indices.dtype:
            return self
        return Pattern(self.shape, self.indptr.astype(dtype), self.indices.astype(dtype), self.longest_row)

    def without_empty_columns(self, place: Place) -> tuple[Array, Pattern]:
        """Gives the columns that have entries, and this pattern on those alone. Call while `allocating`."""
        used = place.xp.unique(self.indices)
        return used, self.on_columns(place, used)

    def on_columns(self, place: Place, used: Array) -> Pattern:
        indices = place.xp.searchsorted(used, self.indices).astype(self.indices.dtype) if self.nnz else self.indices
        return Pattern((self.shape[0], len(used)), self.indptr, indices, self.longest_row)

    def to_scipy(self, values: Array) -> Any:
        """Gives a `csr_array` of this pattern and `values`, as a rule on the same memory."""
        wrapped = scipy.sparse.csr_array((values, self.indices, self.indptr), shape=self.shape)
        wrapped.has_canonical_format = True
        return wrapped

    def transposed(self, place: Place, values: Array | None = None) -> tuple[Pattern, Array]:
        """Gives the transpose's pattern, and where each of its entries stands in this one. Call while `allocating`.

        Given contiguous `values`, it gives those in the transpose's order instead.
        """
        rows, columns = self.shape
        dtype = self.indices.dtype
        place.require_memory(columns * 2 * dtype.itemsize, f"the transpose of a {rows} x {columns} matrix")
        if place.gpu:
            found = sort_entries(place, (columns, rows), self.indices, self.indptr, True, values)
            pattern, order = Pattern((columns, rows), found.indptr, found.indices, found.longest_row), found.order
            if found.values is not None:
                return pattern, found.values
        else:
            flipped = self.to_scipy(np.arange(self.nnz, dtype=dtype)).tocsc()
            indptr, indices = (array.astype(dtype, copy=False) for array in (flipped.indptr, flipped.indices))
            pattern, order = Pattern.of((columns, rows), indptr, indices), flipped.data
        return pattern, order if values is None else converted(place, values, values.dtype, order=order)


def unused(xp: Any, indices: Array, extent: int) -> Array:
    """Gives a mask that is true at each number below `extent` that is missing from `indices`."""
    mask = xp.ones(extent, bool)
    mask[indices] = False
    return mask


def expand(place: Place, indptr: Array, nnz: int) -> Array:
    """Gives the row of each entry."""
    if place.gpu:
        return expand_rows(place, indptr, nnz)
    return np.repeat(np.arange(len(indptr) - 1, dtype=indptr.dtype), np.diff(indptr))


def cut_rows(ends: Array, most: int) -> list[int]:
    """Gives the cuts that split the rows into the fewest runs that each cost at most `most`, or are a single row.

    `ends`, on the host, is the running sum of the rows' costs, from 0. The cuts start with 0 and end with the last.
    """
    cuts = [0]
    while (start := cuts[-1]) < len(ends) - 1:
        end = ends.dtype.type(min(int(ends[start]) + most, int(ends[-1])))  # or NumPy would convert all of `ends`
        cuts.append(max(int(ends.searchsorted(end, side="right")) - 1, start + 1))
    return cuts


def compress(place: Place, sorted_rows: Array, rows: int) -> Array:
    """Gives `indptr` from the row of each entry: it is the inverse of `expand`."""
    xp, dtype = place.xp, sorted_rows.dtype
    if not len(sorted_rows):
        return xp.zeros(rows + 1, dtype)
    return xp.searchsorted(sorted_rows, xp.arange(rows + 1, dtype=dtype)).astype(dtype)
