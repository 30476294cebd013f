"""`plait.sampled_multiply`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import Backward, Spec
from plait._core.options import DEFAULTS, Options, checked_options
from plait._errors import InvalidValueError
from plait._execution.batches import fast_call
from plait._execution.batches.call import BatchCall
from plait._execution.batches.task import COLUMNS, ROWS, BatchOperation, Task, broadcast, check_leading_axes
from plait._execution.call import Call
from plait._execution.operands import as_matrices, require_sparse
from plait._execution.public import public
from plait._execution.sampled_values import Sampler
from plait._execution.sparse_results.call import SparseResultCall, SparseResultOperation
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import signature_and_address
from plait._matrix.siblings import Family
from plait._ops.multiply import adjoint_of, multiply
from plait._problems.batches import BatchSampledProblem
from plait._problems.layouts import DenseLayout, layout_of, shape_of
from plait._problems.sparse_results import SampledProblem
from plait._runtime.arrays import Dense, describe
from plait._runtime.memory import Allocator
from plait._runtime.numbers.halves import FLOAT32
from plait._runtime.numbers.sparse_types import sampled_dtype
from plait._runtime.places import Place


def sampled_result(operands: Sequence[Any], axes: int) -> Spec:
    """The axes before the dense operands' last `axes` are leading ones."""
    s, u, v = operands
    shape = broadcast(s.shape[:-2], u.shape[:-axes], v.shape[:-axes]) + s.shape[-2:]
    return Spec(shape, sampled_dtype(s.dtype, u.dtype, v.dtype), is_sparse=True)


class Sampled(SparseResultOperation, BatchOperation):
    """alpha U V + beta C, at the entries of S"""

    dense_names, pattern_only = ("U", "V"), (0,)

    def check(self, operands: Sequence[Any]) -> None:
        s, u, v = [each.shape for each in operands]
        if len(u) < 2 or len(v) < 2 or u[-1] != v[-2] or (u[-2], v[-1]) != s[-2:]:
            is_swapped = len(u) > 1 and (u[-2], *v[-2:]) == (*s[-2:], u[-1])
            advice = f"; pass V.{'T' if len(v) == 2 else 'mT'}" if is_swapped else ""
            raise InvalidValueError(
                f"a matrix of shape {s} samples U @ V for U of shape ({s[-2]}, k) and V of shape "
                f"(k, {s[-1]}), but U has shape {u} and V has shape {v}{advice}"
            )
        if u[:-2] != v[:-2] or len(s) > 2:
            check_leading_axes(S=s[:-2], U=u[:-2], V=v[:-2])

    def result(self, operands: Sequence[Any]) -> Spec:
        return sampled_result(operands, 2)

    def task(self, operands: Sequence[Any]) -> Task:
        return Task(BatchSampledProblem, operands[0]._any_view, (ROWS, COLUMNS), width=operands[1].shape[-1])

    def formula(self, *matrices: str) -> str:
        return f"U @ V at the entries of {matrices[0]}"

    def problem(self, call: SparseResultCall, patterns: list[Pattern], planned: bool) -> SampledProblem:
        operands, pattern = (call.dense["U"], call.dense["V"].transposed()), patterns[0].for_a_result(call.place)
        u, w = map(_layout, operands)
        return SampledProblem(
            call.place, call.dtype, planned, pattern, u, w, call.options.deterministic, title=call.title
        )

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


def _layout(operand: Dense) -> DenseLayout:
    return DenseLayout(shape_of(operand), operand.dtype, layout_of(operand))


def _call_for(s: Any, u: Any, v: Any, out: Any, alpha: Any, beta: Any, options: Options, copy: bool) -> Call:
    require_sparse("sampled_multiply", S=s)
    first, second = describe(u, "U"), describe(v, "V")
    (matrix,) = as_matrices([s], {"U": first, "V": second}, options, copy)
    has_batch = matrix.ndim > 2 or len(first.shape) > 2 or len(second.shape) > 2
    return (BatchCall if has_batch else SparseResultCall)(SAMPLED, (matrix, first, second), out, alpha, beta, options)


@public(lambda are_sparse, options: SAMPLED, _call_for)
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
    """alpha * u @ v + beta * out, at the stored positions of `s`, whose values play no part.

    Leading axes broadcast as in `matmul`, and give a batch.
    """
    options = checked_options(SPARSE_BACKENDS, backend, device, stream, allocator, deterministic)
    is_plain = options is DEFAULTS and out is None and type(alpha) is type(beta) is int and (alpha, beta) == (1, 0)
    if is_plain and (found := fast_call.sampled_product(s, u, v)):
        return fast_call.batch_of(*found)
    return _call_for(s, u, v, out, alpha, beta, options, copy=False).run()


def sampled_values(family: Family, name: Hashable, entries: Callable[[], Pattern], u: Any, w: Any, options: Any) -> Any:
    """Gives u @ w.T at `entries()` by a fast call, or None if it can have none. A vector counts as a column.

    `name` tells these entries from the others whose fast calls the family keeps. `options` have been checked.
    """
    (of_u, u_address), (of_w, w_address) = signature_and_address(u), signature_and_address(w)
    if not u_address or not w_address or "device" in options or "allocator" in options:
        return None
    backend, deterministic = options.get("backend", "auto"), bool(options.get("deterministic"))
    sampler: Any = family.samplers.get(key := (name, of_u, of_w, backend, deterministic))
    if not sampler:
        first, second, gpu = describe(u, "U"), describe(w, "V"), family.gpu
        if not Sampler.can_take(gpu.index, first, second) or not (pattern := entries()).nnz:
            return None
        place, dtype = Place.on(gpu.index, first), sampled_dtype(FLOAT32, first.dtype, second.dtype)
        gpu.refuse_capture(place.stream, "a backward pass")
        layouts, title = (_layout(first), _layout(second)), f"the gradient of {pattern.nnz} values"
        problem = SampledProblem(place, dtype, False, pattern, *layouts, deterministic, title=title)
        if (sampler := Sampler(problem, first, second, backend)).is_worth_keeping:
            family.samplers.put(key, sampler)
    return sampler(u_address, w_address)
