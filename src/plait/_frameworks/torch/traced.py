"""What a call is while `torch.compile` traces it. The compiler reads this code, so all here is plain Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._frameworks.step import Options
from plait._frameworks.torch import operators, traced_transforms
from plait._frameworks.torch.layouts import memory_order
from plait._frameworks.torch.traced_matrix import (
    IN_NUMPY,
    TracedMatrix,
    as_traced,
    constant,
    entries_of,
    gives_tensors,
    new_traced,
    origin_of,
    reading,
)
from plait._frameworks.torch.traced_matrix import outside_the_graph as outside_the_graph
from plait._matrix import matrix as matrices
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.matrix import SparseMatrix
from plait._ops.gather import gathered
from plait._runtime.hook import is_traced, is_transforming
from plait._runtime.numbers.scalars import NUMBERS

_BY_NAME = {str(each).removeprefix("torch."): each for each in IN_NUMPY}


def dtype_of(operand: Tensor | SparseMatrix) -> torch.dtype:
    """Gives an operand's dtype in PyTorch, also where nothing is traced."""
    if isinstance(operand, SparseMatrix):
        return operand._dtype if isinstance(operand, TracedMatrix) else getattr(torch, operand.dtype.name)
    return operand.dtype


def _is_dense(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.layout is torch.strided


def built(raw: RawMatrix, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    """Whatever is unusual or wrong here is left to the call outside the graph."""
    layout, first, second, data, shape, base = raw
    tensors = [first, second] if data is None else [data, first, second]
    is_usual = is_traced() and all(_is_dense(each) and each.ndim == 1 for each in tensors)
    is_usual = is_usual and isinstance(shape, (tuple, list)) and len(shape) == 2
    is_usual = is_usual and all(isinstance(each, int) for each in (*shape, base))
    home, own = (_device_for(tensors, device), _dtype_for(data, dtype)) if is_usual else (None, None)
    if home is None or own is None:
        return outside_the_graph(matrices.built, (raw, device, dtype, copy), {})

    # A transform's tensor may be mapped, or hide one that needs a gradient.
    has_gradient = data is not None and (is_transforming() or (data.requires_grad and torch.is_grad_enabled()))
    spelled = str((layout, constant(base), str(home), str(own).removeprefix("torch.")))
    given = None if has_gradient or data is None else data.detach()
    handle = torch.ops.plait.build(spelled, first, second, given, [*shape], torch.empty(1, device="cpu"))
    made = new_traced(handle, (), None, (*shape,), None, own, home, "built")
    if not has_gradient:
        return made
    values = gathered(reading(made, data.to(home, own), "source"))._tensor
    return new_traced(handle, (("with_values", "result"),), values, (*shape,), values.shape[0], own, home, "result")


def _device_for(tensors: Sequence[Tensor], asked: Any) -> torch.device | None:
    found = tensors[0].device
    for each in tensors:
        found = each.device if each.is_cuda else found
    name = str(asked) if isinstance(asked, (str, torch.device)) else ""
    if asked is None or name == found.type:
        return found
    return torch.device(name) if name == "cpu" or name.startswith("cuda:") else None


def _dtype_for(data: Tensor | None, asked: Any) -> torch.dtype | None:
    if asked is None:
        if data is None:
            return torch.get_default_dtype()
        asked = data.dtype if data.is_floating_point() or data.is_complex() else torch.float64
    own = _BY_NAME.get(str(asked).removeprefix("torch.")) if isinstance(asked, (str, torch.dtype)) else None
    return None if own is None or (data is not None and data.is_complex() and not own.is_complex) else own


def with_values(matrix: SparseMatrix, values: Tensor, order: Any) -> SparseMatrix:
    old = as_traced(matrix)
    if order not in ("canonical", "source") or not values.ndim or values.dtype not in IN_NUMPY:
        return outside_the_graph(SparseMatrix.with_values, (matrix, values), {"order": order})  # which refuses them
    if order == "canonical" and old._entries is not None:
        torch._check(values.shape[-1] == old._entries, lambda: "with_values takes one value for each stored entry")
    return reading(old, values, order)


def rescaled(result: SparseMatrix, values: Tensor) -> SparseMatrix:
    """Unlike `with_values`, it is still a result, which hands out copies."""
    old = as_traced(result)
    return new_traced(old._origin, (), values, old._shape, old._entries, values.dtype, old._device, "result")


def sums(method: Callable[..., Any], matrix: SparseMatrix, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """Gives the sums of the rows or the columns as a product with ones, and leaves any others to `method`."""
    own = as_traced(matrix)
    axis, ndim = constant(axis), len(own._shape)
    is_product = type(axis) is int and axis in (-1, -2, ndim - 1, ndim - 2) and dtype is None and out is None
    if not is_product or not gives_tensors(own):
        return method(matrix, axis, dtype, out)
    ones = torch.ones(own._shape[axis], dtype=own._dtype, device=own._device)
    return own @ ones if axis in (-1, ndim - 1) else ones @ own


def can_trace(name: str, operands: Sequence[Any], alpha: Any, options: Options) -> bool:
    if not all(isinstance(each, SparseMatrix) or _is_dense(each) for each in operands):
        return False
    # Otherwise a dense result would be NumPy's or CuPy's.
    gives_tensor = name != "einsum" or any(
        isinstance(each, Tensor) or as_traced(each)._tensor is not None for each in operands
    )
    are_constants = all(isinstance(each, (str, int, float, list, tuple)) for each in options.values())
    return gives_tensor and are_constants and isinstance(alpha, (*NUMBERS, Tensor))


def call(name: str, subscripts: Any, operands: Sequence[Any], options: Options) -> Any:
    tensors, sizes, orders = [], [], []
    described: list[Any] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            tensors.append(operand)
            described.append(None)
            orders.append(memory_order(operand))
            continue
        matrix = as_traced(operand)
        sizes += [*matrix._shape, entries_of(matrix)]
        tensors += [each for each in (matrix._tensor, origin_of(matrix)) if each is not None]
        has_tensor = matrix._tensor is not None
        described.append((matrix._changes, str(matrix._dtype), str(matrix._device), has_tensor, len(matrix._shape)))
        orders.append([] if matrix._tensor is None else memory_order(matrix._tensor))
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in operands]
    constants = [(key, constant(value)) for key, value in options.items()]
    spelled = str((name, subscripts, described, constants, wanted, orders, operators.SOURCE))
    operator = traced_transforms.call if is_transforming() else torch.ops.plait.call
    result, token, outline = operator(spelled, tensors, sizes)[-3:]
    if outline.ndim == 1:
        return result
    shape = *result.shape[:-1], outline.shape[1], outline.shape[2]
    return new_traced(token, (), result, shape, result.shape[-1], result.dtype, result.device, "result")
