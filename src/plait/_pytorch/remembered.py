"""What a backward pass keeps of a sparse operand, and the way of a gradient from a view to the stored values."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from weakref import ref

import torch
from torch import Tensor

from plait._errors import InvalidValueError
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.devices import device_name
from plait._runtime.places import Place
from plait._sparse.matrix import SparseMatrix, on_pattern, showing
from plait._sparse.operations import add, sampled_multiply
from plait._sparse.pattern import Pattern
from plait._sparse.selection import Rule


@cache
def any_tensor() -> Dense:
    """It leads to PyTorch's `Framework`."""
    return describe(torch.empty(0, device="cpu"), "a tensor")


def in_kind_of(gradient: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A real operand's gradient is the real part."""
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(device, dtype)


def holding(pattern: Pattern, values: Tensor) -> SparseMatrix:
    """A matrix whose values keep their gradient."""
    values = values.resolve_conj().resolve_neg()
    with torch.no_grad():
        return on_pattern(pattern, values)


class Remembered:
    """It holds no tensor: autograd saves that, so that it sees changes in place and can free or recompute it."""

    def __init__(self, matrix: SparseMatrix) -> None:
        view, storage = matrix._view, matrix._view.storage
        self._pattern, self._device, self._version = storage.pattern, storage.device, storage.version
        self._owner = matrix if storage.tensor is None else None
        self._storage, self._products = ref(storage), ref(matrix._products)
        self._view = replace(view, storage=None)  # type: ignore[arg-type]
        self.is_transposed = view.transposed
        if storage.gpu:
            storage.usage.share()

    def matrix(self, values: Tensor | None) -> SparseMatrix:
        """The operand again, with the plans that it has gained. `values` is its saved tensor, if it had one."""
        storage, products = self._storage(), self._products()
        if storage and storage.version != self._version:
            raise InvalidValueError(
                "a matrix got new values between the forward pass and the backward pass, which needs the old ones; "
                "call backward() first, or give the new values to a copy"
            )
        if not storage or not products or (values is not None and not _is_same(storage.tensor, values)):
            assert values is not None
            again = holding(self._pattern, values)
            storage, products = again._view.storage, again._products
        return showing(replace(self._view, storage=storage), products)

    def _ones(self, pattern: Pattern) -> SparseMatrix:
        dtype = torch.float32  # it never widens a gradient's type beyond that of its sums
        return on_pattern(pattern, torch.ones((), dtype=dtype, device=device_name(self._device)).expand(pattern.nnz))

    def _selections(self) -> tuple[Place, list[tuple[Pattern, Array, Array, complex]]]:
        """For each part of the view: its pattern, order, rules and scale."""
        stored = self._ones(self._pattern)._view.storage
        steps = replace(self._view, storage=stored).steps_of_parts(place := stored.place(), stored)
        return place, [
            (each.selection.pattern, each.selection.order, each.selection.rules, each.scale) for each in steps
        ]

    def mask(self) -> SparseMatrix:
        """Ones at the view's entries, before its transposition."""
        return self._ones(self._selections()[1][-1][0] if self._view.parts else self._pattern)

    def gradient_of_product(self, u: Tensor, v: Tensor, options: dict[str, object]) -> Tensor:
        """Of the stored values, where that of the view would be u @ v."""
        u, v = (v.T, u.T) if self.is_transposed else (u, v)
        return self.gradient_of_entries(sampled_multiply(self.mask(), u, v, **options))  # type: ignore[arg-type]

    def gradient_of_entries(self, found: SparseMatrix) -> Tensor:
        """Of the stored values. `found` has the view's gradient at some or all of the mask's entries."""
        if found.nnz != (self.mask().nnz if self._view.parts else self._pattern.nnz):
            found = add(found, self.mask(), beta=0)
        view, gradient = self._view, found.values
        gradient = gradient if view.scale == 1 else gradient * view.scale.conjugate()
        gradient = gradient.conj() if view.conjugated else gradient
        if not view.parts:
            return gradient
        gradient, (place, selections) = gradient.to(device_name(self._device)), self._selections()
        counts = [self._pattern.nnz, *(pattern.nnz for pattern, *_ in selections)]
        for count, (_, order, rules, scale) in reversed([*zip(counts, selections, strict=False)]):
            if rules is not None:
                rules = _as_tensor(place, rules)
                gradient = torch.where(rules == Rule.CONJUGATE, gradient.conj(), gradient)
                gradient = torch.where(rules == Rule.REAL_PART, gradient.real.to(gradient.dtype), gradient)
                gradient = torch.where(rules == Rule.ONE, 0, gradient)
            gradient = gradient if scale == 1 else gradient * scale.conjugate()
            if order is not None:  # at most two entries come from one value, so the order of the sum has no say
                sums = gradient.new_zeros(max(count, 1))  # a unit diagonal may select from no values
                gradient = sums.index_add(0, _as_tensor(place, order), gradient)[:count]
        return gradient


def _is_same(first: Tensor, second: Tensor) -> bool:
    return (first.data_ptr(), first.stride(), first.dtype) == (second.data_ptr(), second.stride(), second.dtype)


def _as_tensor(place: Place, array: Array) -> Tensor:
    """A copy, which PyTorch may keep for as long as it needs."""
    with place.working("the gradient of a view"):
        tensor, copy = place.empty_like_kind(any_tensor(), array.shape, array.dtype)
        copy[...] = array
    return tensor
