"""The inverse of a matrix's diagonal, or of its diagonal blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._errors import InvalidValueError, UnsuitableMatrixError
from plait._kernels import kernel
from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Vector
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.preconditioners.preconditioner import Approximation, Preconditioner, made_from
from plait._linalg.setting import Setting, checked_count
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import expand
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import blocks_for, launch
from plait._runtime.hook import untraced
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.places import Place

_LARGEST_BLOCK = 64  # as in blocks.cu


def first_not_finite(xp: Any, array: Array) -> int | None:
    are_finite = xp.isfinite(array)
    return None if are_finite.all() else int(xp.flatnonzero(~are_finite)[0])


class Jacobi(Approximation):
    title = "Jacobi"
    inverse: Array = None

    def _found(self, a: SparseMatrix, xp: Any) -> Array:
        with np.errstate(all="ignore"):
            diagonal = a.diagonal()
            inverse = 1 / diagonal
            if (row := first_not_finite(xp, inverse * diagonal)) is not None:
                raise UnsuitableMatrixError(
                    f"{self.title} divides by the diagonal, but that of row {row} is {diagonal[row].item()}; "
                    "use ilu0, or larger blocks"
                )
        return inverse

    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        found = self._found(a, setting.place.xp)
        if self.inverse is None:
            self.inverse = found
        else:
            self.inverse[...] = found

    @property
    def nbytes(self) -> int:
        return int(self.inverse.nbytes)

    def record(self, x: Vector, y: Vector, conjugate: bool = False) -> None:
        y.set_product(x.recording.given(self.inverse), x, conjugate)

    def adjoint(self) -> Operator:
        return self.recorded_by(lambda x, y: self.record(x, y, conjugate=True))


class RowSizes(Jacobi):
    """This is positive definite for any matrix, as MINRES needs."""

    title = "a scaling by each row's largest entry"

    def _found(self, a: SparseMatrix, xp: Any) -> Array:
        sizes = abs(a).max(axis=1)
        return 1 / xp.where(sizes > np.finfo(sizes.dtype).tiny, sizes, xp.ones_like(sizes))


class _BlockJacobi(Approximation):
    """The inverses are a sparse matrix. Its last block is smaller if the size does not divide the rows."""

    _inverse: SparseMatrix | None = None

    def __init__(self, a: SparseMatrix, device: int, size: int) -> None:
        super().__init__(a, device)
        self._size, self.title = size, f"Jacobi with blocks of {size}"

    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        place, size, rows = setting.place, self._size, self.shape[0]
        xp, storage, padded = place.xp, a._view.storage, blocks_for(rows, size) * size
        place.require_memory(4 * padded * size * self.dtype.itemsize, self.title)
        own_rows, columns = expand(place, storage.pattern.indptr, storage.nnz), storage.pattern.indices
        inside = xp.flatnonzero(own_rows // size == columns // size)
        blocks = xp.zeros((padded, size), self.dtype)
        blocks[own_rows[inside], columns[inside] % size] = storage.values[inside]
        blocks[xp.arange(rows, padded), xp.arange(rows, padded) % size] = 1
        values = _inverted(place, blocks.reshape(-1, size, size)).reshape(-1)
        if (entry := first_not_finite(xp, values)) is not None:
            first = entry // size**2 * size
            raise UnsuitableMatrixError(
                f"the diagonal block of rows {first} to {min(first + size, rows) - 1} is singular or not finite"
            )
        index = index_dtype(padded * size)
        of_values = xp.arange(padded * size, dtype=index)
        structure = xp.arange(padded + 1, dtype=index) * size, of_values // size**2 * size + of_values % size
        inverse = SparseMatrix.from_csr(*structure, values, (padded, padded))[:rows, :rows]
        if self._inverse is None:
            self._inverse = inverse
        else:
            self._inverse.set_values(inverse._view.storage.values)

    @property
    def nbytes(self) -> int:
        assert self._inverse is not None
        return self._inverse._view.storage.nbytes

    def _product(self) -> Operator:
        assert self._inverse is not None
        return MatrixOperator(self._inverse, self.device, True)

    def record(self, x: Vector, y: Vector) -> None:
        x.recording.once(self, self._product)(x, y)

    def adjoint(self) -> Operator:
        return self._product().adjoint()


def _inverted(place: Place, blocks: Array) -> Array:
    """A singular block gives what is not finite."""
    if place.gpu:
        count, size, _ = blocks.shape
        launch(place.gpu, kernel("invert_blocks", blocks.dtype), blocks_for(count), place.stream, blocks, count, size)
        return blocks
    with np.errstate(all="ignore"):
        blocks[np.linalg.slogdet(blocks).sign == 0] = np.nan
        return np.linalg.inv(blocks)


@untraced
def jacobi(A: Any, block_size: int = 1, *, device: Any = None) -> Preconditioner:
    """Gives the inverse of A's diagonal, or of its diagonal blocks of `block_size` rows, which is at most 64."""

    def make(a: SparseMatrix, device: int) -> Approximation:
        if (size := checked_count(block_size, "block_size", 1, least=1)) > _LARGEST_BLOCK:
            raise InvalidValueError(f"block_size={size} is more than {_LARGEST_BLOCK}; for large blocks, use ilu0")
        return Jacobi(a, device) if size == 1 else _BlockJacobi(a, device, size)

    return made_from(A, device, make)
