"""Functions of each stored value, and sums with dense arrays. What is not stored stays zero, and touches nothing."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.entries import on_entries
from plait._execution.operands import is_sparse
from plait._matrix.entries.routines import Entries, Function, Other, Per, Routines
from plait._matrix.matrix import SparseMatrix
from plait._matrix.vector import SparseVector
from plait._ops.add import add
from plait._ops.entries.arguments import as_matrix, broadcast_shape, with_operand
from plait._runtime.arrays import Array, Dense, DType
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.scalars import host_number, is_scalar, plain_scalar
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype

_BOOL = np.dtype(bool)
_PER = {(False, False): Per.MATRIX, (True, False): Per.ROW, (False, True): Per.COLUMN, (True, True): Per.ENTRY}
_UNARY = {"abs": Function.ABS, "real": Function.REAL, "imag": Function.IMAG}
_COMPARISONS = {
    "!=": (Function.NOT_EQUAL, operator.ne),
    "<": (Function.LESS, operator.lt),
    "<=": (Function.LESS_EQUAL, operator.le),
    ">": (Function.GREATER, operator.gt),
    ">=": (Function.GREATER_EQUAL, operator.ge),
}


def _precision(dtype: DType, is_complex: bool = False) -> DType:
    """Gives the type of an `Other`, for a function that gives `dtype`."""
    return sum_dtype(dtype) if is_complex else real_dtype(sum_dtype(dtype))


def _number(number: complex, dtype: DType) -> Other:
    return Other(Per.MATRIX, _precision(dtype, isinstance(number, complex)).type(number))


def _broadcast(routines: Routines, a: Entries, shape: tuple[int, int]) -> Entries:
    if a.pattern.shape == shape:
        return a
    for axis, take in enumerate((routines.take_rows, routines.take_columns)):
        if a.pattern.shape[axis] != shape[axis]:
            a = take(a, routines.xp.zeros(shape[axis], np.int32) if shape[axis] else range(0))
    return a


def unary(a: SparseMatrix, name: str) -> SparseMatrix:
    dtype = real_dtype(a.dtype) if a.dtype.kind == "c" else a.dtype

    def compute(routines: Routines, entries: Entries) -> Entries:
        return Entries(entries.pattern, routines.mapped(_UNARY[name], entries, _number(0, dtype), dtype))

    return on_entries(f"taking a matrix's {name}", compute, a)


def _with_dense(function: Function, a: SparseMatrix, operand: Any, role: str) -> SparseMatrix:
    dtype, operand = with_operand(a.dtype, operand, role)
    shape = broadcast_shape(a._view.shape, getattr(operand, "shape", ()), role)

    def compute(routines: Routines, entries: Entries, given: Any) -> Entries:
        entries = _broadcast(routines, entries, shape)
        if not isinstance(operand, Dense):
            return Entries(entries.pattern, routines.mapped(function, entries, _number(given, dtype), dtype))
        height, width = (1, 1, *operand.shape)[-2:]
        per = _PER[height != 1, width != 1]
        others = routines.at_entries(given, entries.pattern) if per == Per.ENTRY else given.reshape(-1)
        other = Other(per, routines.converted(others, _precision(dtype, operand.dtype.kind == "c")))
        return Entries(entries.pattern, routines.mapped(function, entries, other, dtype))

    return on_entries("an element-wise operation", compute, a, operand)


def multiply(a: SparseMatrix, other: Any) -> SparseMatrix:
    if not is_sparse(other) and not isinstance(other, SparseVector):
        return _with_dense(Function.MULTIPLY, a, other, "the factor")
    b = as_matrix(other)
    shape, dtype = broadcast_shape(a._view.shape, b.shape, "the factor"), common_dtype([a.dtype, b.dtype])

    def compute(routines: Routines, left: Entries, right: Entries) -> Entries:
        left, right = _broadcast(routines, left, shape), _broadcast(routines, right, shape)
        if left.pattern is not right.pattern:
            left, right = routines.in_common(left, right)
        other = Other(Per.ENTRY, routines.converted(right.values, _precision(dtype, b.dtype.kind == "c")))
        return Entries(left.pattern, routines.mapped(Function.MULTIPLY, left, other, dtype))

    return on_entries("an element-wise product", compute, a, b)


def divide(a: SparseMatrix, other: Any) -> SparseMatrix:
    if is_sparse(other):
        raise InvalidTypeError("A / B would divide by the zeros that B does not store; write A.multiply(B.power(-1))")
    return _with_dense(Function.DIVIDE, a, other, "the divisor")


def power(a: SparseMatrix, exponent: Any) -> SparseMatrix:
    if isinstance(exponent, list | tuple) or getattr(exponent, "ndim", 0) > 0:
        raise InvalidTypeError("power takes one number as the exponent")
    if is_scalar(exponent) and exponent == 0:
        raise InvalidValueError("A.power(0) would be a dense array of ones; for ones at the nonzeros, write A != 0")
    return _with_dense(Function.POWER, a, exponent, "the exponent")


def prune(a: SparseMatrix, tolerance: Any) -> SparseMatrix:
    limit = plain_scalar(host_number(tolerance), "tolerance")
    if isinstance(limit, complex) or not limit >= 0:
        raise InvalidValueError(f"tolerance={tolerance!r} must be a real number that is not negative")

    def compute(routines: Routines, entries: Entries) -> Entries:
        return routines.keep(entries, routines.mapped(Function.NOT_SMALL, entries, _rounded(limit, a.dtype), _BOOL))

    return on_entries("pruning a matrix", compute, a)


def _rounded(number: complex, dtype: DType) -> Other:
    """As in NumPy, a value is compared with the number that its own type makes of the other."""
    return _number(number if isinstance(number, complex) or dtype.kind == "c" else float(dtype.type(number)), dtype)


def compare(a: SparseMatrix, other: Any, sign: str) -> SparseMatrix:
    """Gives a matrix with a one wherever the comparison holds."""
    function, holds = _COMPARISONS[sign]
    if is_sparse(other):
        if (other := as_matrix(other)).shape != a.shape:
            raise InvalidValueError(f"a matrix of shape {a.shape} and one of shape {other.shape} cannot be compared")
        dtype = common_dtype([a.dtype, other.dtype])
    elif is_scalar(other := host_number(other)):
        dtype, other = with_operand(a.dtype, other, "the number")
    else:
        raise InvalidTypeError(f"{sign} compares a matrix with a matrix or a number; for an array, take A.toarray()")
    if dtype.kind == "c" and sign != "!=":
        raise InvalidTypeError(f"complex numbers have no order for {sign}; compare abs(A) or A.real")
    if holds(0, 0 if isinstance(other, SparseMatrix) else other):
        raise InvalidValueError(
            f"this {sign} holds wherever nothing is stored, so its result would be dense; write the opposite "
            "comparison, or take A.toarray()"
        )

    def ones_where(routines: Routines, left: Entries, right: Other) -> Entries:
        pattern = routines.keep(left, routines.mapped(function, left, right, _BOOL)).pattern
        return Entries(pattern, routines.filled((pattern.nnz,), 1, _precision(dtype)))

    def with_number(routines: Routines, left: Entries) -> Entries:
        return ones_where(routines, left, _rounded(other, dtype))

    def with_matrix(routines: Routines, union: Entries, *sides: Entries) -> Entries:
        positions = routines.rows_of(union.pattern), union.pattern.indices
        left, right = (routines.converted(routines.look_up(each, *positions), sum_dtype(dtype)) for each in sides)
        return ones_where(routines, Entries(union.pattern, left), Other(Per.ENTRY, right))

    if not isinstance(other, SparseMatrix):
        return on_entries("comparing a matrix", with_number, a, has_gradient=False)
    with np.errstate(all="ignore"):  # only the sum's pattern counts: in A - B, equal infinities would give NaN
        return on_entries("comparing two matrices", with_matrix, add(a, other), a, other, has_gradient=False)


def to_dense(a: SparseMatrix) -> Any:
    if a._view.transposed:
        return to_dense(a.T).T
    return on_entries("making a dense array", _added_to, a, 0, a.shape, a.dtype, 1)


def _added_to(routines: Routines, a: Entries, dense: Any, shape: tuple[int, int], dtype: DType, sign: int) -> Array:
    routines.place.require_memory(shape[0] * shape[1] * dtype.itemsize, f"a dense array of shape {shape}")
    return routines.added_to(routines.filled(shape, dense, dtype, sign), _broadcast(routines, a, shape))


def plus(a: SparseMatrix, other: Any, own_sign: int, sign: int) -> Any:
    """Gives own_sign * a + sign * other, for another library's matrix, a dense array or zero."""
    if is_sparse(other):
        return add(a, other, alpha=own_sign, beta=sign)
    dtype, dense = with_operand(a.dtype, other, "the other operand")
    a = a if own_sign == 1 else -a
    if getattr(dense, "shape", ()):
        shape = broadcast_shape(a._view.shape, dense.shape, "the array")
        return on_entries("adding a dense array", _added_to, a, dense, shape, dtype, sign, dtype=dtype, like=dense)
    if other != 0:
        raise InvalidTypeError(
            "a number would be added to every position, stored or not. Write A.toarray() + c for that, "
            "A + c * plait.eye(n) for the diagonal, or A.with_values(A.values + c) for the stored entries."
        )
    return a.copy()  # for sum()
