"""An operation that applies a matrix to a dense operand."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from plait._execution.call import MatrixOperation
from plait._matrix.view import View
from plait._problems.dense_results import DenseResultProblem
from plait._runtime.numbers.scalars import Factor, Scalar


class DenseResultOperation(MatrixOperation):
    name: str  # in the signatures of its fast calls
    problem_type: type[DenseResultProblem]
    from_left = False  # whether the dense operand comes first, so that the kernel gets all three transposed
    shares_products = True  # whether its preparation is the same for all values, so that siblings can share it

    @abstractmethod
    def spelled_shapes(self, operands: Sequence[Any]) -> str: ...

    def own_fields(self, view: View) -> dict[str, Any]:
        """Gives the fields that `problem_type` adds to those of its base."""
        return {}

    def with_scale(self, alpha: Factor, scale: Scalar) -> Factor:
        """Folds a view's scale into alpha."""
        return alpha if scale == 1 else alpha * scale
