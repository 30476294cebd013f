"""Sorts out a call that needs a gradient or is being traced. `torch.compile` reads this code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._errors import InvalidTypeError, InvalidValueError
from plait._pytorch import traced
from plait._pytorch.remembered import any_tensor
from plait._pytorch.steps import Options, tensor_of
from plait._pytorch.tape import run_with_autograd
from plait._pytorch.tapes import tape_for
from plait._runtime.arrays import describe
from plait._runtime.arrays.torch_arrays import transformed
from plait._runtime.pytorch_hook import is_traced, is_watched, needs_gradient
from plait._runtime.scalars import NUMBERS
from plait._sparse.matrix import SparseMatrix, matrix
from plait._sparse.requests import is_sparse
from plait._tensor.expression import split_arguments
from plait._tensor.glance import as_array

# The others mean the same to the forward pass and to the backward pass.
_NEVER_RECORDED = ("out", "stream")
_NEVER_COMPILED = ("device", "allocator", "progress")


def call(operation: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    if is_watched() and not is_traced():
        return traced.outside_the_graph(_untraced_call, (operation, arguments, options), {})
    name = "multiply" if operation.__name__ == "matmul" else operation.__name__
    rest = {
        key: value for key, value in options.items() if (value is not None and value is not False) or key == "optimize"
    }
    alpha, beta = rest.pop("alpha", 1), rest.pop("beta", int(name == "add"))
    if name == "add":
        is_recorded = isinstance(alpha, NUMBERS) and isinstance(beta, NUMBERS)
    else:
        is_recorded = isinstance(beta, NUMBERS) and beta == 0
    is_recorded = is_recorded and not any(key in rest for key in _NEVER_RECORDED)
    subscripts, operands = split_arguments(arguments) if name == "einsum" else (None, arguments)

    if is_traced():
        if (
            not is_recorded
            or any(key in rest for key in _NEVER_COMPILED)
            or not traced.can_trace(operands, alpha, rest)
        ):
            return traced.outside_the_graph(_untraced_call, (operation, arguments, options), {})
    elif not is_recorded:
        return operation(*arguments, **options)  # which refuses the gradient
    else:
        _refuse_transforms()
        operands = [_as_operand(each, place, rest) for place, each in enumerate(operands)]
    if name == "add" and len(operands) == 2 and all(isinstance(each, SparseMatrix) for each in operands):
        operands, alpha = [operands[0] * alpha, operands[1] * beta], 1

    if is_traced():
        return _scaled(traced.call(name, subscripts, operands, rest), alpha)
    wanted = [each is not None and each.requires_grad for each in map(tensor_of, operands)]
    return _scaled(run_with_autograd(tape_for(name, subscripts, operands, rest, wanted), operands), alpha)


def _untraced_call(operation: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    if needs_gradient(*arguments, *options.values()):
        return call(operation, arguments, options)
    return operation(*arguments, **options)


def _refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise transformed()


def _as_operand(operand: Any, place: int, options: Options) -> Tensor | SparseMatrix:
    if isinstance(operand, SparseMatrix):
        return operand
    if is_sparse(operand):
        return matrix(operand, device=options.get("device"))  # a copy, which the backward pass can count on
    if isinstance(operand, Tensor):
        return operand
    dense = describe(as_array(operand), f"operand {place}")
    if not isinstance(dense.source, np.ndarray):
        raise InvalidTypeError(
            f"another operand needs a gradient, so operand {place} must be a tensor or a NumPy array, "
            f"but it is a {type(operand).__name__}; convert it with torch.from_dlpack"
        )
    return any_tensor().framework.adopt(np.array(dense.framework.read(dense)), dense)


def _scaled(result: Any, alpha: Any) -> Any:
    if type(alpha) is int and alpha == 1:
        return result
    if isinstance(result, SparseMatrix):
        return result.with_values(_scaled(result.values, alpha))
    if isinstance(alpha, Tensor):
        if alpha.numel() != 1:
            raise InvalidValueError(f"alpha has shape {tuple(alpha.shape)}; pass a number, or an array of one element")
        return result.to(torch.promote_types(result.dtype, alpha.dtype)) * alpha.reshape(()).to(result.device)
    if not isinstance(alpha, NUMBERS) or isinstance(alpha, np.generic):
        return _scaled(result, _as_operand(alpha, -1, {}))
    if isinstance(alpha, complex) and result.element_size() == 2:
        result = result.float()
    return result * alpha


def with_values(owner: SparseMatrix, data: Any) -> SparseMatrix:
    if not is_traced():
        _refuse_transforms()
        with torch.no_grad():
            return owner.with_values(data)
    if isinstance(data, Tensor):
        return traced.with_values(owner, data)
    return traced.outside_the_graph(SparseMatrix.with_values, (owner, data), {})
