"""The checked arguments of a contraction with block tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from plait._backends.for_blocks import BLOCK_BACKENDS
from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._blocks.arrays import is_tensor
from plait._blocks.layout import BlockLayout
from plait._blocks.tensor import BlockTensor
from plait._core.options import Options, checked_memory_limit
from plait._einsum.blocks.formula import Formula, Kind
from plait._einsum.order.given import checked_optimize
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import model_of
from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import Dense, DType, as_array, describe, framework_of
from plait._runtime.numbers.contraction_types import Types


class Operand(NamedTuple):
    """An operand is a block tensor's flat array, or with no layout a dense array."""

    dense: Dense
    layout: BlockLayout | None = None
    is_conjugate: bool = False

    @property
    def kind(self) -> Kind:
        return self.layout or self.dense.shape


def refuse_matrix(given: Any, role: str) -> None:
    if not framework_of(given) and hasattr(given, "tocsr"):
        raise InvalidTypeError(f"{role} is a sparse matrix, which cannot meet a block tensor; make it one, or dense")


def operand_of(given: Any, role: str) -> Operand:
    if not isinstance(given, BlockTensor):
        refuse_matrix(given, role)
        array, layout, is_conjugate = as_array(given), None, False
    else:
        array, layout, is_conjugate = given._stored, given._layout, given._is_conjugate
    dense = describe(array, role)
    if dense.dtype.kind == "c" and is_tensor(array) and array.is_conj():
        dense, is_conjugate = describe(array.conj(), role), not is_conjugate
    if layout and dense.shape != (layout.size,):  # an array can be resized in place
        raise InvalidValueError(f"the data of {role} has shape {dense.shape}, but its layout needs ({layout.size},)")
    return Operand(dense, layout, is_conjugate)


def target_of(out: Any) -> Operand | None:
    if not isinstance(out, BlockTensor):
        return None if out is None else Operand(describe(out, "out"))
    if (target := operand_of(out, "out")).is_conjugate:
        raise InvalidValueError("out is a lazy conjugate, which cannot be written; pass the tensor itself")
    return target


class Request(NamedTuple):
    """A request holds all that decides a contraction's steps and kernels."""

    formula: Formula
    dtypes: tuple[DType, ...]
    conjugates: tuple[bool, ...]
    types: Types
    device: int
    backend: str
    deterministic: bool
    memory_limit: int | None
    optimize: Hashable

    @property
    def dtype(self) -> DType:
        return self.types.result


def options_for(keywords: Keywords) -> Options:
    options = keywords.options(TENSOR_BACKENDS)
    if options.backend != "auto" and options.backend not in BLOCK_BACKENDS:
        raise InvalidValueError(
            f"backend={options.backend!r} has no block tensors; choose from auto, {', '.join(BLOCK_BACKENDS)}"
        )
    return options


def request_for(
    formula: Formula, operands: Sequence[Operand], out: Dense | None, keywords: Keywords, options: Options
) -> tuple[Request, Dense]:
    """Gives the request, and the array from which the result takes its kind."""
    arrays = [each.dense for each in operands]
    types, device = keywords.types_and_device(arrays, out, options)
    dtypes, conjugates = tuple(each.dtype for each in arrays), tuple(each.is_conjugate for each in operands)
    limit, optimize = checked_memory_limit(keywords.memory_limit), checked_optimize(keywords.optimize)
    request = Request(
        formula, dtypes, conjugates, types, device, options.backend, options.deterministic, limit, optimize
    )
    return request, model_of(arrays)
