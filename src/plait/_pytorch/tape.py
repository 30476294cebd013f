"""The steps of one call, run under PyTorch's autograd, or by hand inside a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from plait._pytorch.remembered import holding
from plait._pytorch.steps import Step, tensor_of
from plait._runtime.arrays.torch_arrays import dropped_gradient


class Tape:
    def __init__(self, steps: Sequence[tuple[Step, Sequence[int]]]) -> None:
        """Each step has the places of its operands among the call's, which the steps' results follow."""
        self.steps, self.last = steps, steps[-1][0]
        self._intermediates: list[Tensor] = []

    def forward(self, operands: Sequence[Any]) -> Tensor:
        """It keeps neither the operands nor the result, whose memory the compiler may use again."""
        values = [*operands]
        for step, places in self.steps:
            values.append(step.run([values[place] for place in places]))
        self._intermediates = values[len(operands) : -1]
        return values[-1]

    def backward(
        self, saved: Sequence[Tensor | None], result: Tensor | None, gradient: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        values, wanted = [*saved, *self._intermediates], [*wanted]
        for _, places in self.steps[:-1]:
            wanted.append(any(wanted[place] for place in places))
        found: list[Any] = [*[None] * len(values), gradient]
        for step, places in reversed(self.steps):
            if (of_result := found.pop()) is not None:
                own = step.gradients([values[at] for at in places], result, of_result, [wanted[at] for at in places])
                for place, each in zip(places, own, strict=True):
                    found[place] = each
        return found


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: Step, operands: Sequence[Any], *tensors: Tensor | None) -> Tensor:
        context.step, result, wanted = step, step.run(operands), context.needs_input_grad[2:]
        saved = (each if needed else None for each, needed in zip(tensors, step.needs(wanted), strict=True))
        context.save_for_backward(*saved, result if step.needs_result(wanted) else None)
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
        values.append(_Recorded.apply(step, own, *map(tensor_of, own)))
    return holding(tape.last.pattern, values[-1]) if tape.last.pattern else values[-1]
