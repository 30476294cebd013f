"""What a matrix is while `torch.compile` traces it. The compiler reads this code, so all here is plain Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from plait._errors import InvalidValueError
from plait._frameworks.step import Options
from plait._frameworks.torch import matrix_operators, origins  # noqa: F401
from plait._matrix.external import one_matrix_only
from plait._matrix.matrix import SparseMatrix, from_view
from plait._ops.gather import gathered
from plait._runtime.arrays import DType
from plait._runtime.devices import device_name
from plait._runtime.hook import is_traced
from plait._runtime.numbers.scalars import NUMBERS
from plait._runtime.numbers.sparse_types import named_dtype

IN_NUMPY = {
    each: named_dtype(each)
    for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
}

# Where `.values` comes from: the tensor itself, a copy of it, its assembly, or the matrix that the graph has built.
Form = Literal["canonical", "result", "source", "built", "view"]


class TracedMatrix(SparseMatrix):
    """A traced matrix says how to get one when the graph runs. Outside the graph it becomes that at its first use."""

    _origin: SparseMatrix | Tensor  # one from outside the graph, or the handle or token of one within it
    _changes: tuple[tuple[str, ...], ...]  # since then
    _tensor: Tensor | None
    _shape: tuple[int, ...]
    _entries: int | None  # None if only the running graph can count them
    _dtype: torch.dtype
    _device: torch.device
    _form: Form
    _has_views: bool  # made while tracing, which hold no claim
    _is_real: bool

    def __getattr__(self, name: str) -> Any:
        if name not in ("_view", "_any_view", "_plans", "_handle", "_extents", "_held_claims", "_claim"):
            raise AttributeError(name)
        if name == "_view" and len(self._shape) > 2:
            raise one_matrix_only(self._shape)
        return outside_the_graph(_made_real, (self, name), {})

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return IN_NUMPY[self._dtype]

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def requires_grad(self) -> bool:
        return self._tensor is not None and self._tensor.requires_grad

    def _scale(self, *factor: Any) -> SparseMatrix:
        if self._has_views:
            raise InvalidValueError(
                "this matrix comes from a compiled function, and its views there could not follow *= or /=; write "
                "B = B * factor"
            )
        if is_traced() and not self._is_real and self._form != "built" and isinstance(factor[0], NUMBERS):
            scaled = _changed(self, "times", factor)
            self._changes, self._dtype, self._form = scaled._changes, scaled._dtype, "view"
            return self
        return outside_the_graph(_scale_real, (self, *factor), {})


def _scale_real(matrix: TracedMatrix, *factor: Any) -> SparseMatrix:
    SparseMatrix._scale(matrix, *factor)
    if matrix._form != "built":  # or else its values have changed, which the next graph reads anyway
        vars(matrix).update(vars(as_traced(from_view(matrix._any_view, matrix._plans))), _is_real=True)
    return matrix


def origin_of(matrix: TracedMatrix) -> Tensor:
    origin = matrix._origin
    return origin._handle if isinstance(origin, SparseMatrix) else origin


def _made_real(matrix: TracedMatrix, name: str) -> Any:
    with torch.no_grad():
        real = origins.rebuilt(origin_of(matrix), matrix._changes, matrix._tensor)
    matrix._any_view, matrix._plans = real._any_view, real._plans
    matrix._handle, matrix._extents, matrix._claim, matrix._is_real = real._handle, real._extents, None, True
    if isinstance(matrix._origin, SparseMatrix) and not origins.has_new_values(matrix._changes):
        matrix._held_claims = matrix._origin._claims()
    else:
        matrix._held_claims = None if matrix._form == "built" else ()
    if not real._any_view.storage.batch:
        matrix._view = real._view
    return getattr(matrix, name)


def new_traced(
    origin: Any, changes: Any, tensor: Any, shape: Any, entries: int | None, dtype: Any, device: Any, form: Form
) -> TracedMatrix:
    made = object.__new__(TracedMatrix)
    made._origin, made._changes, made._tensor, made._shape = origin, changes, tensor, shape
    made._entries, made._dtype, made._device, made._form = entries, dtype, device, form
    made._has_views = made._is_real = False
    return made


def as_traced(matrix: SparseMatrix) -> TracedMatrix:
    """It reads as little of the matrix as it can, since the compiler makes a graph for each value that it has read."""
    import plait._frameworks.torch.first_trace  # noqa: F401

    if isinstance(matrix, TracedMatrix):
        return matrix
    view, storage = matrix._any_view, matrix._any_view.storage
    dtype, device = getattr(torch, view.dtype.name), torch.device(device_name(constant(storage.device)))
    _, rows, columns, stored = matrix._extents.shape
    batch = storage.batch if storage.tensor is None else storage.tensor.shape[:-1]
    entries = None if view.parts and view.parts[-1].kind != "assembly" else stored
    return new_traced(matrix, (), storage.tensor, (*batch, rows, columns), entries, dtype, device, "view")


def constant(value: Any) -> Any:
    """A number that the compiler holds as a symbol gets a graph for each of its values."""
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def changed(matrix: SparseMatrix, change: str, arguments: tuple[Any, ...]) -> SparseMatrix:
    if change == "times" and not isinstance(arguments[0], NUMBERS):
        return outside_the_graph(SparseMatrix._changed, (matrix, change, *arguments), {})
    old = as_traced(matrix)
    if old._form != "built":  # whose views follow its values
        old._has_views = True
    return _changed(old, change, arguments)


def _changed(old: TracedMatrix, change: str, arguments: tuple[Any, ...]) -> TracedMatrix:
    shape, entries, dtype = old._shape, old._entries, old._dtype
    if change in ("transpose", "adjoint"):
        shape = *shape[:-2], shape[-1], shape[-2]
    elif change == "part":
        entries = None
    elif change == "widen":
        dtype = torch.promote_types(dtype, torch.float32)
    elif change == "times" and isinstance(arguments[0], complex):
        dtype = torch.promote_types(dtype, torch.complex64)
    changes = (*old._changes, (change, *[str(constant(each)) for each in arguments]))
    return new_traced(old._origin, changes, old._tensor, shape, entries, dtype, old._device, "view")


def reading(matrix: SparseMatrix, values: Tensor, form: Form) -> TracedMatrix:
    """Gives the matrix with those values in the place of its own."""
    old = as_traced(matrix)
    views = [each for each in old._changes if each[0] != "with_values"]
    changes, shape = (*views, ("with_values", form)), (*values.shape[:-1], *old._shape[-2:])
    return new_traced(old._origin, changes, values, shape, old._entries, values.dtype, old._device, form)


def gives_tensors(matrix: TracedMatrix) -> bool:
    origin = matrix._origin
    return matrix._tensor is not None or isinstance(origin, Tensor) or origin._any_view.storage.tensor_kind is not None


def entries_of(matrix: TracedMatrix) -> int:
    """Gives the number of entries for an operator's result, or -1. The operator refuses values of another length."""
    if matrix._tensor is not None and matrix._form in ("canonical", "result"):
        return matrix._tensor.shape[-1]
    return -1 if matrix._entries is None else matrix._entries


def shape_of(matrix: SparseMatrix) -> tuple[int, ...]:
    return as_traced(matrix)._shape


def nnz_of(matrix: SparseMatrix) -> int:
    own = as_traced(matrix)
    return _read(own, "nnz", [-1, 0], torch.uint8, "cpu").shape[0] if own._entries is None else own._entries


def array_of(matrix: SparseMatrix, name: str) -> Any:
    if not is_traced() or not gives_tensors(own := as_traced(matrix)):
        return outside_the_graph(getattr, (matrix, name), {})
    if name != "values":
        length = own._shape[-2] + 1 if name == "indptr" else entries_of(own)
        return _read(own, name, [length], torch.int64, own._device)
    form = _form_of(own)
    if form == "view" or (form == "canonical" and _was_view(own)):
        return outside_the_graph(getattr, (matrix, name), {})
    if own._tensor is None:
        return _read(own, name, [entries_of(own)], own._dtype, own._device)
    if form == "source":
        return gathered(own)._tensor
    return own._tensor.clone() if form == "result" else own._tensor


def _was_view(matrix: TracedMatrix) -> bool:
    """A view takes no `with_values`, but `.values` of that runs no operator that would refuse it."""
    origin = matrix._origin
    return len(matrix._changes) > 1 or (isinstance(origin, SparseMatrix) and not origin._any_view.is_whole)


def _form_of(matrix: TracedMatrix) -> Form:
    if matrix._changes or isinstance(matrix._origin, Tensor):
        return matrix._form
    view = matrix._origin._any_view
    if not view.is_whole:
        return "view"
    return "source" if view.parts else "result" if view.storage.is_result else "canonical"


def _read(matrix: TracedMatrix, name: str, shape: list[int], dtype: torch.dtype, device: Any) -> Tensor:
    tensor = None if matrix._tensor is None else matrix._tensor.detach()
    return torch.ops.plait.array(
        name, str(matrix._changes), origin_of(matrix), tensor, shape, dtype, torch.device(device)
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_the_graph(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    return function(*arguments, **options)
