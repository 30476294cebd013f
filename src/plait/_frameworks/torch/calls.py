"""Sorts out a call that needs a gradient or is being traced. `torch.compile` reads this code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._blocks.tensor import BlockTensor
from plait._einsum.blocks.formula import formula_for
from plait._einsum.blocks.request import refuse_matrix
from plait._einsum.parse.expression import split_arguments
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.operands import is_sparse
from plait._frameworks.step import Options
from plait._frameworks.torch import traced
from plait._frameworks.torch.autograd import run_with_autograd
from plait._frameworks.torch.blocks import contract_blocks
from plait._frameworks.torch.constants import is_constant, on_plain_tensors, unwrapped
from plait._frameworks.torch.fast_steps import fast_step
from plait._frameworks.torch.matrix_operators import mapped_indices
from plait._frameworks.torch.saved_matrix import from_values, tensor_on, without_gradients
from plait._frameworks.torch.tapes import run_tape
from plait._frameworks.torch.wrapped import (
    any_transformed,
    blank_like,
    describe_wrapper,
    detached,
    is_transformed,
    is_transforming,
    is_wrapper,
    may_need_gradient,
    reading_wrapper,
    suspended,
)
from plait._matrix import matrix as matrices
from plait._matrix.building.checks import check_data
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.building.ingest import ingest
from plait._matrix.matrix import SparseMatrix, matrix, wrap
from plait._ops.gather import gathered
from plait._runtime.arrays import Dense, as_array, describe
from plait._runtime.arrays.torch_arrays import refuse_tracing
from plait._runtime.hook import differentiable, is_traced, is_watched, needs_gradient
from plait._runtime.numbers.scalars import NUMBERS, is_scalar
from plait._runtime.numbers.sparse_types import matrix_dtype
from plait._runtime.pytorch.private import internals

_internals = internals()
_NEVER_COMPILED = ("device", "devices", "allocator", "progress")
_NUMBER_TYPES = (bool, *NUMBERS)
_HALVES = (torch.float16, torch.bfloat16)
_HOLDING_INTEGERS = {1: torch.bool, 2: torch.float32, 4: torch.float64, 8: torch.float64}  # by their bytes, as in NumPy


def call(operation: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    is_tracing = is_traced()
    if not is_tracing and is_watched():
        return traced.outside_the_graph(_untraced_call, (operation, arguments, options), {})
    if not is_tracing and is_transforming() and _has_only_constants(operation, arguments, options):
        return on_plain_tensors(differentiable(operation), arguments, options)
    name = "multiply" if operation.__name__ == "matmul" else operation.__name__
    subscripts, operands = split_arguments(arguments) if name == "einsum" else (None, arguments)
    rest = {key: value for key, value in options.items() if not _is_left_away(key, value)} if options else {}
    alpha, beta = rest.pop("alpha", 1), rest.pop("beta", int(name == "add"))
    takes_scalars = not options or (is_scalar(beta) and (is_scalar(alpha) if name == "add" else beta == 0))
    # The other options mean the same to the forward pass and to the backward pass.
    is_recorded = takes_scalars and "out" not in rest and "stream" not in rest

    if is_tracing:
        is_compiled = is_recorded and name != "solve" and not any(key in rest for key in _NEVER_COMPILED)
        if not is_compiled or not traced.can_trace(name, operands, alpha, rest):
            return traced.outside_the_graph(_untraced_call, (operation, arguments, options), {})
    elif not is_recorded:
        if is_transforming():
            return on_plain_tensors(differentiable(operation), arguments, options)
        return operation(*arguments, **options)  # which refuses the gradient
    else:
        refuse_tracers()
        if "x0" in rest and is_transformed(rest["x0"]):
            rest["x0"] = _first_guess(rest["x0"])
        if name == "solve" and operands and not is_sparse(operands[0]):
            raise InvalidTypeError("solve has gradients only for a sparse matrix; make A one, or detach b")
        if name == "einsum" and any(isinstance(each, BlockTensor) for each in operands):
            return _with_blocks(subscripts, operands, alpha, rest)
        if not all(map(_is_operand, operands)):
            operands = [_as_operand(each, f"operand {place}", rest) for place, each in enumerate(operands)]
        alpha = alpha if type(alpha) in _NUMBER_TYPES or name == "add" else _as_operand(alpha, "alpha", {})

    if name == "add" and len(operands) == 2 and all(isinstance(each, SparseMatrix) for each in operands):
        operands, alpha = [operands[0] * alpha, operands[1] * beta], 1
    if isinstance(alpha, int) and alpha == 1:
        return _run(name, subscripts, operands, rest)
    dtype = _common([traced.dtype_of(each) for each in operands])
    half = dtype if dtype in _HALVES else None
    if half is not None:  # the sums are scaled before they are rounded
        last = operands[-1]
        operands = [*operands[:-1], last._changed("widen") if isinstance(last, SparseMatrix) else last.float()]
    unscaled = None if is_tracing or is_transforming() else fast_step(name, operands, rest)
    return _scaled(_run(name, subscripts, operands, rest) if unscaled is None else unscaled, alpha, half)


def _has_only_constants(operation: Callable[..., Any], arguments: Sequence[Any], options: Options) -> bool:
    if operation.__name__ == "solve" and not is_constant([*arguments[:1]]) and not is_sparse(arguments[0]):
        raise InvalidTypeError(
            "under torch.func, solve takes a sparse matrix; make A one, or solve outside the function"
        )
    return not any_transformed([*arguments, *options.values()])


def _first_guess(given: Any) -> Tensor:
    """It changes no solution, so it has no part in a gradient."""
    if not isinstance(given, Tensor) or (plain := detached(given)) is None:
        raise InvalidValueError(
            "under torch.func.vmap, x0 must be the same for all members; pass one, or leave it away"
        )
    return plain


def _is_left_away(key: str, value: Any) -> bool:
    if key == "progress":
        return not value
    return value is None and key in ("out", "stream", "device", "devices", "allocator", "memory_limit")


def _run(name: str, subscripts: Any, operands: Sequence[Any], options: Options) -> Any:
    if torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}
    if is_traced():
        return traced.call(name, subscripts, operands, options)
    wanted = [*map(may_need_gradient, operands)] if name == "einsum" else ()  # only its steps depend on that
    return run_tape(run_with_autograd, name, subscripts, operands, options, wanted)[1]


def _with_blocks(subscripts: Any, operands: Sequence[Any], alpha: Any, options: Options) -> Any:
    tensors, kinds = [], []
    for place, each in enumerate(operands):
        role, is_blocks = f"operand {place}", isinstance(each, BlockTensor)
        refuse_matrix(each, role)
        tensors.append(tensor := _as_operand(each._lazy_data if is_blocks else each, role, options))
        kinds.append(each.layout if is_blocks else tuple(tensor.shape))
    if torch.are_deterministic_algorithms_enabled():
        options = {**options, "deterministic": True}
    dtype, is_scaled = _common([traced.dtype_of(each) for each in tensors]), not isinstance(alpha, int) or alpha != 1
    half = dtype if is_scaled and dtype in _HALVES else None
    widest = dtype if half is None else torch.float32  # no pair may lose what the whole call would keep
    tensors = [each.to(widest) for each in tensors]
    result, layout = contract_blocks(formula_for(subscripts, kinds, None), tensors, options)
    if is_scaled:
        result = _scaled(result, alpha if type(alpha) in _NUMBER_TYPES else _as_operand(alpha, "alpha", {}), half)
    return BlockTensor(layout, result) if layout else result


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _common(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """NumPy's promotion, which widens a float to hold an integer."""
    common, has_inexact = torch.bool, any(_is_inexact(each) for each in dtypes)
    for each in dtypes:
        is_held = has_inexact and not _is_inexact(each)
        common = torch.promote_types(common, _HOLDING_INTEGERS[each.itemsize] if is_held else each)
    return common


def _scaled(result: Any, alpha: Any, half: torch.dtype | None) -> Any:
    """Scales it into the type that a call without a gradient gives. `half` is its own type, if it was widened."""
    if isinstance(result, SparseMatrix):
        values = _scaled(result.values, alpha, half)
        if is_traced():
            return traced.rescaled(result, values)
        return from_values(result._any_view.storage.pattern, values)
    dtype = result.dtype if half is None else half
    if isinstance(alpha, Tensor):
        if alpha.numel() != 1:
            raise InvalidValueError(f"alpha has shape {tuple(alpha.shape)}; pass a number, or an array of one element")
        dtype, alpha = _common([dtype, alpha.dtype]), alpha.reshape(()).to(result.device)
    elif not _is_inexact(dtype) and not isinstance(alpha, int):
        dtype = torch.float64
    scaled = result.to(torch.promote_types(dtype, result.dtype)) * alpha
    return scaled if half is None or scaled.is_complex() else scaled.to(dtype)


def _untraced_call(operation: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    if is_transforming() or needs_gradient(*arguments, *options.values()):
        return call(operation, arguments, options)
    return operation(*arguments, **options)


def refuse_tracers() -> None:
    if _internals.is_jit_tracing() or _internals.count_modes():
        refuse_tracing()


def _is_operand(operand: Any) -> bool:
    return isinstance(operand, SparseMatrix) or (isinstance(operand, Tensor) and operand.layout is torch.strided)


def _as_operand(operand: Any, role: str, options: Options) -> Tensor | SparseMatrix:
    if _is_operand(operand):
        return operand
    if is_sparse(operand):
        return matrix(operand, device=options.get("device"))  # a copy, which the backward pass can count on
    if isinstance(operand, Tensor):
        return operand
    dense = describe(as_array(operand), role)
    if not isinstance(dense.source, np.ndarray):
        raise InvalidTypeError(
            f"another operand needs a gradient, so {role} must be a tensor or a NumPy array, "
            f"but it is a {type(operand).__name__}; convert it with torch.from_dlpack"
        )
    return suspended(tensor_on(dense.device).framework.adopt, np.array(dense.framework.read(dense)), dense)


def described(array: Any, role: str) -> Dense:
    """Describes an array that may need a gradient, or be a transform's."""
    if is_transforming() and isinstance(array, Tensor) and is_wrapper(array):
        return describe_wrapper(array)
    return without_gradients(lambda: describe(as_array(array), role))


def with_values(owner: SparseMatrix, data: Any, order: str) -> SparseMatrix:
    if not is_traced():
        refuse_tracers()
        if is_transforming() and isinstance(data, Tensor) and is_wrapper(data):
            # Another matrix takes the checks, and shares the pattern as any would.
            return reading_wrapper(suspended(owner._with_values, blank_like(data), order), data)
        return suspended(without_gradients, owner._with_values, data, order)
    if isinstance(data, Tensor):
        return traced.with_values(owner, data, order)
    return traced.outside_the_graph(SparseMatrix.with_values, (owner, data), {"order": order})


def built(raw: RawMatrix, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    """Builds a matrix that is being traced or is under a transform, or whose data needs a gradient."""
    if is_watched():
        if is_transforming() and not is_traced():
            return traced.outside_the_graph(built, (raw, device, dtype, copy), {})
        return traced.built(raw, device, dtype, copy)
    if is_transforming():
        # Beneath a wrapper no memory is lent, since the tensor may yet get a gradient.
        copy, raw = copy or any_transformed([*raw]), RawMatrix(*unwrapped([*raw]))
        if any_transformed([raw.first, raw.second]):
            raise mapped_indices()
        if not any_transformed([raw.data]):
            return suspended(matrices.built, raw, device, dtype, copy)
    dense = described(raw.data, "data")
    own = getattr(torch, matrix_dtype(dense.dtype, dtype).name)
    device = raw.data.device if device is None and raw.data.is_cuda else device
    owner = wrap(suspended(ingest, raw._replace(data=None), device, None, copy))
    check_data(dense, owner._view.storage.assembly.count, "entries")
    made = gathered(owner.with_values(raw.data.resolve_conj().resolve_neg().to(owner.device, own), order="source"))
    made._view.storage.assembly = owner._view.storage.assembly
    return made
