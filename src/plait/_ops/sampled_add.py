"""`plait.sampled_add`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward, Spec
from plait._core.options import DEFAULTS, Options, checked_options
from plait._errors import InvalidValueError
from plait._execution.batches import fast_call
from plait._execution.batches.call import BatchCall
from plait._execution.batches.task import VECTOR, BatchOperation, Task, check_leading_axes
from plait._execution.call import Call
from plait._execution.operands import as_matrices, require_sparse
from plait._execution.public import public
from plait._matrix.matrix import SparseMatrix
from plait._ops.multiply import row_sums
from plait._ops.sampled import sampled_result
from plait._problems.batches import SampledAddProblem
from plait._runtime.arrays import describe
from plait._runtime.memory import Allocator


class SampledAdd(BatchOperation):
    dense_names, pattern_only, has_scalars = ("u", "v"), (0,), False

    def check(self, operands: Sequence[Any]) -> None:
        s, u, v = [each.shape for each in operands]
        if u[-1:] + v[-1:] != s[-2:]:
            advice = "; for arrays of nodes x heads, pass u.T and v.T" if u[:1] + v[:1] == s[-2:] else ""
            raise InvalidValueError(
                f"a matrix of shape {s} samples u[..., i] + v[..., j] for u of shape (..., {s[-2]}) and v of shape "
                f"(..., {s[-1]}), but u has shape {u} and v has shape {v}{advice}"
            )
        check_leading_axes(S=s[:-2], u=u[:-1], v=v[:-1])

    def result(self, operands: Sequence[Any]) -> Spec:
        return sampled_result(operands, 1)

    def task(self, operands: Sequence[Any]) -> Task:
        return Task(SampledAddProblem, operands[0]._any_view, (VECTOR, VECTOR))

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [False] * 3

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return [None, wanted[1] and row_sums(backward, gradient), wanted[2] and row_sums(backward, gradient.T)]


SAMPLED_ADD = SampledAdd()


def _call_for(s: Any, u: Any, v: Any, out: Any, options: Options, copy: bool) -> Call:
    require_sparse("sampled_add", S=s)
    first, second = describe(u, "u"), describe(v, "v")
    (matrix,) = as_matrices([s], {"u": first, "v": second}, options, copy)
    return BatchCall(SAMPLED_ADD, (matrix, first, second), out, 1, 0, options)


@public(lambda are_sparse, options: SAMPLED_ADD, _call_for)
def sampled_add(
    s: Any,
    u: Any,
    v: Any,
    /,
    *,
    out: SparseMatrix | None = None,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> SparseMatrix:
    """u[..., i] + v[..., j] at each stored position (i, j) of `s`, whose values play no part."""
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    if options is DEFAULTS and out is None and (found := fast_call.sampled_sum(s, u, v)):
        return fast_call.batch_of(*found)
    return _call_for(s, u, v, out, options, copy=False).run()
