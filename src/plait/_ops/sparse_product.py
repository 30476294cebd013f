"""The product of two matrices, which `plait.multiply` gives as a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.operation import Backward, Spec
from plait._errors import InvalidValueError
from plait._execution.sparse_results.call import SparseResultCall, SparseResultOperation
from plait._matrix.pattern import Pattern
from plait._problems.room import Room
from plait._problems.sparse_results import ProductProblem
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import sum_dtype


class SparseProduct(SparseResultOperation):
    """alpha A B + beta C"""

    forward_options = ("memory_limit",)
    scales_operands = True  # the unscaled product may overflow where the scaled one does not

    def __init__(self, memory_limit: int | None = None, *, single_call: bool = False) -> None:
        self._memory_limit, self._single_call = memory_limit, single_call

    def check(self, operands: Sequence[Any]) -> None:
        a, b = operands
        if a.shape[1] != b.shape[0]:
            raise InvalidValueError(
                f"a matrix of shape {a.shape} times one of shape {b.shape} does not fit: "
                f"the second must have {a.shape[1]} rows"
            )

    def result(self, operands: Sequence[Any]) -> Spec:
        a, b = operands[0], operands[-1]
        return Spec((a.shape[0], b.shape[1]), common_dtype([a.dtype, b.dtype]), is_sparse=True)

    def formula(self, *matrices: str) -> str:
        return " @ ".join(matrices)

    def problem(self, call: SparseResultCall, patterns: list[Pattern], planned: bool) -> ProductProblem:
        (a, b), traits = patterns, (self._memory_limit, call.options.deterministic, self._single_call)
        problem = ProductProblem(call.place, sum_dtype(call.dtype), planned, a, b, *traits, title=call.title)
        Room(problem, with_values=not planned and call.out is None).check_patterns()
        return problem

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        (a, b), of_result = operands, (gradient, (0, 2))
        return [
            wanted[0] and backward.of_contraction(0, (0, 1), [(b.conj(), (1, 2)), of_result]),
            wanted[1] and backward.of_contraction(1, (1, 2), [(a.conj(), (0, 1)), of_result]),
        ]
