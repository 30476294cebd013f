"""The stored format of a pickled matrix, as docs/files.md gives it. Every later release must read each version.

It holds only Python's own types, so that it depends on no class of plait's or NumPy's, and `torch.load` trusts it. The
bytes are little-endian, as every machine is that plait runs on.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import numpy as np

from plait._errors import DeviceError, InvalidTypeError, InvalidValueError
from plait._matrix.matrix import SparseMatrix
from plait._matrix.vector import SparseVector, vector_of
from plait._runtime.arrays import Array
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.numbers.sparse_types import index_dtype, named_dtype
from plait._runtime.places import Place
from plait._runtime.pytorch.hook import pytorch
from plait._runtime.pytorch.private import map_location
from plait.toolchain import DynamicLibNotFoundError

VERSION = 2  # it adds batches, and only they are stored in it
_CHUNK = 1 << 30  # the protocol of `torch.save` takes no string of 4 GiB


def reduced(a: SparseMatrix) -> tuple[Any, ...]:
    view = a._any_view
    if a.requires_grad and not view.is_plain:
        raise InvalidTypeError(
            "a view of a matrix whose values need a gradient cannot be pickled, since it would lose that; pickle the "
            "matrix or view.copy(), and take the view afterwards"
        )
    tensor, first = view.storage.tensor if view.is_plain else None, a[(0,) * (a.ndim - 2)] if a.ndim > 2 else a
    arguments, copy_to = (Place(), view.dtype), first._view.copy_to
    copy = pytorch().without_gradients(copy_to, *arguments) if a.requires_grad else copy_to(*arguments)
    values = None if tensor is not None else copy.values if first is a else a.to("cpu").copy()._any_view.storage.values
    arrays = {
        "indptr": copy.pattern.indptr,
        "indices": copy.pattern.indices,
        "values": values,
        "order": copy.assembly.order,
        "starts": copy.assembly.starts,
    }
    state = {name: _stored(array) for name, array in arrays.items() if array is not None}
    tied = {} if tensor is None else {"tensor": tensor}  # itself, so that a module's matrix keeps reading its parameter
    version = VERSION if a.ndim > 2 else 1
    return sys.modules["plait"].unpickle_matrix, (version, {"shape": a.shape, "device": a.device, **state, **tied})


def _stored(array: Array) -> tuple[str, list[bytes]]:
    raw = np.ascontiguousarray(array).ravel().view(np.uint8)
    return array.dtype.name, [raw[start : start + _CHUNK].tobytes() for start in range(0, len(raw), _CHUNK)]


def _array(stored: tuple[str, list[bytes]]) -> Array:
    return np.frombuffer(bytearray().join(stored[1]), named_dtype(stored[0]))


def restored(version: int, state: dict[str, Any]) -> SparseMatrix | SparseVector:
    if version not in (1, VERSION):
        raise InvalidValueError(
            f"the matrix was pickled in version {version!r} of the format, but this plait reads up to version "
            f"{VERSION}; upgrade plait"
        )
    try:
        shape, saved_on, tensor = (1, *state["shape"])[-2:], state["device"], state.get("tensor")
        indptr, indices = _array(state["indptr"]), _array(state["indices"])
        is_own = tensor is None and len(state["shape"]) < 3
        values = _array(state["values"]) if is_own else np.zeros(len(indices), np.float16)
        batch = (
            None
            if is_own or tensor is not None
            else _array(state["values"]).reshape(*state["shape"][:-2], len(indices))
        )
        order, starts = (_array(state[name]) if name in state else None for name in ("order", "starts"))
        device = _device_for(saved_on) if tensor is None else tensor.device
    except (KeyError, IndexError, AttributeError, TypeError, ValueError) as error:
        raise InvalidValueError(f"the pickled matrix is damaged ({error!r})") from None
    made = SparseMatrix.from_csr(indptr, indices, values, shape, device=device, copy=False)
    storage = made._view.storage
    if storage.assembly.order is not None:
        raise InvalidValueError("the pickled matrix is damaged: its rows are not sorted")
    if order is not None:
        assembly = _checked_assembly(order, starts, storage.nnz, storage.pattern.shape)
        with (place := storage.place()).allocating("unpickling a matrix"):
            storage.assembly.count = len(order)
            storage.assembly.order, storage.assembly.starts = map(place.bring, assembly)
    if batch is not None:
        with (place := storage.place()).allocating("unpickling a matrix"):
            tensor = place.bring(batch)
    made = made if tensor is None else made.with_values(tensor)
    return made if len(state["shape"]) > 1 else vector_of(made)


def _checked_assembly(order: Array, starts: Array | None, nnz: int, shape: tuple[int, int]) -> tuple[Array, Array]:
    """A kernel will read through both."""
    bounds = np.arange(len(order) + 1) if starts is None else starts
    rises = len(bounds) == nnz + 1 and bounds[0] == 0 and bounds[-1] == len(order) and (bounds[1:] > bounds[:-1]).all()
    if not rises or not ((order >= 0) & (order < len(order))).all():
        raise InvalidValueError("the pickled matrix is damaged: its order of assembly does not fit its entries")
    index = index_dtype(*shape, len(order))
    return order.astype(index), None if starts is None else starts.astype(index)


def _device_for(saved_on: str) -> str:
    if asked := map_location(saved_on):
        return asked
    try:
        resolve_device(saved_on, CPU)
    except (DeviceError, DynamicLibNotFoundError) as error:
        message = f"a matrix that was pickled on {saved_on} is loaded on the CPU, since {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return "cpu"
    return saved_on
