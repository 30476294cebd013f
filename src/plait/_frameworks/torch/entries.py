"""Indexing, reductions and their like on values that are tensors, so that PyTorch's autograd follows them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from plait._einsum.einsum import einsum
from plait._errors import InvalidValueError
from plait._execution.entries import Work
from plait._frameworks.routines import FrameworkRoutines
from plait._frameworks.torch.calls import refuse_tracers
from plait._frameworks.torch.saved_matrix import TENSORS, from_values, reading_instead, tensor_on, without_gradients
from plait._frameworks.torch.wrapped import blank_like, detached, is_transformed, is_transforming, suspended
from plait._matrix.entries.routines import Entries, Function, Other, Routines
from plait._matrix.matrix import SparseMatrix
from plait._ops.gather import gathered
from plait._runtime.arrays import Array, Dense, DType, describe
from plait._runtime.devices import device_name
from plait._runtime.numbers.scalars import Scalar
from plait._runtime.places import Place
from plait._runtime.pytorch.private import transforms


def _own(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def with_gradients(work: Work, compute: Callable[..., Any], dtype: DType | None, like: Dense | None) -> Any:
    refuse_tracers()
    operands, has_gradients = [_without_view(each) for each in work.operands], torch.is_grad_enabled()

    def on_tensors(routines: Routines, *brought: Any) -> Any:
        own = TensorRoutines(routines)
        with resumed(), torch.set_grad_enabled(has_gradients):
            given = [*map(own.tensor_for, operands, brought)]
            result = compute(own, *given)
            if not isinstance(result, Entries):
                return result.to(device_name(like.device)) if like else result
            is_operand = any(result.values is each.values for each in given if isinstance(each, Entries))
            return result._replace(values=result.values.clone()) if is_operand else result

    # The work brings the patterns and the constants, and needs no more than stand-ins for a transform's tensors.
    brought = [_replaced(each, blank_like) for each in operands] if is_transforming() else operands
    with transforms().suspended() if is_transforming() else nullcontext(nullcontext) as resumed:
        run = _TensorWork(work.doing, brought, work.device).run
        return without_gradients(run, on_tensors, dtype, tensor_on(work.device))


def as_constant(work: Work, compute: Callable[..., Any], dtype: DType | None, like: Dense | None) -> Any:
    """Runs work whose result has no gradient."""
    if is_transforming():
        work = Work(work.doing, [_replaced(each, _same_for_all) for each in work.operands], work.device)
    return suspended(without_gradients, work.run, compute, dtype, like)


def _replaced(operand: Any, plain: Callable[[Tensor], Tensor]) -> Any:
    if type(operand) is Dense:
        return describe(plain(operand.source), "an operand") if is_transformed(operand) else operand
    return reading_instead(operand, plain(operand._view.storage.tensor)) if is_transformed(operand) else operand


def _same_for_all(values: Tensor) -> Tensor:
    if (plain := detached(values)) is None:
        raise InvalidValueError(
            "prune, comparisons and count_nonzero cannot take values that torch.func.vmap maps, since all members must "
            "have one pattern; work on A.values, as in A.with_values(torch.where(A.values > 0, A.values, 0))"
        )
    return plain


def _without_view(operand: Any) -> Any:
    if isinstance(operand, SparseMatrix) and is_transformed(operand):
        return operand if operand._view.is_plain else gathered(operand)
    is_view = isinstance(operand, SparseMatrix) and operand.requires_grad and not operand._view.is_plain
    return einsum("ij->ij", operand) if is_view else operand


class _TensorWork(Work):
    def matrix(self, place: Place, made: Entries, is_shared: bool) -> SparseMatrix:
        if not is_shared:
            place.wait()  # from here on, any stream may read the pattern
        return from_values(*made)

    def array(self, place: Place, made: Array, model: Dense | None) -> Any:
        return made


class TensorRoutines(FrameworkRoutines):
    arrays = TENSORS

    def __init__(self, inner: Routines) -> None:
        super().__init__(inner)
        self._device = device_name(inner.place.device)

    def tensor_for(self, operand: Any, brought: Any) -> Any:
        """Gives what `Work` has brought for an operand, but on the tensor that has its gradient, or on a copy."""
        if isinstance(brought, Entries):
            if not operand.requires_grad and not is_transformed(operand):
                return brought._replace(values=self._constant(brought.values))
            return brought._replace(values=operand._view.storage.tensor.to(self._device, _own(brought.values.dtype)))
        if type(operand) is Dense:
            return operand.source.to(self._device) if isinstance(operand.source, Tensor) else self._constant(brought)
        return brought

    def _part(self, values: Tensor, is_imaginary: bool) -> Tensor:
        if is_imaginary and not values.is_complex():
            return values.clone().zero_()
        return (values.imag if is_imaginary else values.real).clone()

    def _mask(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        dense = describe(suspended(_same_for_all(a.values).contiguous), "the values")
        return self._inner.mapped(function, Entries(a.pattern, suspended(dense.framework.read, dense)), other, dtype)

    def _extremes(self, values: Tensor, places: Tensor, count: int, terms: int, is_maximum: bool) -> Tensor:
        is_full = torch.bincount(places := places.long(), minlength=count) == terms
        name, start = ("amax", -torch.inf) if is_maximum else ("amin", torch.inf)
        return values.new_zeros(count).masked_fill(is_full, start).scatter_reduce(0, places, values, name)

    def added_to(self, dense: Array, a: Entries) -> Array:
        return dense.index_put(self._coordinates(a.pattern), a.values, accumulate=True)

    def filled(self, shape: tuple[int, ...], source: Any, dtype: DType, scale: Scalar = 1.0) -> Array:
        if not isinstance(source, Tensor):
            return torch.full(shape, source * scale, dtype=_own(dtype), device=self._device)
        return self.converted(source, dtype, scale).expand(shape).clone(memory_format=torch.contiguous_format)
