"""The methods of a batch, and the values of a matrix that reads them in the order of its source."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._errors import InvalidIndexError, InvalidValueError
from plait._matrix.matrix import SparseMatrix, from_view, matrix, sharing
from plait._ops.gather import gathered
from plait._runtime.arrays import framework_of, tensor_kind
from plait._runtime.devices import resolve_device
from plait._runtime.numbers.sparse_types import matrix_dtype
from plait._runtime.pytorch.hook import needs_gradient, pytorch

copy = gathered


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
    try:
        values = storage.external_values.source[key]
    except IndexError as error:
        raise InvalidIndexError(f"the batch has the leading axes {storage.batch}: {error}") from None
    arguments = storage.pattern, values, storage.family
    made = pytorch().from_values(*arguments) if needs_gradient(values) else sharing(*arguments)
    own = made._any_view.storage
    own.assembly, own.is_result = storage.assembly, storage.is_result
    return from_view(view.on(own), made._plans)


def _axes_taken(key: Any) -> int:
    is_mask = "bool" in str(getattr(key, "dtype", ""))
    return 0 if key is None else key.ndim if is_mask else 1


def _stacked(a: SparseMatrix, arrays: list[Any]) -> Any:
    if not arrays:
        raise InvalidValueError(f"the batch of shape {a.shape} has no matrix")
    kind = framework_of(arrays[0])
    assert kind
    return kind.stacked(arrays).reshape(*a.shape[:-2], *arrays[0].shape)


def to_dense(a: SparseMatrix) -> Any:
    return _stacked(a, [a[member].toarray() for member in np.ndindex(a.shape[:-2])])


def sums(a: SparseMatrix, axis: Any) -> Any:
    if not isinstance(axis, int | np.integer) or axis not in (-2, -1, a.ndim - 2, a.ndim - 1):
        raise InvalidValueError(f"a batch is summed along one of its last two axes, not axis={axis!r}; sum its .values")
    return _stacked(a, [a[member].sum(int(axis) % a.ndim - a.ndim) for member in np.ndindex(a.shape[:-2])])


def converted(a: SparseMatrix, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    """Does for a batch what `plait.matrix` does."""
    storage = a._any_view.storage
    target, dtype = resolve_device(device, storage.device), matrix_dtype(a.dtype, dtype)
    storage.check_external_values()  # which refuses a gradient
    if a._any_view.is_plain and not copy and (target, dtype) == (storage.device, a.dtype):
        return a
    members = [matrix(a[member], device=device, dtype=dtype) for member in np.ndindex(a.shape[:-2])]
    for each in members:
        each._view.storage.tensor_kind = tensor_kind(target, storage.tensor_kind)
    values = _stacked(a, [each.values for each in members])
    made = members[0].with_values(values)
    made._any_view.storage.is_result = True
    return made
