"""The storages of `with_values`, which read an array that others own: one matrix's values, or a batch's."""

from __future__ import annotations

from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._matrix.assembly import Assembly
from plait._matrix.building import checks
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import PlanCache
from plait._matrix.siblings import Family, InFamily
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array, Dense, describe, tensor_kind
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.host.interrupts import fork_safe_lock
from plait._runtime.places import Place


class BatchStorage(InFamily):
    """On the host it has no family."""

    def __init__(
        self, pattern: Pattern, values: Dense, assembly: Assembly | None, family: Family | None, stream: int = 0
    ) -> None:
        self.pattern, self.nnz, self.assembly = pattern, pattern.nnz, assembly or Assembly(pattern.nnz)
        self.external_values, self.batch = values, values.shape[:-1]
        self.device, self.dtype = values.device, values.dtype
        self.tensor_kind = tensor_kind(values.device, values)
        self.tensor = values.source if self.tensor_kind else None
        if values.device == CPU:
            self.gpu, self.lock = None, fork_safe_lock()
        else:
            self.family = family = family or Family.of(open_gpu(values.device), pattern)
            self.gpu, self.lock = family.gpu, family.lock
            if stream:
                self.made_on(stream)

    def current_values(self) -> Dense:
        """Describes the array as it is now. It may have moved, since nothing keeps its address."""
        before, now = self.external_values, describe(self.external_values.source, "data")
        if now.shape != before.shape or now.dtype != before.dtype or now.device != before.device:
            raise checks.changed_external_values()
        return now

    def check_external_values(self) -> None:
        self.current_values()

    @property
    def values(self) -> Array:
        """Call while `allocating`."""
        return (now := self.current_values()).framework.read(now)


def batch_result(
    place: Place,
    pattern: Pattern,
    values: Any,
    kind: Dense | None,
    assembly: Assembly | None = None,
    family: Family | None = None,
) -> BatchStorage:
    """Gives a batch on a new array, whose values are handed out in `kind`. Call while `allocating`."""
    dense = describe(values, "data")
    if kind and not kind.framework.is_immutable and type(dense.framework) is not type(kind.framework):
        dense = describe(kind.framework.adopt(values, kind), "data")
    made = BatchStorage(pattern, dense, assembly, family, place.stream)
    made.is_result, made.tensor_kind = True, kind
    return made


def one_matrix_only(shape: tuple[int, ...]) -> InvalidTypeError:
    return InvalidTypeError(
        f"this takes one matrix, but got a batch of shape {shape}; pass each B[i]. Batches go into products with dense "
        "operands, sampled_multiply, sampled_add, softmax and triangular_solve"
    )


def source_of(storage: Storage, order: object) -> Assembly | None:
    """Gives the assembly that values in that order need, if any."""
    if not isinstance(order, str) or order not in ("canonical", "source"):
        raise InvalidValueError(f"order={order!r} is unknown; pass 'canonical', or 'source' for the order of building")
    if order == "canonical":
        return None
    if not storage.assembly.is_source:
        raise InvalidValueError(
            "order='source' is the order of the entries that a matrix was built from, but this matrix is the result "
            "of an operation; call with_values of the one that was built"
        )
    return None if storage.assembly.order is None else storage.assembly


def reading(owner: Storage, data: Any, source: Assembly | None) -> tuple[Storage, PlanCache]:
    """Gives a storage on the owner's pattern that reads `data`, which is in the order of `source` if there is one."""
    length = source.count if source else owner.nnz
    if (
        owner.family
        and getattr(data, "ndim", None) == 1
        and (sibling := owner.family.sibling(data, owner.assembly, length))
    ):
        return sibling
    dense = checks.checked_external_values(data, length, owner.device, is_source=source is not None)
    if dense.framework.is_immutable:
        storage = JaxStorage.beside(owner, data, source is not None)
        storage.read()  # now, since the array can be donated or deleted
        return storage, PlanCache()
    if made := shared(owner.pattern, dense, owner.assembly, owner.family):
        if owner.gpu and not owner.family:
            owner.usage.share()
            owner.family = made[0].family
        return made
    with (place := Place.on(owner.device, dense)).allocating("with_values"), owner.lock:
        return owner.sibling(place, dense.framework.read(dense), dense), PlanCache()


def shared(
    pattern: Pattern, values: Dense, assembly: Assembly | None, family: Family | None
) -> tuple[Storage, PlanCache] | None:
    """Gives a batch or a sibling on checked values, or None for one matrix whose values no GPU can read in place."""
    if len(values.shape) > 1:
        return BatchStorage(pattern, values, assembly, family, Place.on(values.device, values).stream), PlanCache()
    if not values.is_stream_ordered or not values.address or not pattern.nnz:
        return None
    family = family or Family.of(open_gpu(values.device), pattern)
    family.admit(values)
    return family.sibling(values.source, assembly, values.shape[0])
