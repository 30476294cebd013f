"""`plait.sampled_multiply`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.cache import BoundedCache
from plait._core.operation import Backward, Spec
from plait._core.options import Options, checked_options
from plait._errors import InvalidValueError
from plait._execution.operands import as_matrices, require_sparse
from plait._execution.public import public
from plait._execution.sampled_values import Sampler
from plait._execution.sparse_results.call import SparseResultCall, SparseResultOperation
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import signature_and_address
from plait._ops.multiply import adjoint_of, multiply
from plait._problems.layouts import DenseLayout, layout_of
from plait._problems.sparse_results import SampledProblem
from plait._runtime.arrays import describe
from plait._runtime.memory import Allocator
from plait._runtime.numbers.sparse_types import sampled_dtype


class Sampled(SparseResultOperation):
    """alpha U V + beta C, at the entries of S"""

    dense_names, pattern_only = ("U", "V"), (0,)

    def check(self, operands: Sequence[Any]) -> None:
        s, u, v = (each.shape for each in operands)
        if len(u) != 2 or len(v) != 2 or u[1] != v[0] or (u[0], v[1]) != s:
            advice = "; pass V.T" if len(u) == 2 and (u[0], v) == (s[0], (s[1], u[1])) else ""
            raise InvalidValueError(
                f"a matrix of shape {s} samples U @ V for U of shape ({s[0]}, k) and V of shape "
                f"(k, {s[1]}), but U has shape {u} and V has shape {v}{advice}"
            )

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(operands[0].shape, sampled_dtype(*(each.dtype for each in operands)), is_sparse=True)

    def formula(self, *matrices: str) -> str:
        return f"U @ V at the entries of {matrices[0]}"

    def problem(self, call: SparseResultCall, patterns: list[Pattern], planned: bool) -> SampledProblem:
        operands = call.dense["U"], call.dense["V"].transposed()
        u, w = (DenseLayout((each.shape[0], each.shape[1]), each.dtype, layout_of(each)) for each in operands)
        pattern, deterministic = patterns[0].for_a_result(call.place), call.options.deterministic
        return SampledProblem(call.place, call.dtype, planned, pattern, u, w, deterministic, title=call.title)

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        _, u, v = operands
        return [
            None,
            wanted[1] and multiply(gradient, adjoint_of(v), **backward.options),
            wanted[2] and multiply(adjoint_of(u), gradient, **backward.options),
        ]


SAMPLED = Sampled()


def _call_for(
    s: Any, u: Any, v: Any, out: Any, alpha: Any, beta: Any, options: Options, copy: bool
) -> SparseResultCall:
    require_sparse("sampled_multiply", S=s)
    first, second = describe(u, "U"), describe(v, "V")
    (matrix,) = as_matrices([s], {"U": first, "V": second}, options, copy)
    return SparseResultCall(SAMPLED, (matrix, first, second), out, alpha, beta, options)


@public(lambda are_sparse: SAMPLED, _call_for)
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
    return _call_for(s, u, v, out, alpha, beta, options, copy=False).run()


def sampled_values(
    kept: BoundedCache[Sampler], name: Hashable, mask: Callable[[], SparseMatrix], u: Any, v: Any, options: Any
) -> Any:
    """Gives the values of `sampled_multiply(mask(), u, v, **options)` by a fast call, or None if it can have none.

    `name` tells this mask from the others whose fast calls are `kept` there.
    """
    (of_u, u_address), (of_v, v_address) = signature_and_address(u), signature_and_address(v)
    if not u_address or not v_address or options.get("device") is not None or options.get("allocator"):
        return None
    backend, deterministic = options.get("backend", "auto"), bool(options.get("deterministic"))
    if not (sampler := kept.get(key := (name, of_u, of_v, backend, deterministic))):
        checked = checked_options(SPARSE_BACKENDS, backend, None, None, None, deterministic)
        if not Sampler.can_take(call := _call_for(mask(), u, v, None, 1, 0, checked, copy=False)):
            return None
        if (sampler := Sampler(call)).is_worth_keeping:
            kept.put(key, sampler)
    return sampler(u_address, v_address)
