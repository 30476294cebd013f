"""The description of a contraction of block tensors, as an operation on their flat arrays, with its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.operation import Backward, Operation, Spec
from plait._einsum.blocks.formula import Factor, Formula
from plait._einsum.blocks.request import operand_of
from plait._einsum.blocks.single import evaluate
from plait._einsum.parse.keywords import Keywords
from plait._problems.network import distinct
from plait._runtime.numbers.halves import common_dtype


class BlockContraction(Operation):
    """Once it has been called, `factor` has the result's layout."""

    forward_options = ("optimize", "progress", "backend")  # a library lacks most of a gradient's steps

    def __init__(self, formula: Formula) -> None:
        self._formula, self.factor = formula, formula.result

    def result(self, operands: Sequence[Spec]) -> Spec:
        return Spec(self._formula.shape_of(self.factor), common_dtype(each.dtype for each in operands))

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        operands = [operand_of(each, f"operand {place}") for place, each in enumerate(arrays)]
        array, layout = evaluate(self._formula, operands, Keywords(**options))
        self.factor = Factor(self.factor.axes, layout)
        return array

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        formula = self._formula

        def of(place: int) -> Any:
            others = [(factor, operands[at].conj()) for at, factor in enumerate(formula.operands) if at != place]
            others.append((self.factor, gradient))
            # The gradient is constant along a label that the operand alone has.
            for label in distinct(formula.operands[place].axes):
                if all(label not in factor.axes for factor, _ in others):
                    others.append((Factor((label,), None), backward.ones(formula.sectors[label]._total, gradient)))
            factors, arrays = zip(*others, strict=True)
            own = formula._replace(operands=factors, result=formula.operands[place], finds_layout=False, drops=True)
            return backward.recorded(BlockContraction(own), arrays, backward.options)

        return [own and of(place) for place, own in enumerate(wanted)]
