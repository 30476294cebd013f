"""Checks the arguments that several of these operations take."""

from __future__ import annotations

import operator
from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.entries import numbers
from plait._matrix.matrix import SparseMatrix, matrix
from plait._matrix.vector import SparseVector
from plait._runtime.arrays import Dense, DType
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.scalars import NUMBERS, is_scalar, plain_scalar
from plait._runtime.numbers.sparse_types import matrix_dtype


def as_matrix(operand: Any) -> SparseMatrix:
    """Gives a matrix for whatever `plait.matrix` takes. A sparse vector is a row."""
    if isinstance(operand, SparseVector):
        return operand._row
    return operand if isinstance(operand, SparseMatrix) else matrix(operand)


def check_format(format: object) -> None:
    if format not in (None, "csr"):
        raise InvalidValueError(f"format={format!r} was asked for, but every matrix is CSR; leave format= away")


def checked_offset(k: Any, shape: tuple[int, int]) -> int:
    """Gives the number of a diagonal, moved in to the first empty one if it lies further out."""
    try:
        return min(max(operator.index(k), -shape[0]), shape[1])
    except TypeError:
        raise InvalidTypeError(f"a diagonal's offset is an integer, but this is {k!r}") from None


def with_operand(dtype: DType, operand: Any, role: str) -> tuple[DType, Any]:
    """Gives NumPy's promotion of a matrix's type with a dense operand, and that operand as a number or a `Dense`."""
    if type(operand) in (bool, *NUMBERS):
        return common_dtype([dtype], operand), plain_scalar(operand, role)
    dense: Dense = numbers(operand, role)
    promoted = dtype if dense.dtype == dtype else matrix_dtype(common_dtype([dtype, dense.dtype]), None)
    return promoted, plain_scalar(operand, role) if is_scalar(operand) else dense


def broadcast_shape(shape: tuple[int, int], other: tuple[int, ...], role: str) -> tuple[int, int]:
    if other in (shape, (), shape[1:], (shape[0], 1)):
        return shape
    padded = (1,) * (2 - len(other)) + other
    if len(padded) > 2 or any(1 not in pair and pair[0] != pair[1] for pair in zip(shape, padded, strict=True)):
        advice = ". For one number a row, pass it as a column: d[:, None]" if other == shape[:1] else ""
        raise InvalidValueError(f"a matrix of shape {shape} and {role}, of shape {other}, do not broadcast{advice}")
    height, width = (own if theirs == 1 else theirs for own, theirs in zip(shape, padded, strict=True))
    return height, width
