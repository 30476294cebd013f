"""`norm`, of a sparse matrix."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.operands import is_sparse
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.operators import Composition
from plait._linalg.spectra.eigsh import eigsh
from plait._matrix.matrix import SparseMatrix, matrix
from plait._matrix.vector import SparseVector
from plait._ops.entries.reductions import checked_axis
from plait._runtime.hook import untraced
from plait._runtime.numbers.sparse_types import sum_dtype


@untraced
def norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    """Gives a norm of a sparse matrix, or with one `axis` of each of its rows or columns, as SciPy's does.

    Of a matrix, `ord` is "fro", 1, 2, inf, -1 or -inf. Of vectors it is any number that is not negative, or -inf.
    """
    if isinstance(x, SparseVector):
        return norm(x._row, ord, 1)[0]
    if not is_sparse(x):
        raise InvalidTypeError(f"norm takes a sparse matrix, but got a {type(x).__name__}; use numpy.linalg.norm")
    a = x if isinstance(x, SparseMatrix) else matrix(x)
    a = a if a.dtype == sum_dtype(a.dtype) else a.astype(sum_dtype(a.dtype))
    if (along := checked_axis(axis)) is not None:
        return _of_vectors(a, 2 if ord is None else ord, along)
    if isinstance(axis, tuple) and axis[0] % 2:
        a = a.T
    if ord in (None, "fro", "f"):
        return _of_vectors(a, 2, None)
    if ord == 2:
        return _largest_singular_value(a)
    if ord not in (1, -1, math.inf, -math.inf):
        raise InvalidValueError(f"ord={ord!r} is no norm of a sparse matrix; pass 'fro', 1, 2, inf, -1 or -inf")
    if 0 in a.shape:
        return abs(a).sum()
    sums = abs(a).sum(axis=0 if abs(ord) == 1 else 1)
    return sums.max() if ord > 0 else sums.min()


def _of_vectors(a: SparseMatrix, power: Any, axis: int | None) -> Any:
    if not isinstance(power, int | float | np.number) or not (power >= 0 or power == -math.inf):
        raise InvalidValueError(f"ord={power!r} is no norm of sparse vectors; pass 0 or more, or -inf")
    if power == 0:
        return a.count_nonzero(axis)
    sizes = abs(a)
    if power == 1 or 0 in a.shape:
        return sizes.sum(axis)
    if math.isinf(power):
        return sizes.max(axis) if power > 0 else sizes.min(axis)
    # Powers of the entries themselves could overflow or vanish.
    largest = sizes.max(axis)
    largest = largest.detach() if hasattr(largest, "detach") else largest
    limits = np.finfo(sizes.dtype)
    largest = largest.clip(float(limits.tiny), float(limits.max))
    scaled = sizes / (largest if axis is None else largest[:, None] if axis else largest[None, :])
    return scaled.power(float(power)).sum(axis) ** (1 / float(power)) * largest


def _largest_singular_value(a: SparseMatrix) -> Any:
    a._view.storage.check_external_values()  # which refuses a gradient
    size = _of_vectors(a, 2, None)
    if not 0 < float(size) < math.inf:
        return size
    operator = MatrixOperator((a if a.shape[0] >= a.shape[1] else a.H) / float(size), a._view.storage.device, False)
    (square,) = eigsh(Composition(operator, operator.adjoint()), 1, which="LA", return_eigenvectors=False)
    return size * math.sqrt(float(square))
