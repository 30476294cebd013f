"""The methods that a `SparseMatrix` has in common with SciPy's `csr_array`. `_ops/entries/` does their work."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from plait._errors import InvalidTypeError, InvalidValueError
from plait._matrix.torch_functions import traced_as
from plait._runtime.hook import untraced

if TYPE_CHECKING:
    from plait._matrix.matrix import SparseMatrix


@cache
def ops() -> Any:
    """They make matrices, so they cannot be imported at the top."""
    import plait._ops.entries.batches
    import plait._ops.entries.constructors
    import plait._ops.entries.elementwise
    import plait._ops.entries.indexing
    import plait._ops.entries.reductions

    return plait._ops.entries


class ArrayMethods:
    __slots__ = ()

    @untraced
    def __getitem__(self: Any, key: Any) -> Any:
        return (ops().batches if self.ndim > 2 else ops().indexing).indexed(self, key)

    def __iter__(self: Any) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    @untraced
    def copy(self) -> SparseMatrix:
        """Gives a matrix with values of its own. Unlike `plait.matrix`, it keeps a gradient."""
        return ops().indexing.copy(self)

    @untraced
    def toarray(self: Any) -> Any:
        """Gives a dense array on the matrix's device."""
        return (ops().batches if self.ndim > 2 else ops().elementwise).to_dense(self)

    @untraced
    def diagonal(self, k: int = 0) -> Any:
        """Gives the diagonal that lies `k` to the right of the main one, with zeros where nothing is stored."""
        return ops().indexing.diagonal(self, k)

    @untraced
    def trace(self, offset: int = 0) -> Any:
        return ops().reductions.trace(self, offset)

    # The zeros that are not stored count in each of these, and the results are dense.

    @traced_as("sums")
    @untraced
    def sum(self: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        if self.ndim > 2 and dtype is None and out is None:
            return ops().batches.sums(self, axis)
        return ops().reductions.reduce(self, "sum", axis, dtype, out)

    @untraced
    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        return ops().reductions.reduce(self, "mean", axis, dtype, out)

    @untraced
    def max(self, axis: Any = None, out: Any = None) -> Any:
        return ops().reductions.reduce(self, "max", axis, None, out)

    @untraced
    def min(self, axis: Any = None, out: Any = None) -> Any:
        return ops().reductions.reduce(self, "min", axis, None, out)

    @untraced
    def count_nonzero(self, axis: Any = None) -> Any:
        return ops().reductions.reduce(self, "count_nonzero", axis)

    # Each of these gives a new matrix.

    @untraced
    def multiply(self, other: Any) -> SparseMatrix:
        """Gives the element-wise product with a matrix, a dense array or a number, which broadcast."""
        return ops().elementwise.multiply(self, other)

    @untraced
    def power(self, n: Any) -> SparseMatrix:
        """Raises each stored value to the power `n`."""
        return ops().elementwise.power(self, n)

    @untraced
    def prune(self, tolerance: Any = 0) -> SparseMatrix:
        """Gives a matrix without the entries whose magnitude is at most `tolerance`."""
        return ops().elementwise.prune(self, tolerance)

    @untraced
    def with_diagonal(self, d: Any, k: int = 0) -> SparseMatrix:
        """Gives a matrix that stores `d`, a vector or a number, on all of diagonal `k`."""
        return ops().constructors.with_diagonal(self, d, k)

    @untraced
    def with_identity_rows(self, rows: Any, columns: bool = False) -> SparseMatrix:
        """Gives a matrix in which those rows, and with `columns` those columns too, are the identity's."""
        return ops().constructors.with_identity_rows(self, rows, columns)

    def __abs__(self) -> SparseMatrix:
        return self._unary("abs")

    @property
    def real(self) -> SparseMatrix:
        return self._unary("real")

    @property
    def imag(self) -> SparseMatrix:
        return self._unary("imag")

    def __ne__(self, other: Any) -> Any:
        return self._compared(other, "!=") if _is_numeric(other) else NotImplemented

    def __lt__(self, other: Any) -> SparseMatrix:
        return self._compared(other, "<")

    def __le__(self, other: Any) -> SparseMatrix:
        return self._compared(other, "<=")

    def __gt__(self, other: Any) -> SparseMatrix:
        return self._compared(other, ">")

    def __ge__(self, other: Any) -> SparseMatrix:
        return self._compared(other, ">=")

    @untraced
    def _unary(self, name: str) -> SparseMatrix:
        return ops().elementwise.unary(self, name)

    @untraced
    def _compared(self, other: Any, sign: str) -> SparseMatrix:
        return ops().elementwise.compare(self, other, sign)

    @untraced
    def _divided(self, other: Any) -> SparseMatrix:
        return ops().elementwise.divide(self, other)

    @untraced
    def _plus(self, other: Any, own_sign: int, sign: int) -> Any:
        return ops().elementwise.plus(self, other, own_sign, sign)

    # What could be read in two ways, or would go unseen, is refused.

    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        if not _is_numeric(other):
            return NotImplemented
        if sys._getframe(1).f_globals.get("__name__") in ("weakref", "_weakrefset"):
            return self is other  # weak containers compare their keys even if they are one object
        raise InvalidTypeError(
            "== would hold wherever nothing is stored, so its result would be dense; write (A != B).nnz == 0 to "
            "test for equal values, or `A is B`"
        )

    def __bool__(self) -> NoReturn:
        raise InvalidValueError("a matrix has no truth value; write `A is not None`, A.nnz or A.count_nonzero()")

    def __pow__(self, exponent: Any) -> NoReturn:
        raise InvalidTypeError("** could mean two things; write A.power(n) for each entry's power, or A @ A")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise InvalidTypeError(
            "a matrix's pattern never changes in place, so it takes no A[...] = ...; write A.set_values(values), or "
            "make a new matrix with A.with_diagonal(d), A.with_identity_rows(rows) or A + B"
        )


def _is_numeric(other: Any) -> bool:
    return hasattr(other, "shape") or isinstance(other, int | float | complex | list)
