"""Where a matrix's entries are: CSR, sorted, with no duplicates. A pattern never changes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from plait._runtime.arrays import Array
from plait._runtime.places import Place


@dataclass(frozen=True, eq=False)
class Pattern:
    shape: tuple[int, int]
    indptr: Array
    indices: Array  # of the same dtype as indptr
    longest_row: int

    @classmethod
    def of(cls, shape: tuple[int, int], indptr: Array, indices: Array) -> Pattern:
        return cls(shape, indptr, indices, int((indptr[1:] - indptr[:-1]).max()) if shape[0] else 0)

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @property
    def nbytes(self) -> int:
        return int(self.indptr.nbytes + self.indices.nbytes)

    def transposed(self, place: Place) -> tuple[Pattern, Array]:
        """The transpose's pattern, and where each of its entries stands in this one."""
        rows, columns = self.shape
        dtype = self.indices.dtype
        place.require_memory(columns * 2 * dtype.itemsize, f"the transpose of a {rows} x {columns} matrix")
        if place.gpu:
            order = place.xp.argsort(self.indices, kind="stable").astype(dtype)
            indptr = compress(place, self.indices[order], columns)
            return Pattern.of((columns, rows), indptr, expand(place, self.indptr, self.nnz)[order]), order
        numbered = scipy.sparse.csr_array((np.arange(self.nnz, dtype=dtype), self.indices, self.indptr), self.shape)
        flipped = numbered.tocsc()
        indptr, indices = (array.astype(dtype, copy=False) for array in (flipped.indptr, flipped.indices))
        return Pattern.of((columns, rows), indptr, indices), flipped.data


def expand(place: Place, indptr: Array, nnz: int) -> Array:
    """The row of each entry."""
    xp = place.xp
    if place.gpu:
        return xp.searchsorted(indptr[1:], xp.arange(nnz, dtype=indptr.dtype), side="right").astype(indptr.dtype)
    return xp.repeat(xp.arange(len(indptr) - 1, dtype=indptr.dtype), xp.diff(indptr))


def compress(place: Place, sorted_rows: Array, rows: int) -> Array:
    """The inverse of `expand`."""
    xp, dtype = place.xp, sorted_rows.dtype
    if not len(sorted_rows):
        return xp.zeros(rows + 1, dtype)
    return xp.searchsorted(sorted_rows, xp.arange(rows + 1, dtype=dtype)).astype(dtype)
