"""The commonest single call on a GPU: plain matrices give a new one. Nothing outlasts it, so it keeps no order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._execution.choice import kernel_for
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.storage import Storage
from plait._runtime.numbers.halves import is_half

if TYPE_CHECKING:
    from plait._execution.sparse_results.call import SparseResultCall


def fast_call(call: SparseResultCall) -> SparseMatrix | None:
    """Gives the result if the kernel can read two matrices' values as they are, and otherwise None."""
    place, dtype, options = call.place, call.dtype, call.options
    gpu, stream = place.gpu, place.stream
    if not gpu or call.out or call.dense or place.allocator or len(call.views) != 2 or is_half(dtype):
        return None
    for view in call.views:
        if not view.is_plain or view.dtype != dtype or view.storage.gpu is not gpu or view.storage.changes_externally:
            return None
    a, b = call.views[0].storage, call.views[1].storage
    first, second = (a.lock, b.lock) if id(a.lock) < id(b.lock) else (b.lock, a.lock)  # as in `locked`
    with first, second, place.allocating("an operation that gives a sparse matrix"):
        a.usage.enter(stream)
        b.usage.enter(stream)
        try:
            problem = call.operation.problem(call, [a.pattern, b.pattern], False)
            kernel, _ = kernel_for(problem, options.backend, tune=False, deterministic=options.deterministic)
            pattern = kernel.pattern
            values = place.result(pattern.nnz, dtype)
            if pattern.nnz:
                addresses = gpu.address(a.values), gpu.address(b.values), gpu.address(values)
                kernel.run(addresses, [(dtype.itemsize, 0)] * 3, call.alpha, call.beta, stream)
                if stream:  # or its memory is reused in the order of the default stream
                    gpu.hold_until_done(kernel, stream)
        finally:
            a.usage.leave(stream)
            b.usage.leave(stream)
        if is_shared := pattern is a.pattern or pattern is b.pattern:
            a.usage.share()
            b.usage.share()
        result = Storage(place, pattern, values, queued=True, shared_pattern=is_shared)
    result.tensor_kind = call.tensor_kind
    return wrap(result)
