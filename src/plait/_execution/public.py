"""Makes a function one of the public operations, which `plait.plan`, autograd and the compiler all take."""

from collections.abc import Callable
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.operation import PUBLIC, OperationFor, Public
from plait._core.options import DEFAULTS, checked_options
from plait._core.plan import Function, LocalPlan, Plan, planned_by
from plait._execution.batches.call import BatchCall
from plait._execution.batches.task import BatchOperation
from plait._execution.call import Call
from plait._execution.operands import dense_out
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import describe
from plait._runtime.hook import differentiable
from plait._runtime.numbers.scalars import kept_by_plan


class InternalOperation(BatchOperation):
    """Such an operation is a step of a gradient, and so is called through `Backward.recorded`."""

    def __call__(self, *operands: Any, out: Any = None, **options: Any) -> Any:
        checked = DEFAULTS._replace(**options) if options else DEFAULTS  # the forward call has checked them
        described = [each if isinstance(each, SparseMatrix) else describe(each, "a gradient") for each in operands]
        return BatchCall(self, described, dense_out(out), 1, 0, checked).run()


def public(operation_for: OperationFor, call_for: Callable[..., Call]) -> Callable[[Function], Function]:
    """`call_for` takes the function's own arguments by name, its common ones as `options`, and `copy`."""

    def make_plan(*, tune: bool, mutable: bool, **arguments: Any) -> Plan:
        names = "backend", "device", "stream", "allocator", "deterministic"
        options = checked_options(SPARSE_BACKENDS, *(arguments.pop(name) for name in names))
        prepared = call_for(**arguments, options=options, copy=True).prepare(
            tune and not options.deterministic, mutable
        )
        beta = kept_by_plan(arguments["beta"]) if "beta" in arguments else None
        return LocalPlan(prepared, kept_by_plan(arguments.get("alpha", 1)), beta, options.stream_owner)

    def decorate(function: Any) -> Any:
        function = differentiable(function)
        PUBLIC[function.__name__] = Public(function, operation_for)
        return planned_by(make_plan)(function)

    return decorate
