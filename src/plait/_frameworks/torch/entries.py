"""`Routines` on values that are tensors, so that PyTorch's autograd follows them.

A routine that moves values runs as it is, on their positions, and the tensor is then indexed by those. The arithmetic
is PyTorch's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._einsum.einsum import einsum
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.entries import Work
from plait._frameworks.torch.calls import refuse_tracers
from plait._frameworks.torch.saved_matrix import as_tensor, from_values, reading_instead, tensor_on, without_gradients
from plait._frameworks.torch.wrapped import blank_like, detached, is_transformed, is_transforming, suspended
from plait._matrix.entries.routines import Entries, Function, Other, Per, Picks, Reduction, Routines
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._ops.gather import gathered
from plait._runtime.arrays import Array, Dense, DType, describe
from plait._runtime.devices import device_name
from plait._runtime.numbers.scalars import Scalar
from plait._runtime.places import Place
from plait._runtime.pytorch.private import transforms

_FUNCTIONS: dict[Function, Callable[[Tensor, Any], Tensor]] = {
    Function.MULTIPLY: torch.mul,
    Function.DIVIDE: torch.div,
    Function.POWER: torch.pow,
    Function.ABS: lambda values, _: values.abs(),
    Function.REAL: lambda values, _: values.real.clone(),
    Function.IMAG: lambda values, _: values.imag.clone() if values.is_complex() else values.clone().zero_(),
}


def _own(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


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


class TensorRoutines(Routines):
    def __init__(self, inner: Routines) -> None:
        super().__init__(inner.place)
        self._inner, self._device = inner, device_name(inner.place.device)

    def tensor_for(self, operand: Any, brought: Any) -> Any:
        """Gives what `Work` has brought for an operand, but on the tensor that has its gradient, or on a copy."""
        if isinstance(brought, Entries):
            if not operand.requires_grad and not is_transformed(operand):
                return brought._replace(values=self._tensor(brought.values))
            return brought._replace(values=operand._view.storage.tensor.to(self._device, _own(brought.values.dtype)))
        if type(operand) is Dense:
            return operand.source.to(self._device) if isinstance(operand.source, Tensor) else self._tensor(brought)
        return brought

    def _tensor(self, array: Array) -> Tensor:
        return as_tensor(self.place, array)

    def _moved(self, numbered: Entries, values: Tensor) -> Entries:
        return Entries(numbered.pattern, values.index_select(0, self._tensor(numbered.values)))

    def take_rows(self, a: Entries, rows: Picks) -> Entries:
        return self._moved(self._inner.take_rows(self.numbered(a.pattern), rows), a.values)

    def take_columns(self, a: Entries, columns: Picks) -> Entries:
        return self._moved(self._inner.take_columns(self.numbered(a.pattern), columns), a.values)

    def keep(self, a: Entries, mask: Array) -> Entries:
        return self._moved(self._inner.keep(self.numbered(a.pattern), mask), a.values)

    def concatenate(self, pieces: Sequence[Entries], first_columns: Sequence[int], width: int) -> Entries:
        blanks = [Entries(each.pattern, self.xp.zeros(each.pattern.nnz, np.int16)) for each in pieces]
        pattern = self._inner.concatenate(blanks, first_columns, width).pattern
        return Entries(pattern, torch.cat([each.values for each in pieces]))

    def in_common(self, a: Entries, b: Entries) -> tuple[Entries, Entries]:
        left, right = self._inner.in_common(self.numbered(a.pattern), self.numbered(b.pattern))
        return self._moved(left, a.values), self._moved(right, b.values)

    def look_up(self, a: Entries, rows: Picks, columns: Picks) -> Array:
        places = self._tensor(self._inner.look_up(self.numbered(a.pattern, first=1), rows, columns))
        return torch.cat([a.values.new_zeros(1), a.values]).index_select(0, places)

    def kron(self, a: Entries, b: Entries) -> Entries:
        xp, factors = self.xp, []
        for numbered, values in enumerate((a.values, b.values)):
            operands = (
                Entries(each.pattern, (xp.arange if place == numbered else xp.ones)(each.pattern.nnz, dtype=float))
                for place, each in enumerate((a, b))
            )
            pattern, places = self._inner.kron(*operands)
            factors.append(values.index_select(0, self._tensor(places.astype(np.int64))))
        return Entries(pattern, factors[0] * factors[1])

    def mapped(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        (pattern, values), (per, others) = a, other
        if function not in _FUNCTIONS:  # it gives a mask
            dense = describe(suspended(_same_for_all(values).contiguous), "the values")
            return self._inner.mapped(function, Entries(pattern, suspended(dense.framework.read, dense)), other, dtype)
        if per in (Per.ROW, Per.COLUMN):
            others = others.index_select(0, self._tensor(self.rows_of(pattern) if per == Per.ROW else pattern.indices))
        values = values.to(torch.promote_types(values.dtype, _own(dtype)))
        others = others.item() if isinstance(others, np.generic) else others
        return _FUNCTIONS[function](_widened(values), others).to(_own(dtype))

    def reduced(self, reduction: Reduction, a: Entries, axis: int | None) -> Array:
        pattern, values, (height, width) = a.pattern, _widened(a.values), a.pattern.shape
        if reduction != Reduction.SUM and values.is_complex():
            raise InvalidTypeError("the maximum and the minimum of complex values have no gradient; take abs or .real")
        if axis is None:
            if reduction == Reduction.SUM:
                return self.total(values)
            values = torch.cat([values, values.new_zeros(int(len(values) < height * width))])
            return (values.amax if reduction == Reduction.MAX else values.amin)(0, keepdim=True)
        places = self._tensor(self.rows_of(pattern) if axis else pattern.indices).long()
        found = values.new_zeros(pattern.shape[1 - axis])
        if reduction == Reduction.SUM:
            return found.index_add(0, places, values)
        is_full = torch.bincount(places, minlength=len(found)) == pattern.shape[axis]
        name, start = ("amax", -torch.inf) if reduction == Reduction.MAX else ("amin", torch.inf)
        return found.masked_fill(is_full, start).scatter_reduce(0, places, values, name)

    def total(self, values: Array) -> Array:
        return _widened(values).sum(0, keepdim=True)

    def added_to(self, dense: Array, a: Entries) -> Array:
        return dense.index_put(self._coordinates(a.pattern), a.values, accumulate=True)

    def at_entries(self, dense: Array, pattern: Pattern) -> Array:
        return dense[self._coordinates(pattern)]

    def _coordinates(self, pattern: Pattern) -> tuple[Tensor, Tensor]:
        return self._tensor(self.rows_of(pattern)), self._tensor(pattern.indices)

    def converted(self, values: Array, dtype: DType, scale: Scalar = 1.0) -> Array:
        if scale != 1:
            values = _widened(values.to(torch.promote_types(values.dtype, _own(dtype)))) * scale
        return values.to(_own(dtype))

    def filled(self, shape: tuple[int, ...], source: Any, dtype: DType, scale: Scalar = 1.0) -> Array:
        if not isinstance(source, Tensor):
            return torch.full(shape, source * scale, dtype=_own(dtype), device=self._device)
        return self.converted(source, dtype, scale).expand(shape).clone(memory_format=torch.contiguous_format)
