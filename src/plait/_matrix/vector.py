"""`SparseVector`, which one row or column of a matrix is."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import scipy.sparse

from plait._errors import InvalidIndexError, InvalidTypeError, InvalidValueError

if TYPE_CHECKING:
    from plait._matrix.matrix import SparseMatrix


def vector_of(row: SparseMatrix) -> SparseVector:
    made = object.__new__(SparseVector)
    made._row = row if row._view.is_plain else row.copy()
    return made


def _of_row(name: str) -> Any:
    return property(operator.attrgetter(f"_row.{name}"))


def _elementwise(name: str) -> Any:
    """Gives the method of the row. Its result has one axis, unless an operand has two."""

    def method(self: SparseVector, *operands: Any) -> Any:
        result = getattr(self._row, name)(*(each._row if isinstance(each, SparseVector) else each for each in operands))
        if result is NotImplemented or any(np.ndim(each) == 2 for each in operands):
            return result
        return vector_of(result) if isinstance(result, type(self._row)) else result[0]

    return method


class SparseVector:
    """As in SciPy's `csr_array`, `A[i]` and `A[:, j]` have one dimension. `A[[i]]` and `A[:, [j]]` are matrices."""

    __slots__ = ("_row",)
    __array_ufunc__ = None

    _row: SparseMatrix

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("a SparseVector comes from indexing a matrix, as in A[i] or A[:, j]")

    @property
    def shape(self) -> tuple[int]:
        return (self._row.shape[1],)

    @property
    def ndim(self) -> int:
        return 1

    @property
    def T(self) -> SparseVector:
        return self

    nnz, dtype, device, requires_grad = map(_of_row, ("nnz", "dtype", "device", "requires_grad"))
    indices, values = _of_row("indices"), _of_row("values")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) != 1:
            raise InvalidIndexError(f"a vector of shape {self.shape} takes one index, but got {len(key)}")
        return self._row[0, key[0] if isinstance(key, tuple) else key]

    def toarray(self) -> Any:
        return self._row.toarray()[0]

    def to_scipy(self) -> Any:
        """Gives a copy as a `scipy.sparse.coo_array` of one dimension."""
        row = self._row.to_scipy()
        return scipy.sparse.coo_array((row.data, (row.indices,)), shape=self.shape)

    def sum(self) -> Any:
        return self._row.sum()

    def mean(self) -> Any:
        return self._row.mean()

    def max(self) -> Any:
        return self._row.max()

    def min(self) -> Any:
        return self._row.min()

    def count_nonzero(self) -> int:
        return self._row.count_nonzero()

    def conj(self) -> SparseVector:
        return vector_of(self._row.conj())

    def power(self, n: Any) -> SparseVector:
        return vector_of(self._row.power(n))

    def multiply(self, other: Any) -> Any:
        return self._multiply(other)

    _multiply, __neg__, __abs__, __truediv__ = map(_elementwise, ("multiply", "__neg__", "__abs__", "__truediv__"))
    __add__ = __radd__ = _elementwise("__add__")
    __mul__ = __rmul__ = _elementwise("__mul__")
    __sub__, __rsub__, __eq__, __ne__ = map(_elementwise, ("__sub__", "__rsub__", "__eq__", "__ne__"))
    __lt__, __le__, __gt__, __ge__ = map(_elementwise, ("__lt__", "__le__", "__gt__", "__ge__"))

    def __matmul__(self, other: Any) -> Any:
        return (self._row @ other._row.T)[0, 0] if isinstance(other, SparseVector) else (self._row @ other)[0]

    def __rmatmul__(self, other: Any) -> Any:
        product = other @ self._row.T
        return product[:, 0] if product.ndim == 2 else product[0]

    def dot(self, other: Any) -> Any:
        return self @ other

    def __bool__(self) -> NoReturn:
        raise InvalidValueError("a sparse vector has no truth value; write v.nnz or v.count_nonzero()")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidTypeError("a SparseVector is not a dense array; write v.toarray()")

    def __reduce__(self) -> tuple[Any, ...]:
        function, (version, state) = self._row.__reduce__()
        return function, (version, state | {"shape": self.shape})

    def __repr__(self) -> str:
        return f"<plait.SparseVector: {self.shape[0]} long, {self.nnz} entries, {self.dtype}, on {self.device}>"
