"""The fast calls on batches, and of a matrix's first products. Each gives None for the general way.

Python's steps set the time of training on a small graph, or on a new one at each step, which repays no preparation.
"""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

from plait._execution.batches.fast_kernels import FastKernels
from plait._execution.batches.forms import Extent, FastTask
from plait._execution.batches.task import COLUMNS, ROWS, VECTOR
from plait._matrix.external import BatchStorage
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.storage import Storage
from plait._problems.batches import BatchProductProblem, BatchSampledProblem, SampledAddProblem, SoftmaxProblem
from plait._runtime.arrays import StreamFramework, framework_of, known_framework

Found: TypeAlias = tuple[FastKernels, Any]  # with the result, or its values

# In entries times columns. Up to the first, a prepared kernel would save less than its gradient's Python costs. Up to
# the second, it would not repay its preparation within the first calls.
NEVER_PREPARED, MOST_UNPREPARED, FIRST_CALLS = 1 << 26, 1 << 29, 16

VALUES, BY_ROWS, BY_COLUMNS = (VECTOR, Extent.ENTRIES), (ROWS, Extent.ROWS), (ROWS, Extent.COLUMNS)
_SAMPLED = FastTask(BatchSampledProblem, "", (BY_ROWS, (COLUMNS, Extent.COLUMNS)), VALUES, is_sampled=True)
_SAMPLED_SUM = FastTask(
    SampledAddProblem, "", ((VECTOR, Extent.ROWS), (VECTOR, Extent.COLUMNS)), VALUES, is_sampled=True
)
_SOFTMAX = FastTask(SoftmaxProblem, "", (VALUES,), VALUES)


@cache
def product_task(variant: str, transposed: bool) -> FastTask:
    x, result = (BY_ROWS, BY_COLUMNS) if transposed else (BY_COLUMNS, BY_ROWS)
    return FastTask(BatchProductProblem, variant, (VALUES, x), result, transposed and variant != "scatter")


def _kernels_for(matrix: Any, like: Any) -> FastKernels | None:
    """Takes an unscaled matrix, maybe transposed. The results are of the library of `like`."""
    if type(matrix) is not SparseMatrix:
        return None
    view = matrix._any_view
    storage = view.storage
    if not (gpu := storage.gpu) or view.parts or view.scale != 1 or view.dtype != storage.dtype or not storage.nnz:
        return None
    framework = known_framework(type(like)) or framework_of(like)
    if not isinstance(framework, StreamFramework) or not getattr(like, "is_cuda", True) or _is_nested(like):
        return None
    return None if framework.current_stream(gpu) or not gpu.is_current() else FastKernels(framework, gpu, storage)


def _is_nested(array: Any) -> bool:
    """Such a tensor has not even a shape."""
    return getattr(array, "is_nested", False)


def _values(storage: Storage, kernels: FastKernels) -> Any:
    """Gives the array that the matrix reads, or None if it is on another library's stream, or no longer fits."""
    if not (external := storage.external_values):
        return storage.values
    if not storage.batch:
        storage.check_external_values()
    is_alike = type(external.framework) is type(kernels.framework)
    return external.source if is_alike and external.source.shape == external.shape else None


def product(matrix: Any, x: Any, reduce: str = "sum", is_recorded: bool = False) -> Found | None:
    if getattr(x, "ndim", 0) in (0, 1) or not (kernels := _kernels_for(matrix, x)):
        return None
    view = matrix._any_view
    if is_recorded and x.ndim > 2 and not view.storage.batch and matrix.requires_grad:
        return None  # the general way sums the values' gradient over the members at once, in less memory
    if x.ndim == 2 and not view.storage.batch and reduce == "sum":
        plans, work = matrix._plans.shared or matrix._plans, view.storage.nnz * x.shape[1]
        plans.first_calls += 1
        if work > (MOST_UNPREPARED if plans.first_calls <= FIRST_CALLS else NEVER_PREPARED * is_recorded):
            return None
    result = kernels.run(product_task(reduce, view.transposed), _values(view.storage, kernels), x)
    return None if result is None else (kernels, result)


def _on_own_pattern(matrix: Any, like: Any) -> FastKernels | None:
    kernels = _kernels_for(matrix, like)
    return kernels if kernels and not matrix._any_view.transposed and not kernels.pattern.is_lent else None


def _sampled(task: FastTask, axes: int, s: Any, u: Any, v: Any, is_recorded: bool) -> Found | None:
    """Unless it has a gradient, one matrix must get values of its own, which is the general way."""
    kernels = _on_own_pattern(s, u)
    if not kernels or type(framework_of(v)) is not type(kernels.framework) or _is_nested(v):
        return None
    storage, batch = s._any_view.storage, u.shape[:-axes] or v.shape[:-axes]
    if not (batch or is_recorded) or storage.batch not in ((), batch) or storage.dtype.kind == "c":
        return None
    kernels.share_pattern(storage)
    values = kernels.run(task, u, v)
    return None if values is None else (kernels, values)


def sampled_product(s: Any, u: Any, v: Any, is_recorded: bool = False) -> Found | None:
    return _sampled(_SAMPLED, 2, s, u, v, is_recorded)


def sampled_sum(s: Any, u: Any, v: Any, is_recorded: bool = False) -> Found | None:
    return _sampled(_SAMPLED_SUM, 1, s, u, v, is_recorded)


def softmax(b: Any, is_recorded: bool = False) -> Found | None:
    if type(b) is not SparseMatrix or not (is_recorded or b._any_view.storage.batch):
        return None
    storage = b._any_view.storage
    if storage.tensor_kind and storage.tensor is None:  # the result would not be JAX's
        return None
    if not storage.external_values or not (kernels := _on_own_pattern(b, storage.external_values.source)):
        return None
    kernels.share_pattern(storage)
    values = kernels.run(_SOFTMAX, _values(storage, kernels))
    return None if values is None else (kernels, values)


def batch_of(kernels: FastKernels, values: Any) -> SparseMatrix:
    """Gives the result whose values they have just computed."""
    storage = BatchStorage(kernels.pattern, kernels.described(values), None, kernels.family)
    storage.is_result = True
    return wrap(storage)
