"""What a matrix and a call are while `torch.compile` traces them. It reads this code, so all here is plain Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from plait._errors import InvalidValueError
from plait._frameworks.step import Options
from plait._frameworks.torch import operators
from plait._matrix import matrix as matrices
from plait._matrix.matrix import SparseMatrix, from_view
from plait._runtime.arrays import DType
from plait._runtime.devices import device_name
from plait._runtime.numbers.scalars import NUMBERS
from plait._runtime.numbers.sparse_types import named_dtype
from plait._runtime.pytorch.hook import is_traced

_IN_NUMPY = {
    each: named_dtype(each)
    for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
}


class TracedMatrix(SparseMatrix):
    """A traced matrix says how to get one when the graph runs. Outside the graph it becomes that at its first use."""

    _origin: SparseMatrix | Tensor  # one from outside the graph, or the token of a result within it
    _changes: tuple[tuple[str, ...], ...]  # since then
    _tensor: Tensor | None
    _shape: tuple[int, int]
    _entries: int  # -1 if unknown
    _dtype: torch.dtype
    _device: torch.device
    _is_plain: bool
    _has_views: bool  # made while tracing, which hold no claim
    _is_real: bool

    def __getattr__(self, name: str) -> Any:
        if name not in ("_view", "_any_view", "_plans", "_handle", "_held_claims", "_claim"):
            raise AttributeError(name)
        return outside_the_graph(_made_real, (self, name), {})

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def nnz(self) -> int:
        return self._entries if self._entries >= 0 else outside_the_graph(_count_entries, (self,), {})

    @property
    def dtype(self) -> DType:
        return _IN_NUMPY[self._dtype]

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def requires_grad(self) -> bool:
        return self._tensor is not None and self._tensor.requires_grad

    @property
    def values(self) -> Any:
        if self._is_plain and self._tensor is not None:
            return self._tensor if self._changes else self._tensor.clone()
        return outside_the_graph(_stored_values, (self,), {})

    def _scale(self, *factor: Any) -> SparseMatrix:
        if self._has_views:
            raise InvalidValueError(
                "this matrix comes from a compiled function, and its views there could not follow *= or /=; write "
                "B = B * factor"
            )
        if is_traced() and not self._is_real and isinstance(factor[0], NUMBERS):
            scaled = _changed(self, "times", factor)
            self._changes, self._dtype, self._is_plain = scaled._changes, scaled._dtype, False
            return self
        return outside_the_graph(_scale_real, (self, *factor), {})


def _scale_real(matrix: TracedMatrix, *factor: Any) -> SparseMatrix:
    SparseMatrix._scale(matrix, *factor)
    vars(matrix).update(vars(_traced(from_view(matrix._view, matrix._plans))), _is_real=True)  # for the next graph
    return matrix


def _count_entries(matrix: SparseMatrix) -> int:
    return matrix._view.count_entries()


def _stored_values(matrix: SparseMatrix) -> Any:
    return from_view(matrix._view, matrix._plans).values


def _origin_of(matrix: TracedMatrix) -> Tensor:
    import plait._frameworks.torch.first_trace  # noqa: F401

    origin = matrix._origin
    return origin._handle if isinstance(origin, SparseMatrix) else origin


def _made_real(matrix: TracedMatrix, name: str) -> Any:
    with torch.no_grad():
        real = operators.rebuilt(_origin_of(matrix), matrix._changes, matrix._tensor)
    matrix._view, matrix._plans, matrix._handle = real._view, real._plans, real._handle
    is_view = isinstance(matrix._origin, SparseMatrix) and ("with_values",) not in matrix._changes
    matrix._held_claims, matrix._claim, matrix._is_real = matrix._origin._claims() if is_view else (), None, True
    return getattr(matrix, name)


def _new(
    origin: Any, changes: Any, tensor: Any, shape: Any, entries: int, dtype: Any, device: Any, is_plain: bool
) -> TracedMatrix:
    made = object.__new__(TracedMatrix)
    made._origin, made._changes, made._tensor, made._shape = origin, changes, tensor, shape
    made._entries, made._dtype, made._device, made._is_plain = entries, dtype, device, is_plain
    made._has_views = made._is_real = False
    return made


def _traced(matrix: SparseMatrix) -> TracedMatrix:
    if isinstance(matrix, TracedMatrix):
        return matrix
    view, storage = matrix._view, matrix._view.storage
    dtype, device = getattr(torch, view.dtype.name), torch.device(device_name(_constant(storage.device)))
    return _new(matrix, (), storage.tensor, view.shape, -1 if view.parts else storage.nnz, dtype, device, False)


def _constant(value: Any) -> Any:
    """A number that the compiler holds as a symbol gets a graph for each of its values."""
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def dtype_of(operand: Tensor | SparseMatrix) -> torch.dtype:
    """Gives an operand's dtype in PyTorch, also where nothing is traced."""
    if isinstance(operand, SparseMatrix):
        return operand._dtype if isinstance(operand, TracedMatrix) else getattr(torch, operand.dtype.name)
    return operand.dtype


def changed(matrix: SparseMatrix, change: str, arguments: tuple[Any, ...]) -> SparseMatrix:
    if change == "times" and not isinstance(arguments[0], NUMBERS):
        return outside_the_graph(SparseMatrix._changed, (matrix, change, *arguments), {})
    old = _traced(matrix)
    old._has_views = True
    return _changed(old, change, arguments)


def _changed(old: TracedMatrix, change: str, arguments: tuple[Any, ...]) -> TracedMatrix:
    shape, entries, dtype = old._shape, old._entries, old._dtype
    if change in ("transpose", "adjoint"):
        shape = shape[1], shape[0]
    elif change == "part":
        entries = -1
    elif change == "widen":
        dtype = torch.promote_types(dtype, torch.float32)
    elif change == "times" and isinstance(arguments[0], complex):
        dtype = torch.promote_types(dtype, torch.complex64)
    changes = (*old._changes, (change, *[str(_constant(each)) for each in arguments]))
    return _new(old._origin, changes, old._tensor, shape, entries, dtype, old._device, False)


def array_of(matrix: SparseMatrix, name: str) -> Any:
    tensor = _traced(matrix)._tensor if name == "values" and is_traced() else None
    if tensor is not None and matrix._any_view.is_plain:
        return tensor.clone() if matrix._any_view.storage.is_result else tensor
    return outside_the_graph(getattr, (matrix, name), {})


def built(raw: Any, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    return outside_the_graph(matrices.built, (raw, device, dtype, copy), {})


def with_values(matrix: SparseMatrix, values: Tensor, order: str) -> SparseMatrix:
    old = _traced(matrix)
    torch._check(values.ndim == 1, lambda: "with_values takes a tensor of one dimension")
    if old._entries >= 0:
        torch._check(values.shape[0] == old._entries, lambda: "with_values takes one value for each stored entry")
    changes = (*old._changes, ("with_values",))
    return _new(old._origin, changes, values, old._shape, old._entries, values.dtype, old._device, True)


def rescaled(result: SparseMatrix, values: Tensor) -> SparseMatrix:
    """Unlike `with_values`, it is still a result, which hands out copies."""
    old = _traced(result)
    return _new(old._origin, (), values, old._shape, old._entries, values.dtype, old._device, True)


def can_trace(name: str, operands: Sequence[Any], alpha: Any, options: Options) -> bool:
    if not all(
        isinstance(each, SparseMatrix) or (isinstance(each, Tensor) and each.layout is torch.strided)
        for each in operands
    ):
        return False
    # Otherwise a dense result would be NumPy's or CuPy's.
    gives_tensor = name != "einsum" or any(
        isinstance(each, Tensor) or _traced(each)._tensor is not None for each in operands
    )
    are_constants = all(isinstance(each, (str, int, float, list, tuple)) for each in options.values())
    return gives_tensor and are_constants and isinstance(alpha, (*NUMBERS, Tensor))


def call(name: str, subscripts: Any, operands: Sequence[Any], options: Options) -> Any:
    tensors, sizes = [], []
    described: list[Any] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            tensors.append(operand)
            described.append(None)
            continue
        matrix = _traced(operand)
        sizes += [*matrix._shape, matrix._entries]
        tensors += [each for each in (matrix._tensor, _origin_of(matrix)) if each is not None]
        described.append((matrix._changes, str(matrix._dtype), str(matrix._device), matrix._tensor is not None))
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in operands]
    constants = [(key, _constant(value)) for key, value in options.items()]
    spelled = str((name, subscripts, described, constants, wanted, operators.SOURCE))
    result, token, outline = torch.ops.plait.call(spelled, tensors, sizes)
    if outline.ndim == 1:
        return result
    shape = outline.shape[1], outline.shape[2]
    return _new(token, (), result, shape, result.shape[0], result.dtype, result.device, True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_the_graph(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    return function(*arguments, **options)
