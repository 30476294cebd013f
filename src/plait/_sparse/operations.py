"""The public operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from plait._planning.options import DEFAULTS, checked_options
from plait._planning.plan import Plan, planned_by
from plait._runtime.memory import Allocator
from plait._runtime.pytorch_hook import differentiable
from plait._sparse import requests
from plait._sparse.backends import SPARSE_BACKENDS
from plait._sparse.matrix import SparseMatrix
from plait._sparse.requests import Request


def _planner(request_for: Callable[..., Request]) -> Callable[..., Plan]:
    def make_plan(*, tune: bool, mutable: bool, **arguments: Any) -> Plan:
        names = "backend", "device", "stream", "allocator", "deterministic"
        options = checked_options(SPARSE_BACKENDS, *(arguments.pop(name) for name in names))
        request = request_for(**arguments, options=options, copy=True)
        return request.plan(arguments["alpha"], arguments.get("beta", 0), tune, mutable)

    return make_plan


@planned_by(_planner(requests.for_multiply))
@differentiable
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
    return requests.for_multiply(a, x, out, alpha, beta, memory_limit, options, copy=False).run()


@planned_by(_planner(requests.for_solve))
@differentiable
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

    `b` is a vector, or has a right-hand side in each column. `out` may be `b`.
    """
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    return requests.for_solve(a, b, out, alpha, options, copy=False).run()


@planned_by(_planner(requests.for_sample))
@differentiable
def sampled_multiply(
    s: Any,
    u: Any,
    v: Any,
    /,
    *,
    out: SparseMatrix | None = None,
    alpha: Any = 1,
    beta: Any = 0,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> SparseMatrix:
    """alpha * u @ v + beta * out, at the stored positions of `s`, whose values play no part."""
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    return requests.for_sample(s, u, v, out, alpha, beta, options, copy=False).run()


@planned_by(_planner(requests.for_add))
@differentiable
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
    return requests.for_add(a, b, out, alpha, beta, options, copy=False).run()


@differentiable
def matmul(left: Any, right: Any) -> Any:
    """The operator @. A call with no options leaves a shortcut for the next."""
    return requests.for_multiply(left, right, None, 1, 0, None, DEFAULTS, copy=False).run()
