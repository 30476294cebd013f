"""`plait.multiply` and the operator @: the product of a matrix and a dense operand, on either side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward, Spec
from plait._core.options import DEFAULTS, Options, checked_memory_limit, checked_options
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.batches import fast_call
from plait._execution.batches.call import BatchCall
from plait._execution.batches.flat_call import FlatCall, has_even_rows
from plait._execution.batches.task import COLUMNS, ROWS, VECTOR, BatchOperation, Task, broadcast, check_leading_axes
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
from plait._ops.chosen import extreme_gradients
from plait._ops.sparse_product import SparseProduct
from plait._problems.batches import BatchProductProblem
from plait._problems.dense_results import DenseResultProblem, MultiplyProblem
from plait._runtime.arrays import describe
from plait._runtime.hook import differentiable
from plait._runtime.memory import Allocator
from plait._runtime.numbers.sparse_types import product_dtype


class Multiply(DenseResultOperation, BatchOperation):
    """alpha A x + beta y"""

    name, dense_names, forward_options = "multiply", ("x",), ("reduce",)
    problem_type: type[DenseResultProblem] = MultiplyProblem
    reduce = "sum"

    def check(self, operands: Sequence[Any]) -> None:
        matrix, x = (each.shape for each in (operands[::-1] if self.from_left else operands))
        inner, outer = matrix[-2:] if self.from_left else (matrix[-1], matrix[-2])
        axis = -1 if self.from_left or len(x) == 1 else -2
        if not x:
            advice = "the dense operand must have at least one dimension"
        elif x[axis] != inner:
            name = "last" if self.from_left else "first" if len(x) < 3 else "last but one"
            advice = f"the dense operand's {name} dimension must be {inner}"
            if x[axis] == outer:
                advice += ". For the transposed product, use the matrix's .T"
            elif inner in x:
                advice += ". Is it transposed?"
        else:
            if len(x) > 2 < len(matrix) and x[:-2] != matrix[:-2]:
                check_leading_axes(A=matrix[:-2], **{self.dense_names[0]: x[:-2]})
            return
        raise InvalidValueError(f"{self.spelled_shapes(operands)} does not fit: {advice}")

    def spelled_shapes(self, operands: Sequence[Any]) -> str:
        kinds = ("an array", "a matrix") if self.from_left else ("a matrix", "an array")
        return f"{kinds[0]} of shape {operands[0].shape} times {kinds[1]} of shape {operands[1].shape}"

    def result(self, operands: Sequence[Any]) -> Spec:
        left, right = operands[0], operands[-1]
        dtype = product_dtype(right.dtype, left.dtype) if self.from_left else product_dtype(left.dtype, right.dtype)
        first, second = left.shape, right.shape
        shape = first[-2:-1] + (second[-1:] if len(second) > 1 else ())
        return Spec(broadcast(first[:-2], second[:-2]) + shape, dtype)

    def formula(self, *matrices: str) -> str:
        return f"{matrices[0]} @ x"

    def task(self, operands: Sequence[Any]) -> Task:
        matrix, x = operands[::-1] if self.from_left else operands
        view = matrix._any_view.transpose() if self.from_left else matrix._any_view
        axes = VECTOR if len(x.shape) == 1 else COLUMNS if self.from_left else ROWS
        width = 1 if axes is VECTOR else x.shape[-2 if self.from_left else -1]
        variant = self.reduce + ", conjugated" if view.conjugated else self.reduce
        return Task(BatchProductProblem, view, (view, axes), axes, width, variant, self.reduce in ("sum", "mean"))

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        """One vector for a batch counts as a column, since its gradient has leading axes."""
        matrix, x = operands[::-1] if self.from_left else operands
        if not self._needs_columns(backward):
            return self._gradients(backward, matrix, x, result, gradient, wanted)
        added = (..., None, slice(None)) if self.from_left else (..., None)
        x, result, gradient = (None if each is None else each[added] for each in (x, result, gradient))
        found, place = self._gradients(backward, matrix, x, result, gradient, wanted), int(not self.from_left)
        found[place] = wanted[place] and found[place].squeeze(-2 if self.from_left else -1)
        return found

    def _needs_columns(self, backward: Backward) -> bool:
        return min(ranks := [*map(len, backward.shapes)]) == 1 and max(ranks) > 2

    def _gradients(
        self, backward: Backward, matrix: Any, x: Any, result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        return [
            wanted[0] and backward.of_product(0, gradient, x),
            wanted[1] and multiply(_adjoint(matrix), gradient, **backward.options),
        ]


class MultiplyFromLeft(Multiply):
    """alpha x A + beta y"""

    name, from_left = "multiply from the left", True

    def _gradients(
        self, backward: Backward, matrix: Any, x: Any, result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        return [
            wanted[0] and multiply(gradient, _adjoint(matrix.T).T, **backward.options),
            wanted[1] and backward.of_product(1, adjoint_of(x), adjoint_of(gradient)),
        ]


class Mean(Multiply):
    """The mean of the terms of A x in each row"""

    reduce = "mean"

    def _needs_columns(self, backward: Backward) -> bool:
        return len(backward.shapes[1]) == 1

    def _gradients(
        self, backward: Backward, matrix: Any, x: Any, result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        lengths = row_sums(backward, backward.ones_at_entries(0)).clip(1)
        return super()._gradients(backward, matrix, x, result, gradient / lengths[..., None], wanted)


class Extreme(Mean):
    """Their maximum or minimum"""

    def __init__(self, reduce: str) -> None:
        self.reduce, self.only_real = reduce, f"reduce={reduce!r}"

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [True, True]

    def needs_result(self, wanted: Sequence[bool]) -> bool:
        return True

    def _gradients(
        self, backward: Backward, matrix: Any, x: Any, result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        return extreme_gradients(backward, matrix, x, result, gradient, wanted)


def adjoint_of(array: Any) -> Any:
    return (array.swapaxes(-1, -2) if array.ndim > 1 else array).conj()


def row_sums(backward: Backward, matrix: Any) -> Any:
    return multiply(matrix, backward.ones(matrix.shape[-1], matrix)[:, None], **backward.options).squeeze(-1)


def _adjoint(matrix: SparseMatrix) -> SparseMatrix:
    """Left alone, a product with a vector would not make the transpose, but add atomically in every backward pass."""
    view, storage = matrix._any_view, matrix._any_view.storage
    if storage.gpu and not view.transposed and not view.parts and not keeps_transpose(storage.pattern):
        select(storage.place(), storage.pattern, "transpose", keep=True)
    return matrix.H


MULTIPLY, MULTIPLY_FROM_LEFT = Multiply(), MultiplyFromLeft()
_BY_REDUCTION = {"sum": MULTIPLY, "mean": Mean(), "max": Extreme("max"), "min": Extreme("min")}


def _operation_for(are_sparse: Sequence[bool], options: Mapping[str, Any]) -> Any:
    if not isinstance(reduce := options.get("reduce", "sum"), str) or reduce not in _BY_REDUCTION:
        raise InvalidValueError(f"reduce={reduce!r} is unknown; choose from {', '.join(_BY_REDUCTION)}")
    if not are_sparse[-1]:
        return _BY_REDUCTION[reduce]
    if reduce != "sum":
        raise InvalidValueError(
            f"reduce={reduce!r} takes a sparse matrix first and a dense operand second; for x @ A, pass A.T and x.T"
        )
    return SparseProduct() if are_sparse[0] else MULTIPLY_FROM_LEFT


def _call_for(
    a: Any, x: Any, reduce: str, out: Any, alpha: Any, beta: Any, memory_limit: Any, options: Options, copy: bool
) -> Call:
    """`copy` is set for a plan."""
    left_is_sparse, right_is_sparse, limit = is_sparse(a), is_sparse(x), checked_memory_limit(memory_limit)
    operation = _operation_for((left_is_sparse, right_is_sparse), {"reduce": reduce})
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
    operands, is_single = (matrix, source) if left_is_sparse else (source, matrix), not matrix._any_view.storage.batch
    if reduce != "sum" or not is_single or len(source.shape) > 2:
        is_flat = is_single and not left_is_sparse and not target and not copy and has_even_rows(source)
        return (FlatCall if is_flat else BatchCall)(operation, operands, target, alpha, beta, options)
    return DenseResultCall(operation, operands, target, alpha, beta, options)


def _fast_product(a: Any, x: Any, reduce: str) -> Any:
    if type(x) is SparseMatrix:
        return fast_product(a, x)
    return found[1] if (found := fast_call.product(a, x, reduce)) else None


@public(_operation_for, _call_for)
def multiply(
    a: Any,
    x: Any,
    /,
    *,
    reduce: str = "sum",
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

    With a dense operand the result is a new array of its kind, and leading axes broadcast as in `matmul`. `reduce` may
    be "mean", "max" or "min" of a row's stored terms in place of their sum. With two sparse operands the result is
    a `SparseMatrix`, and `memory_limit` bounds the workspace, in bytes. Given `out`, the result goes there; it is not
    read when beta is 0, and may overlap an operand. A matrix of another library is checked and read at each call.
    """
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    operation, matrix, dense = (MULTIPLY, a, x) if type(a) is SparseMatrix else (MULTIPLY_FROM_LEFT, x, a)
    is_plain = out is None and memory_limit is None and options is DEFAULTS
    if type(reduce) is not str or reduce != "sum":
        _operation_for((is_sparse(a), is_sparse(x)), {"reduce": reduce})  # which refuses what it cannot reduce
    elif memory_limit is None:
        result = repeated(operation, matrix, dense, out, alpha, beta, options)
        if result is not None or (is_plain and (result := foreign_product(a, x, alpha, beta)) is not None):
            return result
    is_unscaled = type(alpha) is type(beta) is int and (alpha, beta) == (1, 0)
    if is_plain and is_unscaled and (result := _fast_product(a, x, reduce)) is not None:
        return result
    return _call_for(a, x, reduce, out, alpha, beta, memory_limit, options, copy=False).run()


@differentiable
def matmul(left: Any, right: Any) -> Any:
    """The operator @ comes here when it finds no fast call."""
    result = _fast_product(left, right, "sum")
    return _call_for(left, right, "sum", None, 1, 0, None, DEFAULTS, copy=False).run() if result is None else result
