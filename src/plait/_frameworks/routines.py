"""`Routines` on a framework's arrays, so that it follows them for its gradients.

A routine that moves values runs as it is, on their positions, and the array is then indexed by those. The arithmetic
is the framework's own.
"""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError
from plait._frameworks.arrays import Arrays
from plait._matrix.entries.routines import Entries, Function, Other, Per, Picks, Reduction, Routines
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.scalars import Scalar
from plait._runtime.numbers.sparse_types import named_dtype, sum_dtype

_ARITHMETIC: dict[Function, Callable[[Any, Any], Any]] = {
    Function.MULTIPLY: operator.mul,
    Function.DIVIDE: operator.truediv,
    Function.POWER: operator.pow,
    Function.ABS: lambda values, _: abs(values),
}


class FrameworkRoutines(Routines):
    arrays: Arrays

    def __init__(self, inner: Routines) -> None:
        super().__init__(inner.place)
        self._inner = inner

    @abstractmethod
    def _part(self, values: Any, is_imaginary: bool) -> Any:
        """Gives the real or the imaginary parts, as an array of their own."""

    @abstractmethod
    def _mask(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        """Works as `mapped` does for a comparison, whose result is plait's own array."""

    @abstractmethod
    def _extremes(self, values: Any, places: Any, count: int, terms: int, is_maximum: bool) -> Any:
        """Gives the extreme at each of `count` places. One that has fewer values than `terms` has a zero too."""

    def _constant(self, array: Array) -> Any:
        return self.arrays.constant(self.place, array)

    def _taken(self, values: Any, places: Array) -> Any:
        return self.arrays.taken(values, self._constant(places))

    def _moved(self, numbered: Entries, values: Any) -> Entries:
        return Entries(numbered.pattern, self._taken(values, numbered.values))

    def _widened(self, values: Any, *dtypes: DType) -> Any:
        return self.arrays.cast(values, sum_dtype(common_dtype([named_dtype(values.dtype), *dtypes])))

    def _after_zeros(self, values: Any, count: int) -> Any:
        return self.arrays.xp.concatenate([self.filled((count,), 0, named_dtype(values.dtype)), values])

    def take_rows(self, a: Entries, rows: Picks) -> Entries:
        return self._moved(self._inner.take_rows(self.numbered(a.pattern), rows), a.values)

    def take_columns(self, a: Entries, columns: Picks) -> Entries:
        return self._moved(self._inner.take_columns(self.numbered(a.pattern), columns), a.values)

    def keep(self, a: Entries, mask: Array) -> Entries:
        return self._moved(self._inner.keep(self.numbered(a.pattern), mask), a.values)

    def concatenate(self, pieces: Sequence[Entries], first_columns: Sequence[int], width: int) -> Entries:
        blanks = [Entries(each.pattern, self.xp.zeros(each.pattern.nnz, np.int16)) for each in pieces]
        pattern = self._inner.concatenate(blanks, first_columns, width).pattern
        return Entries(pattern, self.arrays.xp.concatenate([each.values for each in pieces]))

    def in_common(self, a: Entries, b: Entries) -> tuple[Entries, Entries]:
        left, right = self._inner.in_common(self.numbered(a.pattern), self.numbered(b.pattern))
        return self._moved(left, a.values), self._moved(right, b.values)

    def look_up(self, a: Entries, rows: Picks, columns: Picks) -> Array:
        places = self._inner.look_up(self.numbered(a.pattern, first=1), rows, columns)
        return self._taken(self._after_zeros(a.values, 1), places)

    def kron(self, a: Entries, b: Entries) -> Entries:
        xp, factors = self.xp, []
        for numbered, values in enumerate((a.values, b.values)):
            operands = (
                Entries(each.pattern, (xp.arange if place == numbered else xp.ones)(each.pattern.nnz, dtype=float))
                for place, each in enumerate((a, b))
            )
            pattern, places = self._inner.kron(*operands)
            factors.append(self._taken(self._widened(values), places.astype(np.int64)))  # its gradient is a sum
        return Entries(pattern, self.arrays.cast(factors[0] * factors[1], named_dtype(a.values.dtype)))

    def mapped(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        (pattern, values), (per, others) = a, other
        if function in (Function.REAL, Function.IMAG):
            return self.arrays.cast(self._part(values, function == Function.IMAG), dtype)
        if function not in _ARITHMETIC:
            return self._mask(function, a, other, dtype)
        if per in (Per.ROW, Per.COLUMN):
            others = self._taken(others, self.rows_of(pattern) if per == Per.ROW else pattern.indices)
        others = others.item() if isinstance(others, np.generic) else others
        return self.arrays.cast(_ARITHMETIC[function](self._widened(values, dtype), others), dtype)

    def reduced(self, reduction: Reduction, a: Entries, axis: int | None) -> Array:
        pattern, values, (height, width) = a.pattern, self._widened(a.values), a.pattern.shape
        if reduction != Reduction.SUM and named_dtype(values.dtype).kind == "c":
            raise InvalidTypeError("the maximum and the minimum of complex values have no gradient; take abs or .real")
        if axis is None:
            if reduction == Reduction.SUM:
                return self.total(values)
            values = self._after_zeros(values, int(len(values) < height * width))
            return (self.arrays.xp.amax if reduction == Reduction.MAX else self.arrays.xp.amin)(values, 0)[None]
        places, count = self._constant(self.rows_of(pattern) if axis else pattern.indices), pattern.shape[1 - axis]
        if reduction == Reduction.SUM:
            return self.arrays.summed_at(values, places, count)
        return self._extremes(values, places, count, pattern.shape[axis], reduction == Reduction.MAX)

    def total(self, values: Array) -> Array:
        return self._widened(values).sum(0)[None]

    def at_entries(self, dense: Array, pattern: Pattern) -> Array:
        return dense[self._coordinates(pattern)]

    def _coordinates(self, pattern: Pattern) -> tuple[Any, Any]:
        return self._constant(self.rows_of(pattern)), self._constant(pattern.indices)

    def converted(self, values: Array, dtype: DType, scale: Scalar = 1.0) -> Array:
        return self.arrays.cast(values if scale == 1 else self._widened(values, dtype) * scale, dtype)
