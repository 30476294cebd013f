"""A matrix may be nonsymmetric only because its rows, or its columns, have been scaled: as for k(x) times a Laplacian.

Aggregation needs the constant to be near the null space on both sides, so it then gets the matrix over its diagonal.
"""

from __future__ import annotations

from functools import partial

from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import expand
from plait._ops.multiply import multiply
from plait._runtime.arrays import Array
from plait._runtime.places import Place

_LEAST_GAIN = 2


def _inverse_sizes(a: SparseMatrix) -> Array:
    sizes = abs(a.diagonal())
    return 1 / (sizes + (sizes == 0))


def unbalanced_axis(place: Place, a: SparseMatrix) -> int | None:
    """Gives 0 if dividing the rows by the diagonal brings the sums of both axes nearer zero, or 1 for the columns."""
    xp, inverse, times = place.xp, _inverse_sizes(a), partial(multiply, deterministic=True)

    def defect(matrix: SparseMatrix, scales: Array) -> float:
        return float(xp.minimum(abs(times(matrix, scales)) * (inverse / scales), 1).sum())

    of_columns, of_rows = (defect(each, xp.ones_like(inverse)) for each in (a.T, a))
    defects = [of_rows + defect(a.T, inverse), of_columns + defect(a, inverse)]
    return defects.index(min(defects)) if _LEAST_GAIN * min(defects) < of_rows + of_columns else None


def balanced(place: Place, a: SparseMatrix, axis: int) -> tuple[Array, Array]:
    """Gives the values with each row or column over its diagonal entry's size, and those factors."""
    storage, factors = a._view.storage, _inverse_sizes(a)
    owners = storage.pattern.indices if axis else expand(place, storage.pattern.indptr, storage.nnz)
    return storage.values * factors.take(owners), factors
