"""The steps of one call, which can also be run backwards by hand, as inside a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._frameworks.step import Step


class Tape:
    def __init__(self, steps: Sequence[tuple[Step, Sequence[int]]]) -> None:
        """Each step has the places of its operands among the call's, which the steps' results follow."""
        self.steps, self.last = steps, steps[-1][0]
        self._intermediates: list[Any] = []

    def forward(self, operands: Sequence[Any]) -> Any:
        """Runs the steps, and keeps neither the operands nor the result, whose memory the compiler may use again."""
        values = [*operands]
        for step, places in self.steps:
            values.append(step.run([values[place] for place in places]))
        self._intermediates = values[len(operands) : -1]
        return values[-1]

    def backward(self, saved: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> list[Any]:
        values, wanted = [*saved, *self._intermediates], [*wanted]
        for _, places in self.steps[:-1]:
            wanted.append(any(wanted[place] for place in places))
        found: list[Any] = [*[None] * len(values), gradient]
        for step, places in reversed(self.steps):
            if (of_result := found.pop()) is not None:
                operands, own_wanted = [values[at] for at in places], [wanted[at] for at in places]
                own = step.gradients(operands, step.operation.needs(own_wanted), result, of_result, own_wanted)
                for place, each in zip(places, own, strict=True):
                    found[place] = each
        return found
