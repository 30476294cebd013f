"""`plait.einsum`: hands over to `dense`, or to `sparse` if an operand is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._planning.plan import Plan, planned_by
from plait._runtime.arrays import NUMPY, known_framework
from plait._runtime.memory import Allocator
from plait._runtime.pytorch_hook import differentiable
from plait._tensor.dense import contract
from plait._tensor.expression import split_arguments
from plait._tensor.keywords import Keywords
from plait._tensor.plan import EinsumPlan
from plait._tensor.progress import Progress


def _has_sparse(operands: Sequence[Any]) -> bool:
    for operand in operands:
        framework = known_framework(type(operand))
        if framework is not NUMPY and (not framework or getattr(operand, "layout", None) is not framework.dense_layout):
            from plait._sparse.requests import is_sparse  # which dense work need not import

            if is_sparse(operand):
                return True
    return False


def _plan(*, arguments: Sequence[Any], tune: bool, mutable: bool, constants: Any = None, **keywords: Any) -> Plan:
    subscripts, operands = split_arguments(arguments)
    if not _has_sparse(operands):
        return EinsumPlan(subscripts, operands, Keywords(**keywords), tune, constants)
    from plait._tensor.sparse.plan import SparseEinsumPlan

    return SparseEinsumPlan(subscripts, operands, Keywords(**keywords), tune, mutable, constants)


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
    run = contract
    if _has_sparse(operands):
        from plait._tensor.sparse.call import contract as run
    keywords = Keywords(
        out, alpha, beta, optimize, memory_limit, progress, backend, device, devices, stream, allocator, deterministic
    )
    return run(subscripts, operands, keywords)
