"""`plait.softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward, Spec
from plait._core.options import DEFAULTS, Options, checked_options
from plait._execution.batches import fast_call
from plait._execution.batches.call import BatchCall
from plait._execution.batches.task import BatchOperation, Task
from plait._execution.call import Call
from plait._execution.operands import as_matrices, require_sparse
from plait._execution.public import InternalOperation, public
from plait._matrix.matrix import SparseMatrix
from plait._ops.multiply import row_sums
from plait._ops.sampled_add import sampled_add
from plait._problems.batches import SoftmaxGradientProblem, SoftmaxProblem
from plait._runtime.memory import Allocator
from plait._runtime.numbers.halves import common_dtype


class Softmax(BatchOperation):
    same_entries, has_scalars, only_real = 0, False, "softmax"

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(operands[0].shape, operands[0].dtype, is_sparse=True)

    def task(self, operands: Sequence[Any]) -> Task:
        return Task(SoftmaxProblem, view := operands[0]._any_view, (view,))

    def needs_result(self, wanted: Sequence[bool]) -> bool:
        return True

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return [backward.of_entries(0, backward.recorded(SOFTMAX_GRADIENT, (result, gradient), backward.options))]


class SoftmaxGradient(InternalOperation):
    """P * (G - the row's sum of P * G), of two plain matrices on one pattern"""

    same_entries = 0

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(operands[0].shape, common_dtype([each.dtype for each in operands]), is_sparse=True)

    def task(self, operands: Sequence[Any]) -> Task:
        views = [each._any_view for each in operands]
        return Task(SoftmaxGradientProblem, views[0], views)

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [True, wanted[0]]

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        p, g = operands

        def row_means(matrix: SparseMatrix) -> Any:
            """Gives each entry the sum over its row of the matrix times P."""
            sums = row_sums(backward, p.with_values(p.values * matrix.values))
            return sampled_add(p, sums, 0 * backward.ones(p.shape[-1], sums), **backward.options).values

        of_p = wanted[0] and gradient.values * (g.values - row_means(g)) - g.values * row_means(gradient)
        return [
            wanted[0] and backward.of_entries(0, p.with_values(of_p)),
            wanted[1] and backward.of_entries(1, backward.recorded(self, (p, gradient), backward.options)),
        ]


SOFTMAX, SOFTMAX_GRADIENT = Softmax(), SoftmaxGradient()


def _call_for(b: Any, out: Any, options: Options, copy: bool) -> Call:
    require_sparse("softmax", B=b)
    return BatchCall(SOFTMAX, as_matrices([b], {}, options, copy), out, 1, 0, options)


@public(lambda are_sparse, options: SOFTMAX, _call_for)
def softmax(
    b: Any,
    /,
    *,
    out: SparseMatrix | None = None,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> SparseMatrix:
    """The softmax over the stored entries of each row, of a matrix or of each in a batch."""
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    if options is DEFAULTS and out is None and (found := fast_call.softmax(b)):
        return fast_call.batch_of(*found)
    return _call_for(b, out, options, copy=False).run()
