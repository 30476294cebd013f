"""The stored format of a pickled matrix, as docs/files.md gives it. Every later release must read each version.

It holds only Python's own types, so that it depends on no class of plait's or NumPy's, and `torch.load` trusts it. The
bytes are little-endian, as every machine is that plait runs on.
"""

from __future__ import annotations

import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from plait._errors import DeviceError, InvalidTypeError, InvalidValueError
from plait._matrix.matrix import SparseMatrix, matrix
from plait._matrix.vector import SparseVector, vector_of
from plait._runtime.arrays import Array, describe, tensor_kind
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.hook import pytorch
from plait._runtime.numbers.sparse_types import index_dtype, named_dtype
from plait._runtime.places import Place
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
    tensor, on_host = view.storage.tensor if view.is_plain else None, partial(matrix, a, device="cpu")
    copy = (pytorch().without_gradients(on_host) if a.requires_grad else on_host())._any_view.storage
    arrays = {
        "indptr": copy.pattern.indptr,
        "indices": copy.pattern.indices,
        "values": copy.values if tensor is None else None,
        "order": copy.assembly.order,
        "starts": copy.assembly.starts,
    }
    state: dict[str, Any] = {name: _stored(array) for name, array in arrays.items() if array is not None}
    state |= {"shape": a.shape, "device": a.device}
    if tensor is not None:
        state["tensor"] = tensor  # itself, so that a module's matrix keeps reading its parameter
    elif copy.tensor_kind and not copy.tensor_kind.framework.is_immutable:
        state["gives_tensors"] = True
    if not copy.assembly.is_source:
        state["is_result"] = True
    return sys.modules["plait"].unpickle_matrix, (VERSION if a.ndim > 2 else 1, state)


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
        batch = state["shape"][:-2]
        stored = None if tensor is not None else _array(state["values"]).reshape(*batch, len(indices))
        order, starts = (_array(state[name]) if name in state else None for name in ("order", "starts"))
        device = _device_for(saved_on) if tensor is None else tensor.device
    except (KeyError, IndexError, AttributeError, TypeError, ValueError) as error:
        raise InvalidValueError(f"the pickled matrix is damaged ({error!r})") from None
    values = np.zeros(len(indices), np.float16) if stored is None or batch else stored
    made = SparseMatrix.from_csr(indptr, indices, values, shape, device=device, copy=False)
    storage = made._view.storage
    storage.assembly.is_source = not state.get("is_result")
    if state.get("gives_tensors") and find_spec("torch"):
        storage.tensor_kind = tensor_kind(storage.device, describe(import_module("torch").empty(0), "a tensor"))
    if storage.assembly.order is not None:
        raise InvalidValueError("the pickled matrix is damaged: its rows are not sorted")
    if order is not None:
        assembly = _checked_assembly(order, starts, storage.nnz, storage.pattern.shape)
        with (place := storage.place()).allocating("unpickling a matrix"):
            storage.assembly.count = len(order)
            storage.assembly.order, storage.assembly.starts = map(place.bring, assembly)
    if batch and stored is not None:
        with (place := Place.on(storage.device, kind := storage.tensor_kind)).allocating("unpickling a matrix"):
            tensor = kind.framework.adopt(place.bring(stored), kind) if kind else place.bring(stored)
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
