"""`plait.triangular_solve`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward
from plait._core.options import Options, checked_options
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.batches.call import BatchCall
from plait._execution.batches.solving import BatchSolve
from plait._execution.call import Call
from plait._execution.dense_results.call import DenseResultCall, repeated
from plait._execution.dense_results.diagonal import singular
from plait._execution.operands import dense_out, is_sparse
from plait._execution.public import public
from plait._matrix.matrix import SparseMatrix
from plait._matrix.view import View
from plait._ops.multiply import Multiply
from plait._problems.dense_results import SolveProblem
from plait._runtime.arrays import describe
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import Factor, Scalar


class Solve(Multiply):
    """A y = alpha b. Its shapes are those of a product with the inverse."""

    name, dense_names = "triangular_solve", ("b",)
    problem_type, shares_products = SolveProblem, False

    def check(self, operands: Sequence[Any]) -> None:
        view, b = operands[0]._any_view, operands[1]
        if not view.parts or view.parts[-1].kind not in ("triangle", "unit triangle"):
            raise InvalidValueError(
                "triangular_solve must be told which triangle to use; pass A.triangle('lower') or A.triangle('upper')"
            )
        _refuse_zero(view.scale)
        if view.shape[0] != view.shape[1]:
            raise InvalidValueError(f"a solve needs a square matrix, but this has shape {view.shape}, and b {b.shape}")
        super().check(operands)

    def spelled_shapes(self, operands: Sequence[Any]) -> str:
        return f"a solve with a matrix of shape {operands[0].shape} and an array of shape {operands[1].shape}"

    def formula(self, *matrices: str) -> str:
        return f"a solve with {matrices[0]}"

    def with_scale(self, alpha: Factor, scale: Scalar) -> Factor:
        _refuse_zero(scale)  # a fast call skips `check`
        return alpha if scale == 1 else alpha / scale

    def own_fields(self, view: View) -> dict[str, Any]:
        return {"stored_lower": view.parts[-1].lower}

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [True, False]

    def needs_result(self, wanted: Sequence[bool]) -> bool:
        return wanted[0]

    def _gradients(
        self, backward: Backward, matrix: Any, x: Any, result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        of_b = triangular_solve(matrix.H, gradient, **backward.options)
        return [wanted[0] and backward.of_product(0, -of_b, result), of_b]


def _refuse_zero(scale: Scalar) -> None:
    if scale == 0:
        raise singular(0, "zero, since the matrix is scaled by 0")


SOLVE = Solve()


def _call_for(a: Any, b: Any, out: Any, alpha: Any, options: Options, copy: bool) -> Call:
    if not isinstance(a, SparseMatrix):
        raise InvalidTypeError(
            f"triangular_solve takes a triangle of one of plait's matrices, but got a {type(a).__name__}; "
            "pass plait.matrix(A).triangle('lower'), or 'upper'"
        )
    if is_sparse(b):
        raise InvalidTypeError("b is a sparse matrix, but triangular_solve takes dense right-hand sides")
    operands = a, (dense := describe(b, "b"))
    if a.ndim > 2 or len(dense.shape) > 2:
        return BatchCall(SOLVE, operands, dense_out(out), alpha, 0, options, BatchSolve)
    return DenseResultCall(SOLVE, operands, dense_out(out), alpha, 0, options)


@public(lambda are_sparse, options: SOLVE, _call_for)
def triangular_solve(
    a: SparseMatrix,
    b: Any,
    /,
    *,
    out: Any = None,
    alpha: Any = 1,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> Any:
    """The x with a @ x = alpha * b, where `a` is a matrix's `triangle`, maybe transposed, conjugated or scaled.

    `b` is a vector, or has a right-hand side in each column. Leading axes broadcast as in `matmul`. `out` may be `b`.
    """
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    result = repeated(SOLVE, a, b, out, alpha, 0.0, options)
    return _call_for(a, b, out, alpha, options, copy=False).run() if result is None else result
