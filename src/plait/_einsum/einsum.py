"""`plait.einsum`: hands over to `dense`, or to `sparse` if an operand is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from plait._core.plan import LocalPlan, Plan, planned_by
from plait._core.progress import Progress
from plait._einsum.dense.prepared import PreparedContraction
from plait._einsum.dense.single.call import contract
from plait._einsum.parse.expression import split_arguments
from plait._einsum.parse.keywords import Keywords
from plait._runtime.arrays import NUMPY, known_framework
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import kept_by_plan
from plait._runtime.pytorch.hook import differentiable


@cache
def _sparse() -> Any:
    from plait._einsum.sparse import single  # which dense work need not import

    return single


def _has_sparse(operands: Sequence[Any]) -> bool:
    for operand in operands:
        framework = known_framework(type(operand))
        is_dense = framework is NUMPY or (framework and getattr(operand, "layout", None) is framework.dense_layout)
        if not is_dense and _sparse().is_sparse(operand):
            return True
    return False


def _plan(*, arguments: Sequence[Any], tune: bool, mutable: bool, constants: Any = None, **keywords: Any) -> Plan:
    subscripts, operands = split_arguments(arguments)
    given = Keywords(**keywords)
    if not _has_sparse(operands):
        dense = PreparedContraction(subscripts, operands, given, tune, constants)
        return LocalPlan(dense, given.alpha, given.beta, given.stream)
    from plait._einsum.sparse.prepared import PreparedSparseContraction

    sparse = PreparedSparseContraction(subscripts, operands, given, tune=tune, mutable=mutable, constants=constants)
    return LocalPlan(sparse, kept_by_plan(given.alpha), kept_by_plan(given.beta), given.stream)


@planned_by(_plan, options=["constants"])
@differentiable
def einsum(
    *arguments: Any,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    optimize: Any = "auto",
    memory_limit: int | None = None,
    progress: Progress = False,
    backend: str = "auto",
    device: Any = None,
    devices: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> Any:
    """alpha * numpy.einsum(*arguments) + beta * out, on sparse matrices and arrays of NumPy, CuPy, PyTorch or JAX.

    The result is a new array of the operands' kind. It is a `SparseMatrix` if it has two indices, and either a sparse
    operand has both or all operands are sparse. Given `out`, it goes there; `out` is not read when beta is 0, and
    may overlap an operand. `optimize` is "auto", a name or an optimizer of opt_einsum's, or a path. `memory_limit`
    bounds the intermediates, in bytes, by slicing; it defaults to what is free. `progress` is True for a bar, or a
    function of (task, done, total). `devices` lists the GPUs over which backend="cutensormg" spreads the work.
    """
    subscripts, operands = split_arguments(arguments)
    keywords = Keywords(
        out, alpha, beta, optimize, memory_limit, progress, backend, device, devices, stream, allocator, deterministic
    )
    return (_sparse().contract if _has_sparse(operands) else contract)(subscripts, operands, keywords)
