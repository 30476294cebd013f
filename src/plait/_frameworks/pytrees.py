"""A matrix as one of JAX's pytrees: its one leaf is its stored values. This needs none of JAX's tracing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax

from plait._matrix.assembly import Assembly
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.matrix import SparseMatrix, from_view
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import PlanCache
from plait._matrix.storage import Storage
from plait._matrix.vector import SparseVector, vector_of
from plait._matrix.view import Part, View
from plait._runtime.arrays import DType, jax_kind
from plait._runtime.hook import is_jax_tracing, jax_hooks
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.scalars import Scalar

_copies = WeakKeyDictionary[Storage, tuple[int, Any]]()  # each with the version of the values


@dataclass(frozen=True, repr=False)
class Structure:
    """This is all of a matrix but its stored values. JAX traces a function anew for each one.

    A dtype here, and in the parts, is None if it is that of the values, so that it follows them.
    """

    pattern: Pattern
    device: int
    transposed: bool = False
    conjugated: bool = False
    scale: Scalar = 1.0
    dtype: DType | None = None
    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, matrix: SparseMatrix) -> Structure:
        view, storage = matrix._any_view, matrix._any_view.storage
        if storage.gpu and type(storage) is not JaxStorage and not storage.family:  # those always share their pattern
            storage.usage.share()
        if storage.assembly.is_source:
            storage.pattern.kept["source"] = storage.assembly

        def own(dtype: DType) -> Any:
            return None if dtype == storage.dtype else dtype

        parts = tuple(part._replace(dtype=own(part.dtype)) for part in view.parts)
        changes = view.transposed, view.conjugated, view.scale, own(view.dtype), parts
        return cls(storage.pattern, storage.device, *changes)

    @property
    def assembly(self) -> Assembly:
        """The pattern keeps it, since a matrix and a result on its pattern are one structure."""
        return self.pattern.kept.get("source") or Assembly(self.pattern.nnz)

    @property
    def in_source_order(self) -> bool:
        return bool(self.parts) and self.parts[0].kind == "assembly"

    def view_of(self, storage: Storage) -> View:
        def dtype(least: DType | None) -> DType:
            return storage.dtype if least is None else common_dtype([least, storage.dtype])

        shape, parts = self.pattern.shape, tuple(part._replace(dtype=dtype(part.dtype)) for part in self.parts)
        shape = (shape[1], shape[0]) if self.transposed else shape
        return View(storage, shape, dtype(self.dtype), self.transposed, self.conjugated, self.scale, parts)

    def on(self, leaf: Any) -> SparseMatrix:
        storage = JaxStorage(self.pattern, self.assembly, self.device, leaf, self.in_source_order)
        return from_view(self.view_of(storage), PlanCache())

    def __repr__(self) -> str:
        (rows, columns), name = self.pattern.shape, f"pattern {id(self.pattern):#x}"
        return f"<{self.scale} * {self.on(None)._any_view.spelled(name)}: {self.pattern.nnz} of {rows} x {columns}>"


def flatten(matrix: SparseMatrix) -> tuple[tuple[Any], Structure]:
    return (leaf_of(matrix),), Structure.of(matrix)


def vector_on(structure: Structure, leaves: Any) -> SparseVector:
    return vector_of(structure.on(*leaves))


def leaf_of(matrix: SparseMatrix) -> Any:
    """Gives the stored values as JAX takes them. A copy of plait's own lasts until they change."""
    storage = matrix._any_view.storage
    if isinstance(storage, JaxStorage) and storage.has_leaf:
        return storage.leaf
    if is_jax_tracing():
        jax_hooks().require_unchanged([storage])
    version, copy = _copies.get(storage, (-1, None))
    if version != storage.version or copy.is_deleted() or copy.dtype != jax.dtypes.canonicalize_dtype(storage.dtype):
        with jax.core.eval_context():
            version, copy = storage.version, _copy_of(storage)
        if not storage.changes_externally:
            _copies[storage] = version, copy
    return copy


def _copy_of(storage: Storage) -> Any:
    """Values on the host go to JAX's default device, as NumPy's arrays do."""
    if storage.gpu:
        with storage.reading(storage.place(), "giving JAX a matrix's values") as xp:
            kind = jax_kind(storage.device, storage.dtype)
            copy = kind.framework.adopt(xp.ascontiguousarray(storage.values), kind)
        return copy.astype(jax.dtypes.canonicalize_dtype(copy.dtype))
    storage.check_external_values()
    return jax.numpy.asarray(storage.values.copy())  # JAX would read the memory later, or share it
