"""A step on tensors, and its node in PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from plait._einsum.operation import Contraction
from plait._frameworks.step import Options, Step
from plait._frameworks.tape import Tape
from plait._frameworks.torch.saved_matrix import SavedMatrix, from_values, in_kind_of, values_of
from plait._matrix.matrix import SparseMatrix
from plait._problems.network import Term
from plait._runtime.arrays.torch_arrays import dropped_gradient


def _tensors_of(step: Step, operands: Sequence[Any]) -> list[Tensor | None]:
    tensors = (each._view.storage.tensor if isinstance(each, SparseMatrix) else each for each in operands)
    return [None if place in step.operation.pattern_only else each for place, each in enumerate(tensors)]


class TensorStep(Step):
    """An operand is a tensor or a matrix."""

    matrices: list[SavedMatrix | None]

    def run(self, operands: Sequence[Any]) -> Tensor:
        self.matrices = [
            SavedMatrix(each) if isinstance(each, SparseMatrix) and place not in self.operation.pattern_only else None
            for place, each in enumerate(operands)
        ]
        self._kinds = [None if each is None else (each.dtype, each.device) for each in _tensors_of(self, operands)]
        self.shapes = [tuple(each.shape) for each in operands]
        result = self._function(*operands, **self._all_options)
        if not isinstance(result, SparseMatrix):
            return result.detach()  # so that autograd sees no view, which could not be changed in place
        storage = result._view.storage
        self.pattern = storage.pattern
        if storage.gpu:
            storage.usage.share()
        return values_of(result)

    def gradients(self, saved: Sequence[Any], result: Any, gradient: Tensor, wanted: Sequence[bool]) -> list[Any]:
        operands = [
            None if not needed else matrix.matrix(tensor) if matrix else tensor
            for matrix, tensor, needed in zip(self.matrices, saved, self.operation.needs(wanted), strict=True)
        ]
        # A sum's gradient is one number, broadcast, which the kernels read slowly.
        gradient = gradient.contiguous() if 0 in gradient.stride() else gradient
        of_result = from_values(self.pattern, gradient) if self.pattern else gradient
        found = self.operation.gradients(self, operands, result, of_result, wanted)
        return [
            in_kind_of(each, *kind) if own and kind else None
            for each, kind, own in zip(found, self._kinds, wanted, strict=True)
        ]

    def _recorded(self, contraction: Contraction, operands: Sequence[Any], options: Options) -> Any:
        step = TensorStep(contraction, contraction, options)
        return run_with_autograd(Tape([(step, range(len(operands)))]), operands)

    def _resolved(self, array: Tensor) -> Tensor:
        return array.resolve_conj()

    def _spread(self, array: Tensor, labels: Term, shape: tuple[int, ...]) -> Tensor:
        extents = dict(zip(labels, shape, strict=True))
        array = array.expand(*extents.values())
        if len(extents) == len(labels):
            return array
        whole = array.new_zeros(shape)
        strides = [sum(step for step, own in zip(whole.stride(), labels, strict=True) if own == at) for at in extents]
        return whole.as_strided_scatter(array, [*extents.values()], strides)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: Step, operands: Sequence[Any], *tensors: Tensor | None) -> Tensor:
        context.step, result, wanted = step, step.run(operands), context.needs_input_grad[2:]
        saved = (each if needed else None for each, needed in zip(tensors, step.operation.needs(wanted), strict=True))
        context.save_for_backward(*saved, result if step.operation.needs_result(wanted) else None)
        return result

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> NoReturn:
        raise dropped_gradient()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, result = context.saved_tensors
        return None, None, *context.step.gradients(saved, result, gradient, context.needs_input_grad[2:])


def run_with_autograd(tape: Tape, operands: Sequence[Any]) -> Any:
    values = [*operands]
    for step, places in tape.steps:
        own = [values[place] for place in places]
        values.append(_Recorded.apply(step, own, *_tensors_of(step, own)))
    return from_values(tape.last.pattern, values[-1]) if tape.last.pattern else values[-1]
