"""Matrices on tensors, and what PyTorch's backward pass keeps of one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from plait._errors import InvalidValueError
from plait._frameworks.arrays import Arrays
from plait._frameworks.saved import Saved
from plait._frameworks.torch.wrapped import is_transforming, is_wrapper, on_wrapper, suspended
from plait._matrix.matrix import SparseMatrix, from_view, on_pattern, sharing, wrap
from plait._matrix.pattern import Pattern
from plait._matrix.siblings import Family
from plait._runtime.arrays import Array, Dense, DType, as_array, describe
from plait._runtime.devices import device_name
from plait._runtime.places import Place
from plait._runtime.pytorch.private import internals

_set_grad_enabled = internals().set_grad_enabled


@cache
def tensor_on(device: int) -> Dense:
    """Gives a stand-in, which leads to PyTorch's `Framework` and its stream."""
    return describe(suspended(torch.empty, 0, device="cpu"), "a tensor").stand_in(device)


def in_kind_of(gradient: Tensor, dtype: torch.dtype, device: torch.device, shape: torch.Size) -> Tensor:
    """A real operand's gradient is the real part, and a broadcast one's the sum."""
    if gradient.shape != shape:
        gradient = gradient.sum_to_size(shape)
    if gradient.dtype is dtype and gradient.device == device:
        return gradient
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(device, dtype)


def without_gradients(function: Callable[..., Any], *arguments: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*arguments)
    try:
        _set_grad_enabled(False)
        return function(*arguments)
    finally:
        _set_grad_enabled(True)


def from_values(pattern: Pattern, values: Tensor, family: Family | None = None) -> SparseMatrix:
    """Gives a matrix whose values keep their gradient. `family` is the pattern's, if it is at hand."""
    if is_wrapper(values):
        result = on_wrapper(pattern, values, family)
    elif is_transforming():
        return suspended(from_values, pattern, values, family)
    else:
        if values.is_conj() or values.is_neg():
            with torch.enable_grad():  # the copy must keep the gradient
                values = values.resolve_conj().resolve_neg()
        result = without_gradients(_on_tensor, pattern, values, family)
    result._any_view.storage.is_result = True
    return result


def _on_tensor(pattern: Pattern, values: Tensor, family: Family | None) -> SparseMatrix:
    if family and values.ndim == 1 and (made := family.sibling(values, None, values.shape[-1])):
        return wrap(*made)
    return sharing(pattern, values, family)


def values_of(result: SparseMatrix) -> Tensor:
    """Gives the result's values, with no copy if it has a tensor."""
    storage = result._any_view.storage
    storage.tensor_kind = tensor_on(storage.device)
    return result.values if storage.tensor is None else storage.tensor


def reading_instead(matrix: SparseMatrix, values: Tensor) -> SparseMatrix:
    """Gives the same view of another tensor."""
    again = SavedMatrix(matrix).matrix(values)
    if again._any_view.storage is not matrix._any_view.storage:
        again._any_view.storage.is_result = matrix._any_view.storage.is_result
    return again


def changed_values() -> InvalidValueError:
    return InvalidValueError(
        "a matrix got new values between the forward pass and the backward pass, which needs the old ones; "
        "call backward() first, or give the new values to a copy"
    )


class Tensors(Arrays):
    xp = torch

    def kind_of(self, array: Tensor) -> Dense:
        dense = without_gradients(describe, array, "an operand")
        return dense.stand_in(dense.device)

    def constant(self, place: Place, array: Array) -> Tensor:
        return as_tensor(place, array)

    def cast(self, array: Tensor, dtype: DType) -> Tensor:
        return array.to(getattr(torch, dtype.name))

    def moved(self, array: Tensor, axis: int, target: int) -> Tensor:
        return array.movedim(axis, target)

    def taken(self, array: Tensor, places: Tensor) -> Tensor:
        return array.index_select(-1, places)

    def summed_at(self, array: Tensor, places: Tensor, count: int) -> Tensor:
        return array.new_zeros(*array.shape[:-1], count).index_add(-1, places, array)


TENSORS = Tensors()


class SavedMatrix(Saved):
    """A saved matrix holds no tensor of the user's: autograd saves that, to see changes and to free or recompute it."""

    arrays = TENSORS

    def __init__(self, matrix: SparseMatrix) -> None:
        super().__init__(matrix)
        storage = matrix._any_view.storage
        self._owner = None if storage.external_values else matrix  # keeps its values alive
        self._storage, self._plans, self._version = ref(storage), ref(matrix._plans), storage.version
        self._is_plain, self.family = matrix._any_view.is_plain, storage.family
        self._snapshot = None
        # No one would see the changes of another library's array.
        if storage.external_values and storage.tensor is None:
            place = Place.on(storage.device, tensor_on(storage.device), storage.external_values)
            with storage.reading(place, "saving a matrix's values"):
                self._snapshot = as_tensor(place, storage.values)
        if storage.gpu and not storage.family:  # with one, it has been told already
            storage.usage.share()

    def matrix(self, values: Tensor | None) -> SparseMatrix:
        """Gives the operand again, with the plans that it has gained. `values` is its saved tensor, if it had one."""
        storage, products = self._storage(), self._plans()
        if storage and storage.version != self._version:
            raise changed_values()
        if self._snapshot is not None:
            values, storage = self._snapshot, None
        if not storage or not products or (values is not None and not _is_same(storage.tensor, values)):
            assert values is not None
            again = from_values(self._pattern, values, self.family)
            storage, products = again._any_view.storage, again._plans
            storage.assembly = self._assembly
            if self._is_plain:
                return again
        return from_view(self._view.on(storage), products)

    def _ones(self, pattern: Pattern) -> SparseMatrix:
        if is_transforming():
            return suspended(self._ones, pattern)
        one = torch.ones((), dtype=torch.float32, device=device_name(self._device))
        ones = one.expand(*[1] * len(self.batch), pattern.nnz)
        if self.batch:
            return sharing(pattern, ones, self.family if pattern is self._pattern else None)
        return on_pattern(pattern, ones)

    def _values_of(self, matrix: SparseMatrix) -> Tensor:
        return values_of(matrix)

    def _beside_pattern(self, gradient: Tensor) -> Tensor:
        return gradient.to(device_name(self._device))


def _is_same(first: Tensor, second: Tensor) -> bool:
    if first is second or is_wrapper(first) or is_wrapper(second):
        return first is second
    is_same_memory = (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())
    return is_same_memory and first.dtype is second.dtype and first.shape == second.shape


def as_tensor(place: Place, array: Array) -> Tensor:
    """Gives a copy, which PyTorch may keep for as long as it needs."""
    if is_transforming():
        return suspended(as_tensor, place, array)
    with place.allocating("a copy for a backward pass"):
        tensor, copy = place.empty_like_kind(tensor_on(place.device), array.shape, array.dtype)
        copy[...] = array
    return tensor


def copy_as_tensor(array: Any, role: str) -> Tensor:
    """Copies an array of NumPy or CuPy, on its device."""
    dense = describe(as_array(array), role)
    with (place := Place.on(dense.device, tensor_on(dense.device), dense)).allocating(f"copying {role}"):
        return as_tensor(place, place.fetch(dense))
