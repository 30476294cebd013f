"""How values in the order that a matrix was built from become its stored values."""

from __future__ import annotations

from dataclasses import dataclass

from plait._matrix.derived.conversion import converted, summed
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place


@dataclass(eq=False, slots=True)
class Assembly:
    count: int
    order: Array | None = None  # None: they came in canonical order
    starts: Array | None = None  # in `order`, of each entry's run of duplicates, and the end; None: no duplicates
    is_source: bool = False  # whether the matrix was built from a user's entries, and is no result

    def apply(self, place: Place, data: Array, dtype: DType) -> Array:
        """Gives the canonical values, of `dtype`. They are `data` itself if nothing is to be done."""
        if self.starts is None:
            return converted(place, data, dtype, order=self.order)
        return summed(place, data, dtype, self.order, self.starts)

    def counts(self, place: Place, dtype: DType) -> Array:
        """Gives what `apply` would for ones."""
        if self.starts is None:
            return place.xp.ones(self.count, sum_dtype(dtype)).astype(dtype, copy=False)
        return (self.starts[1:] - self.starts[:-1]).astype(sum_dtype(dtype)).astype(dtype, copy=False)
