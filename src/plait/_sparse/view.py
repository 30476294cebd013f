"""What a `SparseMatrix` stands for: a storage, maybe transposed, conjugated and scaled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from plait._runtime.arrays import DType
from plait._runtime.places import Place
from plait._sparse.canonical import Assembly
from plait._sparse.dtypes import Scalar, plain_scalar, scaled_dtype
from plait._sparse.storage import Storage


@dataclass(frozen=True, eq=False, slots=True)
class View:
    storage: Storage
    shape: tuple[int, int]
    dtype: DType
    transposed: bool = False
    conjugated: bool = False  # only ever of a complex storage
    scale: Scalar = 1.0

    @classmethod
    def of(cls, storage: Storage) -> View:
        return cls(storage, storage.pattern.shape, storage.dtype)

    @property
    def is_plain(self) -> bool:
        return not self.transposed and not self.conjugated and self.scale == 1 and self.dtype == self.storage.dtype

    def transpose(self) -> View:
        rows, columns = self.shape
        return View(self.storage, (columns, rows), self.dtype, not self.transposed, self.conjugated, self.scale)

    def conjugate(self) -> View:
        conjugated = self.storage.dtype.kind == "c" and not self.conjugated
        return View(self.storage, self.shape, self.dtype, self.transposed, conjugated, self.scale.conjugate())

    def times(self, factor: Any) -> View:
        scale = self.scale * plain_scalar(factor, "the factor")
        return replace(self, scale=scale, dtype=scaled_dtype(self.dtype, factor))

    def materialize(self, dtype: DType) -> Storage:
        """A new storage, on the same device, that holds what this view stands for."""
        place = Place.on(self.storage.device)
        with self.storage.reading(place, "copying a view"):
            pattern, values = self.storage.pattern, self.storage.values
            if self.transposed:
                pattern, order = pattern.transposed(place)
                values = values[order]
            else:
                pattern = replace(pattern, indptr=pattern.indptr.copy(), indices=pattern.indices.copy())
            values = (values.conj() if self.conjugated else values).astype(self.dtype)
            if self.scale != 1:
                values *= self.scale
            return Storage(place, pattern, values.astype(dtype, copy=False), Assembly(pattern.nnz))
