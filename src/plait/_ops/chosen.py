"""The gradients of a product's maximum or minimum, which only the terms that gave it, the *chosen* ones, pass on.

With A, X and the result fixed, the sum of W[i, j] * P[i, f] * Q[j, f] over the chosen (i, j, f) is linear in each
factor. Leaving one out gives an operation whose gradients are the two others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.operation import Backward, Spec
from plait._execution.batches.task import ROWS, Task
from plait._execution.public import InternalOperation
from plait._ops.gather import gathered
from plait._problems.batches import ChosenProductProblem, ChosenSampledProblem
from plait._runtime.numbers.halves import common_dtype

W, P, Q = range(3)


class Chosen(InternalOperation):
    """The operands are A, X, the maximum or minimum, and the two factors that are not left out.

    The matrices are plain. The maximum has all leading axes. A Q of one row stands for all rows.
    """

    dense_names = "x", "the result", "a gradient", "another gradient"
    without_gradient = 0, 1, 2

    def __init__(self, left_out: int) -> None:
        self._left_out, self.same_entries = left_out, 0 if left_out == W else None

    def result(self, operands: Sequence[Any]) -> Spec:
        a, x, top, first, second = operands
        last = a.shape[-2:], top.shape[-2:], x.shape[-2:]
        return Spec(
            top.shape[:-2] + last[self._left_out], common_dtype([first.dtype, second.dtype]), not self._left_out
        )

    def task(self, operands: Sequence[Any]) -> Task:
        view, width = operands[0]._any_view, operands[1].shape[-1]
        if self._left_out == W:
            return Task(ChosenSampledProblem, view, (view, ROWS, ROWS, ROWS, ROWS), width=width)
        entries, variant = (view, "") if self._left_out == P else (view.transpose(), "transposed")
        return Task(
            ChosenProductProblem, entries, (view, ROWS, ROWS, operands[3]._any_view, ROWS), ROWS, width, variant
        )

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [True] * 5

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        factors, given = [*operands[3:]], [each for each in (W, P, Q) if each != self._left_out]
        factors.insert(self._left_out, gradient)
        found: list[Any] = [None] * 3
        for place, factor in enumerate(given, 3):
            own = wanted[place] and _without(backward, factor, operands[:3], factors)
            found.append(backward.of_entries(place, own) if wanted[place] and factor == W else own)
        return found


_CHOSEN = [Chosen(each) for each in (W, P, Q)]


def _without(backward: Backward, left_out: int, fixed: Sequence[Any], factors: Sequence[Any]) -> Any:
    others = [each for factor, each in enumerate(factors) if factor != left_out]
    return backward.recorded(_CHOSEN[left_out], (*fixed, *others), backward.options)


def extreme_gradients(backward: Backward, a: Any, x: Any, top: Any, gradient: Any, wanted: Sequence[bool]) -> list[Any]:
    """Gives those of A and X, which has columns. Terms that tie share the gradient equally."""
    fixed = a if a._any_view.is_plain else gathered(a), x, top
    ones = backward.ones_at_entries(0), None, backward.ones(x.shape[-1], top)[None]
    factors = fixed[0], gradient / _without(backward, P, fixed, ones).clip(1), x
    return [
        wanted[0] and backward.of_entries(0, _without(backward, W, fixed, factors)),
        wanted[1] and _without(backward, Q, fixed, factors),
    ]
