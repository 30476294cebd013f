"""The node in autograd for a fast call of `_execution/batches`. Its gradients are fast too, unless they need gradients.

Each rule here runs the kernels that its operation's `gradients` would come to, without the matrices in between.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._core.operation import PUBLIC, Operation, Spec
from plait._execution.batches import fast_call
from plait._execution.batches.fast_call import BY_COLUMNS, BY_ROWS, VALUES, Found, product_task
from plait._execution.batches.fast_kernels import FastKernels
from plait._execution.batches.forms import Extent, FastTask
from plait._execution.batches.task import COLUMNS, ROWS, VECTOR
from plait._frameworks.step import Options
from plait._frameworks.torch.autograd import TensorStep
from plait._frameworks.torch.saved_matrix import changed_values, from_values, without_gradients
from plait._frameworks.torch.wrapped import blank, is_transforming
from plait._matrix.derived.selection import keeps_transpose
from plait._matrix.matrix import from_view
from plait._matrix.plan_cache import PlanCache
from plait._matrix.view import View
from plait._problems import batches
from plait._runtime.numbers.halves import FLOAT32
from plait._runtime.pytorch.private import internals

_FIXED, _ONE, _ONES = (VALUES, BY_COLUMNS, BY_ROWS), (VECTOR, Extent.ANY), (ROWS, Extent.ANY)
_OF_VALUES = FastTask(batches.BatchSampledProblem, "", (BY_ROWS, BY_COLUMNS), VALUES, is_sampled=True)
_OF_SOFTMAX = FastTask(batches.SoftmaxGradientProblem, "", (VALUES, VALUES), VALUES)
_TIES = FastTask(batches.ChosenProductProblem, "", (*_FIXED, _ONE, _ONES), BY_ROWS)
_CHOSEN_VALUES = FastTask(batches.ChosenSampledProblem, "", (*_FIXED, BY_ROWS, BY_COLUMNS), VALUES)
_CHOSEN_X = FastTask(batches.ChosenProductProblem, "transposed", (*_FIXED, VALUES, BY_ROWS), BY_COLUMNS, True)
_TIMES_COLUMNS = FastTask(batches.BatchProductProblem, "sum", (VALUES, (COLUMNS, Extent.COLUMNS)), BY_ROWS)


@cache
def _sums_task(variant: str, transposed: bool, of_ones: bool) -> FastTask:
    inputs, result = (_ONE if of_ones else VALUES, _ONE), (VECTOR, Extent(transposed))
    return FastTask(batches.BatchProductProblem, variant, inputs, result, transposed and variant != "scatter")


@lru_cache(64)
def _ones(device: int, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.ones(shape, dtype=dtype, device=device)


def _variant(kernels: FastKernels, transposed: bool, gradient: Tensor, width: int) -> str:
    """A pattern's first transposed products add atomically, since it may not live to repay its transposition."""
    pattern = kernels.pattern
    if not transposed or gradient.dtype is not torch.float32 or keeps_transpose(pattern):
        return "sum"
    pattern.kept["scatters"] = count = pattern.kept.get("scatters", 0) + 1
    return "scatter" if count <= fast_call.FIRST_CALLS and pattern.nnz * width <= fast_call.MOST_UNPREPARED else "sum"


# Each rule takes the kernels, whether the matrix is transposed, the saved arrays, the result's gradient, and which
# gradients are wanted. It gives those, of which any may be None if the kernels decline.


def _of_product(kernels: FastKernels, transposed: bool, saved: Any, gradient: Tensor, wanted: Any) -> list[Any]:
    values, x, _ = saved
    of_values = wanted[0] and kernels.run(_OF_VALUES, *((x, gradient) if transposed else (gradient, x)))
    if not wanted[1]:
        return [of_values, None]
    variant = _variant(kernels, not transposed, gradient, gradient.numel() // gradient.shape[-2])
    return [of_values, kernels.run(product_task(variant, not transposed), values, gradient)]


def _of_mean(kernels: FastKernels, transposed: bool, saved: Any, gradient: Tensor, wanted: Any) -> list[Any]:
    one = _ones(kernels.gpu.index, torch.float32, 1)
    if (lengths := kernels.run(_sums_task("sum", transposed, True), one, one)) is None:
        return [None, None]
    return _of_product(kernels, transposed, saved, gradient / lengths.clamp_(1)[:, None], wanted)


def _of_extreme(kernels: FastKernels, transposed: bool, saved: Any, gradient: Tensor, wanted: Any) -> list[Any]:
    (values, x, _), device = saved, kernels.gpu.index
    ones = _ones(device, torch.float32, 1), _ones(device, torch.float32, 1, x.shape[-1])
    if transposed or (ties := kernels.run(_TIES, *saved, *ones)) is None:
        return [None, None]
    shares = gradient / ties.clamp_(1)
    return [
        wanted[0] and kernels.run(_CHOSEN_VALUES, *saved, shares, x),
        wanted[1] and kernels.run(_CHOSEN_X, *saved, values, shares),
    ]


def _of_sampled(kernels: FastKernels, transposed: bool, saved: Any, gradient: Tensor, wanted: Any) -> list[Any]:
    _, u, v, _ = saved
    task = wanted[2] and product_task(_variant(kernels, True, gradient, u.numel() // u.shape[-2]), True)
    of_v = task and kernels.run(task, gradient, u)
    return [None, wanted[1] and kernels.run(_TIMES_COLUMNS, gradient, v), of_v.mT if isinstance(of_v, Tensor) else of_v]


def _of_sampled_sum(kernels: FastKernels, transposed: bool, saved: Any, gradient: Tensor, wanted: Any) -> list[Any]:
    one = _ones(kernels.gpu.index, gradient.dtype, 1)
    return [
        None,
        wanted[1] and kernels.run(_sums_task("sum", False, False), gradient, one),
        wanted[2] and kernels.run(_sums_task(_variant(kernels, True, gradient, 1), True, False), gradient, one),
    ]


def _of_softmax(kernels: FastKernels, transposed: bool, saved: Any, gradient: Tensor, wanted: Any) -> list[Any]:
    return [kernels.run(_OF_SOFTMAX, saved[-1], gradient)]


class _Kind(NamedTuple):
    name: str  # of the public function
    operands: int
    call: Callable[..., Found | None]
    gradients: Callable[..., list[Any]]
    reduce: str | None = None

    @property
    def options(self) -> Options:
        return {"reduce": self.reduce} if self.reduce else {}

    @property
    def operation(self) -> Operation:
        return PUBLIC[self.name].operation_for((True, False), self.options)


_PRODUCTS = {"sum": _of_product, "mean": _of_mean, "max": _of_extreme, "min": _of_extreme}
_KINDS = {
    **{("multiply", each): _Kind("multiply", 2, fast_call.product, rule, each) for each, rule in _PRODUCTS.items()},
    ("matmul", "sum"): _Kind("multiply", 2, fast_call.product, _of_product, "sum"),
    ("sampled_multiply", "sum"): _Kind("sampled_multiply", 3, fast_call.sampled_product, _of_sampled),
    ("sampled_add", "sum"): _Kind("sampled_add", 3, fast_call.sampled_sum, _of_sampled_sum),
    ("softmax", "sum"): _Kind("softmax", 1, fast_call.softmax, _of_softmax),
}


@cache
def _needed(kind: _Kind, wanted: tuple[bool, ...]) -> list[bool]:
    return [*kind.operation.needs(wanted), kind.operation.needs_result(wanted)]


class _Call(NamedTuple):
    kind: _Kind
    kernels: FastKernels
    transposed: bool
    own: tuple[View, PlanCache, int] | None  # of a matrix whose own values play a part, with their version


class _Fast(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: _Call, found: list[Tensor], *tensors: Tensor | None) -> Tensor:
        """The result is there already."""
        result, needed = found.pop(), _needed(call[0], context.needs_input_grad[2:])
        context.call, context.kinds = call, [None if each is None else (each.shape, each.dtype) for each in tensors]
        context.save_for_backward(
            *[each if own else None for each, own in zip((*tensors, result), needed, strict=True)]
        )
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (kind, kernels, transposed, own), tensors = context.call, context.saved_tensors  # a checkpoint gives them once
        saved = tensors
        wanted, gpu = context.needs_input_grad[2:], kernels.gpu
        if own:
            if (storage := own[0].storage).version != own[2]:
                raise changed_values()
            saved = storage.values, *saved[1:]
        if (
            not (torch.is_grad_enabled() or is_transforming() or kernels.framework.current_stream(gpu))
            and gpu.is_current()
        ):
            # A sum's gradient is one number, broadcast.
            given = gradient.contiguous() if 0 in gradient.stride() else gradient
            # Autograd converts each gradient to its operand's type, and sums it over a leading axis that that lacks.
            found = [None, None]
            for is_wanted, each in zip(wanted, kind.gradients(kernels, transposed, saved, given, wanted), strict=True):
                if is_wanted and each is None:
                    break
                found.append(each if is_wanted else None)
            else:
                return tuple(found)
        return None, None, *_general_gradients(context, tensors, gradient)


def _general_gradients(context: Any, tensors: Sequence[Any], gradient: Tensor) -> list[Any]:
    """Makes up for the step that the general way would have recorded."""
    (kind, kernels, transposed, own), (*saved, result) = context.call, tensors
    operands, wanted = [*saved], context.needs_input_grad[2:]
    for place, described in enumerate(context.kinds):
        if described and operands[place] is None:
            shape, dtype = described
            operands[place] = blank(shape, dtype, gradient.device)
    if operands[0] is not None:
        matrix = from_values(kernels.pattern, operands[0], kernels.family)
        operands[0] = matrix.T if transposed else matrix
    else:
        operands[0] = from_view(*own[:2]) if own else Spec(kernels.pattern.shape, FLOAT32, True)
    step = TensorStep(kind.operation, PUBLIC[kind.name].function, kind.options)
    step.note(operands)
    if not kind.reduce:
        step.pattern, step.family = kernels.pattern, kernels.family
    return step.gradients(saved, _needed(kind, wanted)[:-1], result, gradient, wanted)


_record = internals().quick_apply(_Fast)
_new_call = tuple.__new__  # the constructor would take four times as long


def fast_step(function: str, operands: Sequence[Any], options: Options) -> Any:
    """Gives the result of a call that needs a gradient, or None for the general way."""
    reduce: Any = "sum"
    if options and (function != "multiply" or len(options) > 1 or type(reduce := options.get("reduce")) is not str):
        return None
    kind = _KINDS.get((function, reduce))
    if not kind or len(operands) != kind.operands or torch.are_deterministic_algorithms_enabled():
        return None
    matrix, *tensors = operands
    if tensors and not isinstance(tensors[0], Tensor):
        return None
    if not (found := without_gradients(kind.call, *operands, *((reduce, True) if kind.reduce else (True,)))):
        return None
    (kernels, array), view = found, matrix._any_view
    storage = view.storage
    own = (view, matrix._plans, storage.version) if kind.reduce and not storage.external_values else None
    call = _new_call(_Call, (kind, kernels, view.transposed, own))
    result = _record(call, [array], None if len(tensors) == 2 else storage.tensor, *tensors)
    if kind.reduce:
        return result
    return (
        fast_call.batch_of(kernels, result) if result.ndim > 1 else from_values(kernels.pattern, result, kernels.family)
    )
