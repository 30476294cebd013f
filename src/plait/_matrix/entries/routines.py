"""What each device must give, and the steps that are the same on all. Call every method while `allocating`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait._matrix.derived.conversion import converted
from plait._matrix.pattern import Pattern, expand
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import Scalar
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.places import Place

# Rows or columns. A range is within the matrix. An array is contiguous, int32 or int64, and unchecked: it may count
# from the end, and a routine raises a plain `IndexError` if it is out of range.
Picks: TypeAlias = range | Array


class Entries(NamedTuple):
    pattern: Pattern
    values: Array  # contiguous


class Function(IntEnum):
    MULTIPLY, DIVIDE, POWER, ABS, REAL, IMAG = range(6)
    NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, NOT_SMALL = range(6, 12)  # these give booleans


class Per(IntEnum):
    MATRIX, ROW, COLUMN, ENTRY = range(4)


class Other(NamedTuple):
    """This is a function's second operand: a vector, or for the whole matrix a NumPy number too.

    It is no half. The function computes in its precision.
    """

    per: Per
    values: Any


class Reduction(IntEnum):
    SUM, MAX, MIN, COUNT = range(4)


class Routines(ABC):
    """Those that only move values take them of any type of 2 to 16 bytes. A result may share an operand's arrays."""

    def __init__(self, place: Place) -> None:
        self.place, self.xp = place, place.xp

    @abstractmethod
    def take_rows(self, a: Entries, rows: Picks) -> Entries: ...

    @abstractmethod
    def take_columns(self, a: Entries, columns: Picks) -> Entries: ...

    @abstractmethod
    def keep(self, a: Entries, mask: Array) -> Entries: ...

    @abstractmethod
    def concatenate(self, pieces: Sequence[Entries], first_columns: Sequence[int], width: int) -> Entries:
        """Puts the pieces, which have one dtype, below each other."""

    @abstractmethod
    def look_up(self, a: Entries, rows: Picks, columns: Picks) -> Array:
        """Gives the value at each pair, or zero."""

    @abstractmethod
    def kron(self, a: Entries, b: Entries) -> Entries:
        """Both have one dtype."""

    @abstractmethod
    def mapped(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        """Gives the function of each value, rounded to `dtype`."""

    @abstractmethod
    def reduced(self, reduction: Reduction, a: Entries, axis: int | None) -> Array:
        """Gives a vector, of one element for no axis. Unstored zeros count, and halves give float32."""

    @abstractmethod
    def total(self, values: Array) -> Array:
        """Gives the sum of a vector, as `reduced` would."""

    @abstractmethod
    def added_to(self, dense: Array, a: Entries) -> Array:
        """Gives the sum, and may overwrite `dense` for it, which is contiguous and of the matrix's shape and dtype."""

    def converted(self, values: Array, dtype: DType, scale: Scalar = 1.0) -> Array:
        """Gives a vector, scaled and then rounded."""
        return converted(self.place, values, dtype, scale)

    def filled(self, shape: tuple[int, ...], source: Any, dtype: DType, scale: Scalar = 1.0) -> Array:
        """Gives a new, contiguous array with a number, or with an array that broadcasts, times `scale`."""
        if np.isscalar(source):
            if not source:
                return self.xp.zeros(shape, dtype)
            source = self.place.bring(np.asarray(source))
        result = self.xp.empty(shape, dtype)
        result[...] = self.converted(source.reshape(-1), dtype, scale).reshape(source.shape)
        return result

    def at_entries(self, dense: Array, pattern: Pattern) -> Array:
        """Gives the elements of an array of the pattern's shape."""
        return dense[self.rows_of(pattern), pattern.indices]

    def rows_of(self, pattern: Pattern) -> Array:
        return expand(self.place, pattern.indptr, pattern.nnz)

    def numbered(self, pattern: Pattern, first: int = 0) -> Entries:
        """Gives entries whose values are their places, so that a routine tells where it has moved each."""
        return Entries(pattern, self.xp.arange(first, first + pattern.nnz, dtype=index_dtype(first + pattern.nnz)))

    def in_common(self, a: Entries, b: Entries) -> tuple[Entries, Entries]:
        """Gives both at the positions that both store."""
        places = self.look_up(self.numbered(b.pattern, first=1), self.rows_of(a.pattern), a.pattern.indices)
        is_common = places > 0
        kept = self.keep(a, is_common)
        return kept, Entries(kept.pattern, b.values.take(places[is_common] - 1))

    def side_by_side(self, pieces: Sequence[Entries], first_columns: Sequence[int], width: int) -> Entries:
        """Joins pieces of one height. In each row, a piece's entries must all lie before those of the next."""
        stacked, count, height = self.concatenate(pieces, first_columns, width), len(pieces), pieces[0].pattern.shape[0]
        if count == 1 or not height:
            return stacked
        order = self.xp.arange(count * height, dtype=index_dtype(count * height)).reshape(count, height).T.ravel()
        pattern, values = self.take_rows(stacked, order)
        return Entries(self._measured((height, width), pattern.indptr[::count].copy(), pattern.indices), values)

    def _measured(self, shape: tuple[int, int], indptr: Array, indices: Array) -> Pattern:
        return Pattern.of(shape, indptr, indices)

    def _on_picked_columns(self, a: Entries, columns: Array) -> tuple[Entries, Array]:
        """Drops the other columns of a matrix that is too wide for a table of them all, and renumbers the picks."""
        xp, (pattern, _), (height, width) = self.xp, a, a.pattern.shape
        if width <= 2**16 + 8 * (pattern.nnz + len(columns)):
            return a, columns
        if columns.min().item() < -width or columns.max().item() >= width:
            raise IndexError
        used = xp.unique(columns := columns.astype(np.int64) % width)
        places = xp.minimum(xp.searchsorted(used, pattern.indices.astype(np.int64)), len(used) - 1)
        renumbered = Pattern((height, len(used)), pattern.indptr, places.astype(pattern.indices.dtype), 0)
        return self.keep(Entries(renumbered, a.values), used[places] == pattern.indices), xp.searchsorted(used, columns)
