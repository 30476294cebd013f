"""From raw arrays to a matrix's storage: check, convert, move, and sort."""

from typing import Any, NamedTuple

import numpy as np

from plait._errors import InvalidValueError
from plait._matrix.building import checks
from plait._matrix.building.canonical import canonical
from plait._matrix.building.foreign import Format, RawMatrix
from plait._matrix.on_gpu.checking import take_indices
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array, Dense, DType, describe, tensor_kind
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.numbers.sparse_types import index_dtype, matrix_dtype
from plait._runtime.places import Place

_NAMES = {"csr": ("indptr", "indices"), "csc": ("indptr", "indices"), "coo": ("rows", "columns")}
_AXES = ("rows", "columns")
_BYTES_A_ROW = 24  # indptr, and what building it takes


class Described(NamedTuple):
    """This is a `RawMatrix` of which all but the indices themselves has been checked."""

    format: Format
    first: Dense
    second: Dense
    data: Dense  # with no source, it stands for ones
    shape: tuple[int, int]
    base: int
    device: int  # a GPU, if any of the arrays is on one


def ingest(raw: RawMatrix, device: object, dtype: Any, copy: bool) -> Storage:
    given = described(raw)
    place = Place.on(resolve_device(device, given.device), given.data, given.second, given.first)
    kind = tensor_kind(place.device, given.data, given.second, given.first)
    if dtype is None and raw.data is None:
        dtype = given.data.framework.default_dtype()
    storage = ingest_at(place, given, dtype, copy)
    storage.tensor_kind = kind
    return storage


def ingest_at(place: Place, raw: Described, dtype: Any, copy: bool) -> Storage:
    _, first, second, data, shape, _, _ = raw
    values_dtype, target = matrix_dtype(data.dtype, dtype), place.device
    what = f"a {shape[0]} x {shape[1]} matrix"
    place.require_memory(shape[0] * _BYTES_A_ROW, what)

    with place.allocating(f"taking in {what}"):
        arrays, are_ones = (place.fetch(first), place.fetch(second)), data.source is None
        given: Array = None if are_ones else place.fetch(data)
        index, is_csr = index_dtype(*shape, second.shape[0]), raw.format == "csr"
        # Only CSR's first array stays in the matrix.
        copies = is_csr and _must_copy(first, place, copy), _must_copy(second, place, copy)
        values, copies_values, found, cargo = given, not are_ones and _must_copy(data, place, copy), None, None
        if place.gpu:
            if is_csr and copies_values and data.dtype == values_dtype and given.flags.c_contiguous:
                values = place.xp.empty(data.shape, values_dtype)  # at once, since CSR is nearly always in order
                cargo = given, values
            *indices, found = take_indices(place, raw.format, *arrays, shape, raw.base, index, copies, cargo)
            if found.invalid:
                _check_indices(raw, *arrays)
                raise InvalidValueError("the matrix's indices changed while they were read")
        else:
            _check_indices(raw, *arrays)
            indices = [
                (array - 1).astype(index, copy=False) if raw.base else _own(array, index, must_copy)
                for array, must_copy in zip(arrays, copies, strict=True)
            ]
        pattern, assembly = canonical(place, raw.format, indices[0], indices[1], shape, found)
        is_first_lent = pattern.indptr is arrays[0] and first.device == target
        pattern.is_lent = is_first_lent or (pattern.indices is arrays[1] and second.device == target)
        assembly.is_source = True
        if are_ones:
            return Storage(place, pattern, assembly.counts(place, values_dtype), assembly)
        if (values := assembly.apply(place, values, values_dtype)) is given:
            values = _own(given, values_dtype, copies_values)
        return Storage(place, pattern, values, assembly, borrowed=values is given and data.device == target)


def _own(array: Array, dtype: DType, must_copy: bool) -> Array:
    if array.dtype != dtype or not array.flags.c_contiguous:
        return array.astype(dtype, order="C")
    return array.copy() if must_copy else array


def _must_copy(dense: Dense, place: Place, copy: bool) -> bool:
    if dense.device != place.device:
        return False  # moving it made a copy
    # JAX frees GPU memory without regard to our streams.
    return copy or (place.device != CPU and not dense.is_stream_ordered)


def described(raw: RawMatrix) -> Described:
    shape = checks.checked_shape(raw.shape)
    checks.check_base(raw.base)
    first_name, second_name = _NAMES[raw.format]
    first, second = describe(raw.first, first_name), describe(raw.second, second_name)
    if raw.data is None:
        data = Dense(second.framework, None, second.shape, np.dtype(bool), second.device)
    else:
        data = describe(raw.data, "data")
    checks.check_index_array(first, first_name)
    checks.check_index_array(second, second_name)
    checks.check_data(data, second.shape[0], second_name)
    if raw.format == "coo":
        checks.check_length(first, first_name, second.shape[0], "one row for each of the columns")
    else:
        axis = int(raw.format == "csc")
        checks.check_length(first, first_name, shape[axis] + 1, f"one more than the {shape[axis]} {_AXES[axis]}")
    return Described(raw.format, first, second, data, shape, raw.base, max(first.device, second.device, data.device))


def _check_indices(raw: Described, first: Array, second: Array) -> None:
    shape, (first_name, second_name) = raw.shape, _NAMES[raw.format]
    if raw.format == "coo":
        checks.check_range(first, first_name, shape[0], "rows", raw.base)
    else:
        checks.check_indptr(first, len(second), raw.base)
    axis = int(raw.format != "csc")
    checks.check_range(second, second_name, shape[axis], _AXES[axis], raw.base)
