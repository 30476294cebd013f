"""Copies of a matrix's arrays for the user, each made on the stream of the library that gets it."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from plait._errors import InvalidValueError
from plait._matrix.pattern import expand
from plait._matrix.storage import Storage
from plait._matrix.view import View
from plait._runtime.arrays import Array, DType, StreamFramework
from plait._runtime.devices import resolve_device
from plait._runtime.hook import untraced
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place


@untraced
def hand_out(storage: Storage, name: str) -> Array:
    """Gives the array of that name: as a tensor or an array of JAX, as a CuPy copy, or as a read-only NumPy array."""
    is_index, kind, pattern = name != "values", storage.tensor_kind, storage.pattern
    place = Place.on(storage.device, kind, None if is_index else storage.external_values)
    with storage.reading(place, f"reading a matrix's {name}", pattern_only=is_index):
        if name == "row_indices":
            array = expand(place, pattern.indptr, pattern.nnz)
        else:
            array = getattr(pattern if is_index else storage, name)
        if kind and kind.framework.is_immutable:
            return kind.framework.adopt(array.copy(), kind)
        if kind and place.gpu and not is_index and array.flags.c_contiguous and array.size:  # it takes half the time
            assert isinstance(kind.framework, StreamFramework)
            tensor, address = kind.framework.empty(place.gpu, array.shape, array.dtype, place.stream)
            place.gpu.copy(address, array.data.ptr, array.nbytes, place.stream)
            return tensor
        if kind:  # much of PyTorch takes no other indices
            tensor, copy = place.empty_like_kind(kind, array.shape, np.dtype(np.int64) if is_index else array.dtype)
            copy[...] = array
            return tensor
        if storage.gpu:
            return array.copy()
        # Through a memoryview, so that the flag cannot be set back.
        return np.asarray(memoryview(_exportable(array)).toreadonly()).view(array.dtype)


def to_scipy(view: View) -> Any:
    return scipy.sparse.csr_array(_csr_copy(view, Place(), sum_dtype(view.dtype)), shape=view.shape)


def to_cupy(view: View) -> Any:
    place = Place.for_own_result(resolve_device("cuda", view.storage.device), view.storage.external_values)
    import cupyx.scipy.sparse

    arrays = _csr_copy(view, place, sum_dtype(view.dtype))
    with place.allocating("making a CuPy matrix"):
        made = cupyx.scipy.sparse.csr_matrix(arrays, shape=view.shape)
    if made.indices.dtype.itemsize < arrays[1].dtype.itemsize:
        raise InvalidValueError("the matrix needs 64-bit indices, which this CuPy lacks; use to_torch or to_scipy")
    return made


def to_torch(view: View) -> Any:
    import torch

    place = view.storage.place()
    arrays = _csr_copy(view, place, view.dtype)
    with place.allocating("making a PyTorch tensor"):
        values, indices, indptr = (torch.from_dlpack(_exportable(array)).clone() for array in arrays)
        values = values.view(getattr(torch, view.dtype.name))
        if place.gpu:
            torch.cuda.current_stream(place.device).synchronize()
    return torch.sparse_csr_tensor(indptr, indices, values, size=view.shape, check_invariants=False)


def _csr_copy(view: View, place: Place, dtype: DType) -> tuple[Array, Array, Array]:
    storage = view.copy_to(place, dtype)
    return storage.values, storage.pattern.indices, storage.pattern.indptr


def _exportable(array: Array) -> Array:
    """Gives bfloat16 as its bits, since NumPy exports it neither as a buffer nor through DLPack."""
    return array.view(np.int16) if array.dtype.kind == "V" else array
