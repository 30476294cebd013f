"""A step under `torch.func`'s transforms.

PyTorch peels them off one by one. Each `grad` gets a node whose backward pass is the step's own, on wrappers. Each
`vmap` turns the step into others (`batching.py`). The operation runs once none is left, on plain tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from plait._frameworks.batching import Mapped
from plait._frameworks.step import Step
from plait._frameworks.torch.saved_matrix import reading_instead, without_gradients
from plait._frameworks.torch.wrapped import blank_like, is_transformed, suspended, tensor_of
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays.torch_arrays import no_forward_mode, transformed
from plait._runtime.pytorch.private import transforms

_transforms = transforms()


@dataclass
class _Call:
    """It is no tuple, since PyTorch would look into one."""

    step: Step
    operands: Sequence[Any]


def with_tensor(operand: Any, tensor: Tensor | None) -> Any:
    """Gives the operand on another tensor, which may have other leading axes."""
    if tensor is None or tensor is tensor_of(operand):
        return operand
    return reading_instead(operand, tensor) if isinstance(operand, SparseMatrix) else tensor


def stand_in(operand: Any) -> Any:
    """Gives an operand that no transform follows, for a use in which its values play no part."""
    tensor = tensor_of(operand)
    return with_tensor(operand, blank_like(tensor)) if tensor is not None and is_transformed(tensor) else operand


def apply(step: Step, operands: Sequence[Any]) -> Tensor:
    """Gives the step's result, or its values."""
    if _transforms.is_functionalizing():
        raise transformed()
    ignored = step.operation.pattern_only
    operands = [stand_in(each) if place in ignored else each for place, each in enumerate(operands)]
    tensors = [None if place in ignored else alive(tensor_of(each)) for place, each in enumerate(operands)]
    suspended(without_gradients, step.note, operands)
    result = _Transformed.apply(_Call(step, operands), *tensors)
    # For the transforms further out, PyTorch turns gradients on again.
    return result if torch.is_grad_enabled() else result.detach()


def alive(tensor: Tensor | None) -> Tensor | None:
    """The backward pass of `vjp` runs when its transform is over."""
    return None if tensor is None else _transforms.without_dead_wrappers(tensor)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(call: _Call, *tensors: Tensor | None) -> Tensor:
        return call.step.compute([*map(with_tensor, call.operands, tensors)])

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], result: Tensor) -> None:
        (call, *tensors), wanted = inputs, context.needs_input_grad[1:]
        context.step, context.needed = call.step, (needed := call.step.operation.needs(wanted))
        saved = [each if is_needed else None for each, is_needed in zip(tensors, needed, strict=True)]
        context.save_for_backward(*saved, result if call.step.operation.needs_result(wanted) else None)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> NoReturn:
        raise no_forward_mode()

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, result, gradient = map(alive, (*context.saved_tensors, gradient))
        return None, *context.step.gradients(saved, context.needed, result, gradient, context.needs_input_grad[1:])

    @staticmethod
    def vmap(facts: Any, axes: Sequence[int | None], call: _Call, *tensors: Tensor | None) -> tuple[Tensor, int]:
        def run(own: Sequence[Tensor | None], operation: Any = None, **options: Any) -> Tensor:
            inner = copy(call.step) if operation is None else type(call.step)(operation, operation, options)
            result = apply(inner, [*map(with_tensor, call.operands, own)])
            call.step.pattern, call.step.family = inner.pattern, inner.family
            return result

        mapped = Mapped(call.step, call.operands, tensors, axes[1:], facts.batch_size, run)
        return mapped.in_one_call() or (_in_a_loop(mapped), 0)


def _in_a_loop(call: Mapped) -> Tensor:
    """Patterns are structural, so a sparse result has the same for each member."""
    members = [
        # Without members, one of zeros tells the result's shape.
        [tensor] * max(call.size, 1) if axis is None else tensor.unbind() or [tensor.sum(0, dtype=tensor.dtype)]
        for tensor, axis in zip(call.in_front(), call.axes, strict=True)
    ]
    return torch.stack([call.run(own) for own in zip(*members, strict=True)])[: call.size]


def for_each_member(gradients: Callable[[Tensor], Sequence[Any]], gradient: Tensor) -> list[Any]:
    """Turns the batch of `is_grads_batched=True`, which comes from an older `vmap`, into one of `torch.func`."""
    if not (found := _transforms.old_batch(gradient)):
        raise transformed()
    members, batched_again = found
    places: list[bool] = []

    def given(member: Tensor) -> list[Tensor]:
        own = gradients(member)
        places.extend(each is not None for each in own)
        return [each for each in own if each is not None]

    results = iter(torch.func.vmap(given)(members))
    return [batched_again(next(results)) if is_given else None for is_given in places]
