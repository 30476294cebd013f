"""Builds a small matrix from unsorted coordinates on a GPU in few steps of Python, as training does at each step.

It gives None for the general way, which also says what is wrong with any bad input.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from plait._core.cache import BoundedCache
from plait._errors import PlaitError
from plait._kernels import kernel
from plait._matrix.assembly import Assembly
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.on_gpu.checking import READ_AS_THEY_ARE
from plait._matrix.on_gpu.rows import blocks_to_stride
from plait._matrix.on_gpu.sorting import FEWEST_FOR_RADIX, Counted, without_duplicates
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._runtime.arrays import Dense, StreamFramework, describe, known_framework, tensor_kind
from plait._runtime.cuda.launch import ReusedLaunch, blocks_for
from plait._runtime.cuda.reports import Report
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.numbers.scalars import is_value_type
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_INDEX, _MOST_ROWS = np.dtype(np.int32), 1 << 24


def fast_build(raw: RawMatrix) -> Storage | None:
    layout, rows, columns, data, shape, base = raw
    framework = known_framework(type(rows))
    if layout != "coo" or type(base) is not int or base or not isinstance(framework, StreamFramework):
        return None
    key, addresses, lengths = [], [], set()
    try:
        for array in (rows, columns) if data is None else (rows, columns, data):
            if known_framework(type(array)) is not framework:
                return None
            (_, length, *rest), address = framework.signature_of(array)
            key += rest
            addresses.append(address)
            lengths.add(length)
    except PlaitError:
        return None
    if len(lengths) > 1 or len(length) != 1 or not 0 < length[0] < FEWEST_FOR_RADIX or not isinstance(shape, tuple):
        return None
    if [*map(type, shape)] != [int, int] or min(shape) <= 0 or max(shape) > _MOST_ROWS:
        return None
    if (builder := _builders.get(known := (framework, *key))) is None:
        _builders.put(known, builder := _builder_for([describe(each, "") for each in raw[1 : len(addresses) + 1]]))
    return builder.build(addresses, length[0], (shape[0], shape[1])) if isinstance(builder, _Builder) else None


_builders = BoundedCache[object](16)


def _builder_for(arrays: list[Dense]) -> _Builder | bool:
    first, second, *data = arrays
    are_read = all(
        each.device == first.device and each.address and each.strides == (each.dtype.itemsize,) for each in arrays
    )
    if first.device == CPU or not are_read or first.dtype != second.dtype or first.dtype not in READ_AS_THEY_ARE:
        return False
    return all(is_value_type(each.dtype) for each in data) and _Builder(open_gpu(first.device), first, *data)


class _Builder:
    def __init__(self, gpu: Gpu, indices: Dense, data: Dense | None = None) -> None:
        assert isinstance(indices.framework, StreamFramework)
        self._gpu, self._framework, self._dtype = gpu, indices.framework, data.dtype if data else None
        self._current_stream, self._tensor_kind = indices.framework.stream_reader(gpu), tensor_kind(gpu.index, indices)
        self._check = ReusedLaunch(gpu, kernel("check_coordinates", indices.dtype, _INDEX), "4q 4q q 3q")
        if data:
            name = kernel("select_values", _INDEX, data.dtype, data.dtype)
            self._select = ReusedLaunch(gpu, name, "q q q 3q 3q d d q")

    def build(self, addresses: list[int], count: int, shape: tuple[int, int]) -> Storage | None:
        gpu, dtype = self._gpu, self._dtype
        if self._current_stream():
            return None
        with gpu.allocating(0, "building a matrix") as xp:
            copies, report, place = xp.empty(2 * count, _INDEX), Report(gpu, 0), Place(gpu)
            rows, columns = (start := copies.data.ptr), start + count * _INDEX.itemsize
            coordinates = addresses[0], rows, 0, shape[0], addresses[1], columns, 0, shape[1]
            self._check(blocks_to_stride(gpu, count), 0, *coordinates, count, *report.fields())
            counted = Counted(report, shape[0], rows, count, _INDEX)  # the copies have no index that is out of range
            if (found := report.read()).invalid or not found.unsorted:
                return None
            entries, starts = counted.sorted((columns, 0, 0), found.longest), None
            if entries.may_have_duplicates:
                entries, starts = without_duplicates(place, entries)
            assembly = Assembly(count, entries.order, starts, is_source=True)
            pattern = Pattern(shape, entries.indptr, entries.indices, entries.longest_row)
            if dtype is None:
                values = assembly.counts(place, self._framework.default_dtype())
            else:
                values = xp.empty(nnz := pattern.nnz, dtype)
                selection = entries.order.data.ptr, 0 if starts is None else starts.data.ptr, 0
                self._select(
                    blocks_for(nnz), 0, values.data.ptr, 1, nnz, addresses[2], 0, dtype.itemsize, *selection, 1, 0, 0
                )
            storage = Storage(place, pattern, values, assembly)
        storage.tensor_kind = self._tensor_kind
        return storage
