"""The commonest single calls, where two plain matrices give a new one. Each gives None for any other call.

Their kernels read the matrices' own values and do not outlast the call, so they need no `Computation`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from plait._backends.native.sparse_results.sums import merge
from plait._backends.threads.payoff import are_loaded
from plait._backends.threads.sparse_product import SparseProduct, sparse_product_instances
from plait._backends.threads.sum import Sum, sum_instances
from plait._errors import OutOfMemoryError
from plait._execution.choice import kernel_for
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._problems.sparse_results import ProductProblem, SparseResultProblem, SumProblem
from plait._runtime.arrays import Array
from plait._runtime.numbers.halves import is_half
from plait._runtime.numbers.scalars import is_plain_real
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.sparse_results.call import SparseResultCall

_DOING = "an operation that gives a sparse matrix"
_HOST, _MOST_TERMS = Place(), 1 << 22


def fast_sum(left: Any, right: Any, alpha: Any, beta: Any) -> SparseMatrix | None:
    """Gives a sum under the default options. On a GPU, one launch finds its pattern and values together."""
    if not is_plain_real(alpha) or not is_plain_real(beta) or not (storages := _plain_storages(left, right)):
        return None
    a, b = storages
    a_scale, b_scale = left._view.scale, right._view.scale
    if a.pattern.shape != b.pattern.shape or a_scale.imag or b_scale.imag:
        return None
    scalars = float(alpha * a_scale.real), float(beta * b_scale.real)
    if not a.gpu:
        problem = SumProblem(_HOST, a.dtype, False, a.pattern, b.pattern)
        return _on_threads(Sum, problem, a, b, *scalars) if are_loaded(sum_instances(problem)) else None
    if a.pattern is b.pattern:
        return None
    place = Place(a.gpu, a.gpu.current_stream())

    def compute() -> tuple[Pattern, Array]:
        return merge(place, a.pattern, b.pattern, a.dtype, (a.values, b.values, *scalars), False)

    try:
        return _on_gpu(place, a, b, compute, queued=False)
    except OutOfMemoryError:
        return None  # another back end may need less


def fast_product(left: Any, right: Any) -> SparseMatrix | None:
    """Gives an unscaled product on the host under the default options, if it is too small to need a refusal."""
    if not (storages := _plain_storages(left, right)) or (left._view.scale, right._view.scale) != (1, 1):
        return None
    a, b = storages
    if a.gpu or a.pattern.shape[1] != b.pattern.shape[0] or a.nnz * b.pattern.longest_row > _MOST_TERMS:
        return None
    problem = ProductProblem(_HOST, a.dtype, False, a.pattern, b.pattern, None)
    return _on_threads(SparseProduct, problem, a, b, 1, 0) if are_loaded(sparse_product_instances(problem)) else None


def fast_call(call: SparseResultCall) -> SparseMatrix | None:
    """Gives the result of any operation on two matrices."""
    place, dtype, options = call.place, call.dtype, call.options
    gpu, stream = place.gpu, place.stream
    if call.out is not None or call.dense or place.allocator or [view.scale for view in call.views] != [1, 1]:
        return None
    if not (storages := _plain_storages(*call.matrices)) or storages[0].gpu is not gpu or storages[0].dtype != dtype:
        return None
    a, b = storages

    def choose() -> Any:
        problem = call.operation.problem(call, [a.pattern, b.pattern], False)
        return kernel_for(problem, options.backend, tune=False, deterministic=options.deterministic)[0]

    if not gpu:  # new values replace the old array, so no lock is needed
        with place.allocating(_DOING):
            values = (kernel := choose()).run([a.values, b.values], None, call.alpha, call.beta)
            return _wrapped(Storage(place, kernel.pattern, values.astype(dtype, copy=False)), a, b)

    def compute() -> tuple[Pattern, Array]:
        kernel = choose()
        values = place.result(kernel.pattern.nnz, dtype)
        if len(values):
            addresses = gpu.address(a.values), gpu.address(b.values), gpu.address(values)
            kernel.run(addresses, [(dtype.itemsize, 0)] * 3, call.alpha, call.beta, stream)
            if stream:  # or its memory is reused in the order of the default stream
                gpu.hold_until_done(kernel, stream)
        return kernel.pattern, values

    return _on_gpu(place, a, b, compute, queued=True)


def _plain_storages(left: Any, right: Any) -> tuple[Storage, Storage] | None:
    """Gives both matrices' storages if one kernel can read their values as they are, but for their scales."""
    if type(left) is not SparseMatrix or type(right) is not SparseMatrix:
        return None
    a, b = left._view.storage, right._view.storage
    for view in left._view, right._view:
        if view.transposed or view.conjugated or view.parts or view.storage.changes_externally or view.dtype != a.dtype:
            return None
    return (a, b) if a.gpu is b.gpu and a.dtype == b.dtype and not is_half(a.dtype) else None


def _on_threads(
    build: Callable[[Any], Any], problem: SparseResultProblem, a: Storage, b: Storage, alpha: Any, beta: Any
) -> SparseMatrix | None:
    """Runs a kernel of the threads, which `auto` takes at any size once it is loaded."""
    try:
        values = (kernel := build(problem)).run((a.values, b.values), None, alpha, beta)
    except MemoryError:
        return None  # the general way says why
    return _wrapped(Storage(_HOST, kernel.pattern, values), a, b)


def _on_gpu(
    place: Place, a: Storage, b: Storage, compute: Callable[[], tuple[Pattern, Array]], queued: bool
) -> SparseMatrix:
    first, second = (a.lock, b.lock) if id(a.lock) < id(b.lock) else (b.lock, a.lock)  # as in `locked`
    with first, second, place.allocating(_DOING):
        a.usage.enter(place.stream)
        b.usage.enter(place.stream)
        try:
            pattern, values = compute()
        finally:
            a.usage.leave(place.stream)
            b.usage.leave(place.stream)
        if is_shared := pattern is a.pattern or pattern is b.pattern:
            a.usage.share()
            b.usage.share()
        return _wrapped(Storage(place, pattern, values, queued=queued, shared_pattern=is_shared), a, b)


def _wrapped(result: Storage, a: Storage, b: Storage) -> SparseMatrix:
    result.tensor_kind = a.tensor_kind or b.tensor_kind
    return wrap(result)
