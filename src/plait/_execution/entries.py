"""Runs an operation that is written in `Routines`: finds its place, brings its operands there, and wraps its result.

Such an operation has no back ends to choose from and nothing to plan. With a gradient, the same function runs on the
framework's `Routines`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._execution.call import work_device
from plait._execution.sparse_results.computation import locked
from plait._matrix.entries import routines_at
from plait._matrix.entries.routines import Entries
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.storage import Storage
from plait._runtime.arrays import NUMPY, Array, Dense, DType, as_array, describe, tensor_kind
from plait._runtime.devices import CPU
from plait._runtime.hook import framework, is_followed, is_transforming
from plait._runtime.numbers.sparse_types import check_convertible, index_dtype
from plait._runtime.places import Place

_COMPLEX = np.dtype(np.complex128)


class Indices(NamedTuple):
    """This marks an array that picks rows or columns. It has no say in the result's kind."""

    dense: Dense


def numbers(array: Any, role: str) -> Dense:
    """Describes a dense operand, which may need a gradient."""
    if is_followed(array):
        return framework().described(array, role)
    dense = describe(as_array(array), role)
    check_convertible(dense.dtype, _COMPLEX)
    return dense


def on_entries(
    doing: str,
    compute: Callable[..., Any],
    *operands: Any,
    dtype: DType | None = None,
    device: int | None = None,
    like: Dense | None = None,
    has_gradient: bool = True,
) -> Any:
    """Gives `compute(routines, *operands)` as a matrix, or as an array: one `like` that, or else like the values.

    It gets a matrix as `Entries`, of `dtype` if that is given, and a `Dense` or `Indices` as an array. The work is
    where the matrices are, and without any on `device`.
    """
    work = Work(doing, operands, device)
    if not (is_needed := is_followed(*work.sources)) and not is_transforming():
        return work.run(compute, dtype, like)
    if is_needed and has_gradient:
        return framework().with_gradients(work, compute, dtype, like)
    return framework().as_constant(work, compute, dtype, like)


class Work:
    """Python's steps set the time of a small call, so each method goes through the operands only once."""

    def __init__(self, doing: str, operands: Sequence[Any], device: int | None) -> None:
        self.doing, self.operands, self._kind = doing, operands, None
        self.sources: list[Any] = []  # that may need a gradient
        self._arrays: list[Dense] = []
        self._external_values: list[Dense] = []
        home = CPU
        for operand in operands:
            if (kind := type(operand)) is Dense:
                self._arrays.append(operand)
                self.sources.append(operand.source)
                self._kind = self._kind or tensor_kind(CPU, operand)
            elif kind is Indices:
                self._arrays.append(operand.dense)
            elif isinstance(operand, SparseMatrix):
                storage = operand._view.storage
                home, self._kind = max(home, storage.device), self._kind or storage.tensor_kind
                if storage.external_values:
                    self._external_values.append(storage.external_values)
                    self.sources.append(operand if storage.tensor is None else storage.tensor)
        self.device = home if device is None else device
        self._kind = self._kind and self._kind.stand_in(self.device)
        for each in self._arrays:
            if each.device != self.device:
                work_device(None, self.device, {"the array": each})

    def run(self, compute: Callable[..., Any], dtype: DType | None, like: Dense | None) -> Any:
        model, read = like or self._kind, self._arrays + self._external_values
        is_own = not model or not model.is_stream_ordered
        place = Place.for_own_result(self.device, *read) if is_own else Place.on(self.device, model, *read)
        given = [
            _plain_storage(each, place, dtype) if isinstance(each, SparseMatrix) else each for each in self.operands
        ]
        storages = [each for each in given if isinstance(each, Storage)]
        with storages[0].lock if len(storages) == 1 else locked(storages), place.allocating(self.doing):
            if self._external_values:
                for storage in storages:
                    storage.check_external_values()
            if not place.gpu:
                with np.errstate(all="ignore"):
                    return self._computed(place, compute, given, storages, model)
            for storage in storages:
                storage.usage.enter(place.stream)
            try:
                return self._computed(place, compute, given, storages, model)
            finally:
                for storage in storages:
                    storage.usage.leave(place.stream)
                for each in self._arrays:
                    place.finish_reading(each)

    def _computed(
        self, place: Place, compute: Callable[..., Any], given: list[Any], storages: list[Storage], model: Dense | None
    ) -> Any:
        result = compute(routines_at(place), *[_brought(place, each) for each in given])
        if type(result) is not Entries:
            return self.array(place, result, model)
        (pattern, values), is_shared = result, False
        for storage in storages:
            values = values.copy() if values is storage.values else values
            if pattern is storage.pattern:
                pattern, is_shared = pattern.for_a_result(place), True
                if place.gpu:
                    storage.usage.share()
        if not is_shared:
            pattern = pattern.with_indices(index_dtype(*pattern.shape, pattern.nnz))
        return self.matrix(place, Entries(pattern, values), is_shared)

    def matrix(self, place: Place, made: Entries, is_shared: bool) -> SparseMatrix:
        storage = Storage(place, *made, queued=is_shared, shared_pattern=is_shared)
        storage.tensor_kind = self._kind
        return wrap(storage)

    def array(self, place: Place, made: Array, model: Dense | None) -> Any:
        if not model and place.gpu:
            return made
        return place.deliver(made, model or Dense(NUMPY, None, (), made.dtype, CPU), None)


def _brought(place: Place, operand: Any) -> Any:
    if isinstance(operand, Storage):
        values = operand.values
        return Entries(operand.pattern, place.xp.ascontiguousarray(values) if operand.external_values else values)
    if (kind := type(operand)) is Indices:
        return place.fetch(operand.dense)
    return place.fetch(operand) if kind is Dense else operand


def _plain_storage(matrix: SparseMatrix, place: Place, dtype: DType | None) -> Storage:
    view = matrix._view
    storage, dtype = view.storage, dtype or view.dtype
    if storage.device != place.device:
        work_device(None, place.device, {"another matrix": Dense(NUMPY, None, (), dtype, storage.device)})
    elif view.is_plain and dtype == view.dtype:
        return storage
    elif not view.transposed:  # it can share the pattern
        return view.materialize(dtype)
    return view.copy_to(place, dtype)
