"""`plait.add`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward
from plait._core.options import DEFAULTS, Options, checked_options
from plait._errors import InvalidValueError
from plait._execution.call import Call
from plait._execution.operands import as_matrices, require_sparse
from plait._execution.public import public
from plait._execution.sparse_results.call import SparseResultCall, SparseResultOperation
from plait._execution.sparse_results.fast_call import fast_sum
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import (
    SumProblem,
)
from plait._runtime.memory import Allocator
from plait._runtime.numbers.sparse_types import sum_dtype


class Add(SparseResultOperation):
    """alpha A + beta B"""

    beta_scales_out = False

    def check(self, operands: Sequence[Any]) -> None:
        a, b = operands
        if a.shape != b.shape:
            advice = "; is one of them transposed?" if a.shape == b.shape[::-1] else ""
            raise InvalidValueError(f"a matrix of shape {a.shape} and one of shape {b.shape} cannot be added{advice}")

    def formula(self, *matrices: str) -> str:
        return " + ".join(matrices)

    def problem(self, call: SparseResultCall, patterns: list[Pattern], planned: bool) -> SumProblem:
        (a, b), deterministic = patterns, call.options.deterministic
        return SumProblem(call.place, sum_dtype(call.dtype), planned, a, b, deterministic, title=call.title)

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [False, False]

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return [
            own and backward.of_contraction(place, (0, 1), [(gradient, (0, 1))]) for place, own in enumerate(wanted)
        ]


ADD = Add()


def _call_for(a: Any, b: Any, out: Any, alpha: Any, beta: Any, options: Options, copy: bool) -> Call:
    require_sparse("add", A=a, B=b)
    return SparseResultCall(ADD, as_matrices([a, b], {}, options, copy), out, alpha, beta, options)


@public(lambda are_sparse, options: ADD, _call_for)
def add(
    a: Any,
    b: Any,
    /,
    *,
    out: SparseMatrix | None = None,
    alpha: Any = 1,
    beta: Any = 1,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> SparseMatrix:
    """alpha * a + beta * b, on the union of the two patterns, whatever cancels."""
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    if out is None and options is DEFAULTS and (result := fast_sum(a, b, alpha, beta)) is not None:
        return result
    return _call_for(a, b, out, alpha, beta, options, copy=False).run()
