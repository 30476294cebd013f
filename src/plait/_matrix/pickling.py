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

VERSION = 1
_CHUNK = 1 << 30  # the protocol of `torch.save` takes no string of 4 GiB


def reduced(a: SparseMatrix) -> tuple[Any, ...]:
    view = a._view
    if a.requires_grad and not view.is_plain:
        raise InvalidTypeError(
            "a view of a matrix whose values need a gradient cannot be pickled, since it would lose that; pickle the "
            "matrix or view.copy(), and take the view afterwards"
        )
    tensor, arguments = view.storage.tensor if view.is_plain else None, (Place(), view.dtype)
    copy = pytorch().without_gradients(view.copy_to, *arguments) if a.requires_grad else view.copy_to(*arguments)
    arrays = {
        "indptr": copy.pattern.indptr,
        "indices": copy.pattern.indices,
        "values": copy.values if tensor is None else None,
        "order": copy.assembly.order,
        "starts": copy.assembly.starts,
    }
    state = {name: _stored(array) for name, array in arrays.items() if array is not None}
    tied = {} if tensor is None else {"tensor": tensor}  # itself, so that a module's matrix keeps reading its parameter
    return sys.modules["plait"].unpickle_matrix, (VERSION, {"shape": view.shape, "device": a.device, **state, **tied})


def _stored(array: Array) -> tuple[str, list[bytes]]:
    raw = np.ascontiguousarray(array).view(np.uint8)
    return array.dtype.name, [raw[start : start + _CHUNK].tobytes() for start in range(0, len(raw), _CHUNK)]


def _array(stored: tuple[str, list[bytes]]) -> Array:
    return np.frombuffer(bytearray().join(stored[1]), named_dtype(stored[0]))


def restored(version: int, state: dict[str, Any]) -> SparseMatrix | SparseVector:
    if version != VERSION:
        raise InvalidValueError(
            f"the matrix was pickled in version {version!r} of the format, but this plait reads up to version "
            f"{VERSION}; upgrade plait"
        )
    try:
        shape, saved_on, tensor = (1, *state["shape"])[-2:], state["device"], state.get("tensor")
        indptr, indices = _array(state["indptr"]), _array(state["indices"])
        values = _array(state["values"]) if tensor is None else np.zeros(len(indices), np.float16)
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
    made = made if tensor is None else made.with_values(tensor)
    return made if len(state["shape"]) == 2 else vector_of(made)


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
