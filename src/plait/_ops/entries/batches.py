"""The methods of a batch, and the values of a matrix that reads them in the order of its source."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from plait._errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from plait._matrix.derived.csr import Step, after_steps
from plait._matrix.derived.selection import Selection
from plait._matrix.external import batch_result
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.matrix import SparseMatrix, from_view, sharing, wrap
from plait._matrix.plan_cache import PlanCache
from plait._ops.gather import gathered
from plait._runtime.arrays import framework_of, tensor_kind
from plait._runtime.devices import resolve_device
from plait._runtime.hook import needs_gradient, pytorch
from plait._runtime.numbers.sparse_types import matrix_dtype
from plait._runtime.places import Place


def assembled_values(a: SparseMatrix) -> Any:
    return gathered(a).values


def indexed(a: SparseMatrix, key: Any) -> SparseMatrix:
    """Indexes the leading axes, as the values' library would. A slice reads the same memory."""
    view, key = a._any_view, key if isinstance(key, tuple) else (key,)
    storage, axes = view.storage, sum(_axes_taken(each) for each in key)
    if axes > len(storage.batch) or any(each is Ellipsis for each in key):
        raise InvalidIndexError(
            f"only the leading axes of a batch, here {storage.batch}, can be indexed; for the rest write B[h][rows]"
        )
    assert storage.external_values
    of_jax = storage if isinstance(storage, JaxStorage) and storage.has_leaf else None
    source: Any = of_jax.leaf if of_jax else storage.external_values.source
    if storage.gpu and not of_jax:  # what the array's library does with it must wait for its last write
        with storage.lock:
            storage.usage_on(stream := storage.place().stream).enter(stream)
    try:
        values = (storage.values if source is None else source)[key]
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidIndexError(f"the batch has the leading axes {storage.batch}: {error}") from None
    if of_jax:
        return from_view(view.on(JaxStorage.beside(storage, values, of_jax.in_source_order)), PlanCache())
    arguments = storage.pattern, values, storage.family
    made = pytorch().from_values(*arguments) if needs_gradient(values) else sharing(*arguments)
    own = made._any_view.storage
    own.assembly, own.is_result, own.tensor_kind = storage.assembly, storage.is_result, storage.tensor_kind
    return from_view(view.on(own), made._plans)


def _axes_taken(key: Any) -> int:
    is_mask = "bool" in str(getattr(key, "dtype", ""))
    return 0 if key is None else key.ndim if is_mask else 1


def to_dense(a: SparseMatrix) -> Any:
    if not (arrays := [a[member].toarray() for member in np.ndindex(a.shape[:-2])]):
        raise InvalidValueError(f"the batch of shape {a.shape} has no matrix")
    kind = framework_of(arrays[0])
    assert kind
    return kind.stacked(arrays).reshape(a.shape)


def sums(a: SparseMatrix, axis: Any) -> Any:
    if not isinstance(axis, int | np.integer) or axis not in (-2, -1, a.ndim - 2, a.ndim - 1):
        raise InvalidValueError(f"a batch is summed along one of its last two axes, not axis={axis!r}; sum its .values")
    a, storage = a if axis in (-1, a.ndim - 1) else a.T, a._any_view.storage
    if storage.tensor is not None:
        ones = storage.tensor.new_ones(a.shape[-1], 1)
    else:
        with storage.place().allocating("the sum of a batch") as xp:
            ones, kind = xp.ones((a.shape[-1], 1), np.int8), storage.tensor_kind
            ones = kind.framework.adopt(ones, kind) if kind else ones
    return (a @ ones).squeeze(-1)


def scaled(a: SparseMatrix, factor: Any) -> SparseMatrix:
    """Multiplies by a number that needs a gradient."""
    plain = a if a._any_view.is_plain else gathered(a)
    if plain._any_view.storage.tensor is None and needs_gradient(factor):
        raise InvalidTypeError("the factor needs a gradient, so the batch's values must be a tensor too")
    return plain.with_values(plain.values * factor)


def converted(a: SparseMatrix, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    """Does for a batch what `plait.matrix` does."""
    view = a._any_view
    target, dtype = resolve_device(device, view.storage.device), matrix_dtype(a.dtype, dtype)
    view.storage.check_external_values()  # which refuses a gradient
    if view.is_plain and not copy and (target, dtype) == (view.storage.device, a.dtype):
        return a
    storage = view.storage if view.is_plain else gathered(a)._any_view.storage
    if view.is_whole:
        storage.assembly = view.storage.assembly
    moved = storage.copy_to(place := Place.on(target, storage.external_values))
    with place.allocating("converting a batch"):
        rows = moved.values.reshape(math.prod(storage.batch), storage.nnz)
        values = after_steps(place, rows, [Step(Selection(moved.pattern), dtype)]).reshape(moved.values.shape)
        kind = tensor_kind(target, storage.tensor_kind)
        return wrap(batch_result(place, moved.pattern, values, kind, moved.assembly))
