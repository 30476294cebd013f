"""`plait.multiply` and the operator @: the product of a matrix and a dense operand, on either side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward, Operation, Spec
from plait._core.options import DEFAULTS, Options, checked_memory_limit, checked_options
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.call import Call
from plait._execution.dense_results.call import DenseResultCall, repeated
from plait._execution.dense_results.foreign import foreign_product
from plait._execution.dense_results.operation import DenseResultOperation
from plait._execution.operands import as_matrices, dense_out, is_sparse
from plait._execution.public import public
from plait._execution.sparse_results.call import SparseResultCall
from plait._execution.sparse_results.fast_call import fast_product
from plait._matrix.derived.selection import keeps_transpose, select
from plait._matrix.matrix import SparseMatrix
from plait._ops.sparse_product import SparseProduct
from plait._problems.dense_results import DenseResultProblem, MultiplyProblem
from plait._runtime.arrays import describe
from plait._runtime.memory import Allocator
from plait._runtime.numbers.sparse_types import product_dtype
from plait._runtime.pytorch.hook import differentiable


class Multiply(DenseResultOperation):
    """alpha A x + beta y"""

    name, dense_names = "multiply", ("x",)
    problem_type: type[DenseResultProblem] = MultiplyProblem

    def check(self, operands: Sequence[Any]) -> None:
        matrix, x = operands[::-1] if self.from_left else operands
        (inner, outer), axis = (matrix.shape, -1) if self.from_left else (matrix.shape[::-1], 0)
        if len(x.shape) not in (1, 2):
            advice = "the dense operand must have one or two dimensions"
        elif x.shape[axis] != inner:
            advice = f"the dense operand's {'last' if self.from_left else 'first'} dimension must be {inner}"
            if x.shape[axis] == outer:
                advice += ". For the transposed product, use the matrix's .T"
            elif inner in x.shape:
                advice += ". Is it transposed?"
        else:
            return
        raise InvalidValueError(f"{self.spelled_shapes(operands)} does not fit: {advice}")

    def spelled_shapes(self, operands: Sequence[Any]) -> str:
        kinds = ("an array", "a matrix") if self.from_left else ("a matrix", "an array")
        return f"{kinds[0]} of shape {operands[0].shape} times {kinds[1]} of shape {operands[1].shape}"

    def result(self, operands: Sequence[Any]) -> Spec:
        left, right = operands[0], operands[-1]
        dtype = product_dtype(right.dtype, left.dtype) if self.from_left else product_dtype(left.dtype, right.dtype)
        return Spec(left.shape[:-1] + right.shape[1:], dtype)

    def formula(self, *matrices: str) -> str:
        return f"{matrices[0]} @ x"

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        matrix, x = operands
        return [
            wanted[0] and backward.of_product(0, gradient, x),
            wanted[1] and multiply(_adjoint(matrix), gradient, **backward.options),
        ]


class MultiplyFromLeft(Multiply):
    """alpha x A + beta y"""

    name, from_left = "multiply from the left", True

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        x, matrix = operands
        return [
            wanted[0] and multiply(gradient, _adjoint(matrix.T).T, **backward.options),
            wanted[1] and backward.of_product(1, adjoint_of(x), adjoint_of(gradient)),
        ]


def adjoint_of(array: Any) -> Any:
    return (array.T if array.ndim == 2 else array).conj()


def _adjoint(matrix: SparseMatrix) -> SparseMatrix:
    """Left alone, a product with a vector would not make the transpose, but add atomically in every backward pass."""
    view, storage = matrix._view, matrix._view.storage
    if storage.gpu and not view.transposed and not view.parts and not keeps_transpose(storage.pattern):
        select(storage.place(), storage.pattern, "transpose", keep=True)
    return matrix.H


MULTIPLY, MULTIPLY_FROM_LEFT = Multiply(), MultiplyFromLeft()


def _operation_for(are_sparse: Sequence[bool]) -> Operation:
    return SparseProduct() if all(are_sparse) else MULTIPLY if are_sparse[0] else MULTIPLY_FROM_LEFT


def _call_for(a: Any, x: Any, out: Any, alpha: Any, beta: Any, memory_limit: Any, options: Options, copy: bool) -> Call:
    left_is_sparse, right_is_sparse, limit = is_sparse(a), is_sparse(x), checked_memory_limit(memory_limit)
    if left_is_sparse and right_is_sparse:
        return SparseResultCall(SparseProduct(limit), as_matrices([a, x], {}, options, copy), out, alpha, beta, options)
    if not left_is_sparse and not right_is_sparse:
        kinds = type(a).__name__, type(x).__name__
        raise InvalidTypeError(
            f"multiply takes a sparse matrix on one side or both, but got a {kinds[0]} and a {kinds[1]}; "
            + ("use distributed.multiply" if "DistributedMatrix" in kinds else "make the matrix with plait.matrix")
        )
    if limit is not None:
        raise InvalidValueError("memory_limit is for a product of two sparse matrices; leave it away here")
    source, target = describe(x if left_is_sparse else a, "x"), dense_out(out)
    (matrix,) = as_matrices([a if left_is_sparse else x], {"x": source, "out": target}, options, copy)
    if left_is_sparse:
        return DenseResultCall(MULTIPLY, (matrix, source), target, alpha, beta, options)
    return DenseResultCall(MULTIPLY_FROM_LEFT, (source, matrix), target, alpha, beta, options)


@public(_operation_for, _call_for)
def multiply(
    a: Any,
    x: Any,
    /,
    *,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    memory_limit: int | None = None,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> Any:
    """alpha * a @ x + beta * out, where one operand is sparse, or both are.

    With a dense operand, of one or two dimensions, the result is a new array of its kind. With two sparse ones it is
    a `SparseMatrix`, and `memory_limit` bounds the workspace, in bytes. Given `out`, the result goes there; it is not
    read when beta is 0, and may overlap an operand. A matrix of another library is checked and read at each call.
    """
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    operation, matrix, dense = (MULTIPLY, a, x) if type(a) is SparseMatrix else (MULTIPLY_FROM_LEFT, x, a)
    if memory_limit is None and (result := repeated(operation, matrix, dense, out, alpha, beta, options)) is not None:
        return result
    is_plain = out is None and memory_limit is None and options is DEFAULTS
    if is_plain and (result := foreign_product(a, x, alpha, beta)) is not None:
        return result
    is_unscaled = type(alpha) is type(beta) is int and (alpha, beta) == (1, 0)
    if is_plain and is_unscaled and (result := fast_product(a, x)) is not None:
        return result
    return _call_for(a, x, out, alpha, beta, memory_limit, options, copy=False).run()


@differentiable
def matmul(left: Any, right: Any) -> Any:
    """The operator @ comes here when it finds no fast call."""
    result = fast_product(left, right)
    return _call_for(left, right, None, 1, 0, None, DEFAULTS, copy=False).run() if result is None else result
