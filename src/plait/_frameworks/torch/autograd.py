"""A step on tensors, and its node in PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from plait._frameworks.step import Options, Step
from plait._frameworks.tape import Tape
from plait._frameworks.torch import transforms
from plait._frameworks.torch.saved_matrix import (
    TENSORS,
    SavedMatrix,
    copy_as_tensor,
    from_values,
    in_kind_of,
    values_of,
)
from plait._frameworks.torch.wrapped import is_transforming
from plait._matrix.matrix import SparseMatrix
from plait._problems.network import Term
from plait._runtime.arrays.torch_arrays import dropped_gradient
from plait._runtime.hook import needs_gradient
from plait._runtime.pytorch import private
from plait._runtime.pytorch.private import internals

_is_view = internals().is_view
_is_old_batch = private.transforms().is_old_batch


def _own(result: Tensor) -> Tensor:
    return result.detach() if _is_view(result) else result  # a view could not be changed in place


class TensorStep(Step):
    """An operand is a tensor or a matrix."""

    arrays = TENSORS
    matrices: list[SavedMatrix | None]
    _kinds: list[tuple[torch.dtype, torch.device, torch.Size] | None]

    def note(self, operands: Sequence[Any]) -> None:
        self.matrices, self.shapes, self._kinds = [], [], []
        for place, operand in enumerate(operands):
            tensor, matrix = operand, None
            if place in self.operation.pattern_only:
                tensor = None
            elif isinstance(operand, SparseMatrix):
                tensor, matrix = operand._any_view.storage.tensor, SavedMatrix(operand)
            self.matrices.append(matrix)
            self.shapes.append(operand.shape)
            self._kinds.append(None if tensor is None else (tensor.dtype, tensor.device, tensor.shape))

    def compute(self, operands: Sequence[Any]) -> Tensor:
        result = self._function(*operands, **self.all_options)
        if not isinstance(result, SparseMatrix):
            # A contraction of matrices without tensors gives no tensor, even if its alpha needs a gradient.
            return _own(result if isinstance(result, Tensor) else copy_as_tensor(result, "the result"))
        storage = result._any_view.storage
        self.pattern, self.family = storage.pattern, storage.family
        if storage.gpu:
            storage.usage.share()
        return _own(values_of(result))

    def gradients(
        self, saved: Sequence[Any], needed: Sequence[bool], result: Any, gradient: Tensor, wanted: Sequence[bool]
    ) -> list[Any]:
        if _is_old_batch(gradient):
            return transforms.for_each_member(lambda own: self.gradients(saved, needed, result, own, wanted), gradient)
        operands = [
            None if not is_needed else matrix.matrix(tensor) if matrix else tensor
            for matrix, tensor, is_needed in zip(self.matrices, saved, needed, strict=True)
        ]
        # A sum's gradient is one number, broadcast, which the kernels read slowly.
        gradient = gradient.contiguous() if 0 in gradient.stride() else gradient
        if self.pattern:
            gradient = from_values(self.pattern, gradient, self.family)
            result = None if result is None else from_values(self.pattern, result, self.family)
        found = self.operation.gradients(self, operands, result, gradient, wanted)
        return [
            in_kind_of(each, *kind) if own and kind and each is not None else None
            for each, kind, own in zip(found, self._kinds, wanted, strict=True)
        ]

    def recorded(self, operation: Any, operands: Sequence[Any], options: Options) -> Any:
        is_recorded = needs_gradient(*operands) or is_transforming()
        return record(operation, operands, options) if is_recorded else operation(*operands, **options)

    def ones(self, length: int, like: Tensor | SparseMatrix) -> Tensor:
        like = values_of(like) if isinstance(like, SparseMatrix) else like
        return torch.ones(length, dtype=like.dtype, device=like.device)  # under vmap, `new_ones` would give a batch

    def _resolved(self, array: Tensor, conjugate: bool) -> Tensor:
        return (array.conj() if conjugate else array).resolve_conj() if array.dtype.is_complex else array

    def _spread(self, array: Tensor, labels: Term, shape: tuple[int, ...]) -> Tensor:
        extents = dict(zip(labels, shape, strict=True))
        array = array.expand(*extents.values())
        if len(extents) == len(labels):
            return array
        ranges = [torch.arange(extent, device=array.device) for extent in extents.values()]
        places = dict(zip(extents, torch.meshgrid(ranges, indexing="ij"), strict=True))
        return array.new_zeros(shape).index_put(tuple(places[label] for label in labels), array)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: Step, operands: Sequence[Any], *tensors: Tensor | None) -> Tensor:
        result, wanted = step.run(operands), context.needs_input_grad[2:]
        context.step, context.needed = step, (needed := step.operation.needs(wanted))
        saved = [each if is_needed else None for each, is_needed in zip(tensors, needed, strict=True)]
        context.save_for_backward(*saved, result if step.operation.needs_result(wanted) else None)
        return result

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> NoReturn:
        raise dropped_gradient()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, result = context.saved_tensors
        return (
            None,
            None,
            *context.step.gradients(saved, context.needed, result, gradient, context.needs_input_grad[2:]),
        )


_record = internals().quick_apply(_Recorded)


def record_step(step: Step, operands: Sequence[Any]) -> Tensor:
    tensors = [each._any_view.storage.tensor if isinstance(each, SparseMatrix) else each for each in operands]
    for place in step.operation.pattern_only:
        tensors[place] = None
    return _record(step, operands, *tensors)


def run_with_autograd(tape: Tape, operands: Sequence[Any]) -> Any:
    values, apply = [*operands], transforms.apply if is_transforming() else record_step
    for step, places in tape.steps:
        values.append(apply(step, [values[place] for place in places]))
    return from_values(tape.last.pattern, values[-1], tape.last.family) if tape.last.pattern else values[-1]


def record(operation: Any, operands: Sequence[Any], options: Options) -> Any:
    """Calls an `Operation` as one step."""
    return run_with_autograd(Tape([(TensorStep(operation, operation, options), range(len(operands)))]), operands)
