"""The storage of a matrix whose values are an array of JAX, a tracer, or any other leaf of a pytree."""

from __future__ import annotations

from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from plait._matrix.assembly import Assembly
from plait._matrix.building import checks
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array, describe, jax_kind
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.host.interrupts import fork_safe_lock
from plait._runtime.numbers.halves import FLOAT32
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.ordering import Usage


class JaxStorage(Storage):
    """Making one checks nothing and never waits, since JAX puts anything in a pytree's leaves, at every call.

    A call outside JAX's transforms reads a copy, since the array may be donated while the work is queued.
    """

    changes_externally = True

    def __init__(self, pattern: Pattern, assembly: Assembly, device: int, leaf: Any, in_source_order: bool) -> None:
        self.pattern, self.assembly, self.nnz, self.device, self.leaf = pattern, assembly, pattern.nnz, device, leaf
        self.dtype, self.batch = getattr(leaf, "dtype", FLOAT32), tuple(getattr(leaf, "shape", ())[:-1])
        self.external_values = self.tensor_kind = jax_kind(device, self.dtype)
        self.gpu, self.tensor, self.lock = None if device == CPU else open_gpu(device), None, fork_safe_lock()
        self.in_source_order = in_source_order
        self._held: list[object] = [pattern, assembly]

    @classmethod
    def beside(cls, owner: Storage, leaf: Any, in_source_order: bool) -> JaxStorage:
        if owner.gpu:
            owner.usage.share()
        return cls(owner.pattern, owner.assembly, owner.device, leaf, in_source_order)

    def check(self, values: Any) -> None:
        """Refuses a description of the leaf that does not fit the pattern."""
        checks.check_external_values(
            values, self.assembly.count if self.in_source_order else self.nnz, self.in_source_order
        )

    @property
    def has_leaf(self) -> bool:
        """Says whether the leaf is still there, or is the only place of the values."""
        return "values" not in vars(self) or not getattr(self.leaf, "is_deleted", bool)()

    @cached_property
    def usage(self) -> Usage:  # type: ignore[override]
        assert self.gpu
        (usage := self.gpu.new_usage()).share()
        usage.free_after(self, self._held, pooled=True)
        return vars(self).setdefault("usage", usage)

    @cached_property
    def values(self) -> Array:
        return self.read()

    def read(self) -> Array:
        self.check(dense := describe(self.leaf, "a matrix's values"))
        with (place := Place.on(self.device, dense)).allocating("reading a matrix's values"):
            values = place.fetch(dense)
            if place.gpu or dense.framework.is_immutable:
                copy = place.result(dense.shape, dense.dtype)
                copy[...], values = values, copy
                place.wait()  # from here on, any stream may read them
        self._held.append(values)
        return vars(self).setdefault("values", values)


def register_pytrees(matrix_type: type, vector_type: type, jax: Any) -> None:
    @cache
    def pytrees() -> Any:
        import plait._frameworks.pytrees as module  # not at the top, since it makes matrices

        return module

    register = jax.tree_util.register_pytree_node
    register(matrix_type, lambda matrix: pytrees().flatten(matrix), lambda structure, leaves: structure.on(*leaves))
    register(vector_type, lambda vector: pytrees().flatten(vector._row), lambda *given: pytrees().vector_on(*given))
