"""The tensors of `torch.func`'s transforms, which wrap plain ones and have no memory, and the matrices on them.

While a transform is active, every new tensor may be such a wrapper. So whatever touches memory runs `suspended`.
Nothing may compute with a wrapper there, since PyTorch would drop its gradient without a word.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plait._blocks.tensor import BlockTensor
from plait._frameworks.step import Options
from plait._matrix.external import BatchStorage
from plait._matrix.matrix import SparseMatrix, from_view, wrap
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import PlanCache
from plait._matrix.siblings import Family
from plait._matrix.vector import SparseVector
from plait._runtime.arrays import Dense, describe
from plait._runtime.arrays.torch_arrays import transformed
from plait._runtime.pytorch.private import transforms

_transforms = transforms()
is_transforming, is_wrapper = _transforms.are_active, _transforms.is_wrapper


def suspended(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return _suspended(function, arguments, options) if is_transforming() else function(*arguments, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _suspended(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """The compiler leaves the functions under a transform alone, but would take those under a suspended one."""
    with _transforms.suspended():
        return function(*arguments, **options)


def tensor_of(operand: Any) -> Tensor | None:
    operand = operand._row if isinstance(operand, SparseVector) else operand
    if isinstance(operand, SparseMatrix):
        operand = operand._any_view.storage.tensor
    elif isinstance(operand, BlockTensor):
        operand = operand._stored
    elif isinstance(operand, Dense):
        operand = operand.source
    return operand if isinstance(operand, Tensor) else None


def is_transformed(operand: Any) -> bool:
    return (tensor := tensor_of(operand)) is not None and is_wrapper(tensor)


def any_transformed(operands: Iterable[Any]) -> bool:
    return any(any_transformed(each) if type(each) in (list, tuple) else is_transformed(each) for each in operands)


def may_need_gradient(operand: Any) -> bool:
    """Unlike `requires_grad`, it also asks the transforms around the innermost one, and autograd beneath them."""
    return (tensor := tensor_of(operand)) is not None and any(each.requires_grad for each in _transforms.layers(tensor))


def detached(tensor: Tensor) -> Tensor | None:
    """Gives the plain tensor inside, for a use that has no gradient, or None if `vmap` gives each member its own."""
    layers = _transforms.layers(tensor)
    return suspended(layers[-1].detach) if all(map(_transforms.is_for_gradients, layers[:-1])) else None


def blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gives a plain tensor whose one element means nothing."""
    return suspended(lambda: torch.zeros((), dtype=dtype, device=device).expand(shape))


def blank_like(tensor: Tensor) -> Tensor:
    return blank(tensor.shape, tensor.dtype, tensor.device)


@cache
def _kind(dtype: torch.dtype, device: torch.device) -> Dense:
    return suspended(lambda: describe(torch.empty(0, dtype=dtype, device=device), "a tensor"))


def describe_wrapper(tensor: Tensor) -> Dense:
    """Describes a wrapper. Whatever would read it describes its source again, and so refuses it."""
    if tensor.layout is not torch.strided:
        raise transformed()
    kind = _kind(tensor.dtype, tensor.device)
    return Dense(kind.framework, tensor, tuple(tensor.shape), kind.dtype, kind.device)


class WrappedStorage(BatchStorage):
    """It has a pattern, but no values that a kernel could read. Its matrices have no products, and so no fast calls."""

    def current_values(self) -> Dense:
        raise transformed()


def on_wrapper(pattern: Pattern, values: Tensor, family: Family | None) -> SparseMatrix:
    return wrap(WrappedStorage(pattern, describe_wrapper(values), None, family))


def reading_wrapper(model: SparseMatrix, values: Tensor) -> SparseMatrix:
    view, own = model._any_view, model._any_view.storage
    storage = WrappedStorage(own.pattern, describe_wrapper(values), own.assembly, own.family)
    return from_view(view.on(storage), PlanCache())
