"""`plait.einsum`: hands over to `dense`, or to `blocks` or `sparse` if an operand is of that kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from plait._blocks.tensor import BlockTensor
from plait._core.plan import LocalPlan, Plan, planned_by
from plait._core.progress import Progress
from plait._einsum.dense.prepared import PreparedContraction
from plait._einsum.dense.single.call import contract
from plait._einsum.parse.expression import split_arguments
from plait._einsum.parse.keywords import Keywords
from plait._runtime.arrays import NUMPY, known_framework
from plait._runtime.hook import differentiable
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import kept_by_plan


@cache
def _sparse() -> Any:
    from plait._einsum.sparse import single  # which dense work need not import

    return single


@cache
def _blocks() -> Any:
    from plait._einsum.blocks import single

    return single


def _contractor(operands: Sequence[Any]) -> Callable[..., Any]:
    """Gives the function that makes a single call on operands of these kinds."""
    found = contract
    for operand in operands:
        framework = known_framework(type(operand))
        if framework is NUMPY or (framework and getattr(operand, "layout", None) is framework.dense_layout):
            continue
        if isinstance(operand, BlockTensor):
            return _blocks().contract
        if found is contract and _sparse().is_sparse(operand):
            found = _sparse().contract
    return found


def _plan(*, arguments: Sequence[Any], tune: bool, mutable: bool, constants: Any = None, **keywords: Any) -> Plan:
    subscripts, operands = split_arguments(arguments)
    given = Keywords(**keywords)
    if any(isinstance(each, BlockTensor) for each in operands):
        from plait._einsum.blocks.prepared import PreparedBlockContraction

        blocks = PreparedBlockContraction(subscripts, operands, given, tune, constants)
        return LocalPlan(blocks, given.alpha, given.beta, given.stream)
    if _contractor(operands) is contract:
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
    """alpha * numpy.einsum(*arguments) + beta * out, on arrays, sparse matrices and block tensors.

    The result is a new array of the operands' kind. It is a `SparseMatrix` if it has two indices, and either a sparse
    operand has both or all operands are sparse. It is a `BlockTensor` if one of its indices has sectors.
    Given `out`, it goes there; `out` is not read when beta is 0, and may overlap an operand.

    `optimize` is "auto", a name or an optimizer of opt_einsum's, or a path. `memory_limit`
    bounds the intermediates, in bytes, by slicing; it defaults to what is free. `progress` is True for a bar, or a
    function of (task, done, total). `devices` lists the GPUs over which backend="cutensormg" spreads the work.
    """
    subscripts, operands = split_arguments(arguments)
    keywords = Keywords(
        out, alpha, beta, optimize, memory_limit, progress, backend, device, devices, stream, allocator, deterministic
    )
    return _contractor(operands)(subscripts, operands, keywords)
