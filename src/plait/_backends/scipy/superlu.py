"""SciPy's SuperLU. For work on a GPU, the matrix and each vector pass through the host."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from plait._backends.shared.factorization import Factorization, Method, Traits, with_narrow_indices
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place


def _on_host(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()


def _structural_rank(a: Any) -> int:
    """SciPy's function of that name takes minutes on a mesh whose rows are shuffled."""
    from scipy.sparse.csgraph import maximum_flow

    rows = a.shape[0]  # then come the columns, the source and the sink
    indptr = np.concatenate([a.indptr, a.nnz + 1 + np.arange(rows), [a.nnz + 2 * rows] * 2])
    indices = np.concatenate([a.indices + rows, np.full(rows, 2 * rows + 1), np.arange(rows)])
    edges = np.ones(len(indices), np.int32), indices.astype(np.int32), indptr.astype(np.int32)
    return int(
        maximum_flow(scipy.sparse.csr_array(edges, shape=(2 * rows + 2,) * 2), 2 * rows, 2 * rows + 1).flow_value
    )


class SuperLu(Factorization):
    """SciPy gives no way to keep more of the analysis than the order of the columns."""

    def __init__(self, pattern: Pattern, title: str, ordering: str, threshold: float) -> None:
        """A pivot stays on the diagonal while it is at least `threshold` of its column's largest entry."""
        self._pattern, self._title, self._ordering, self._threshold = pattern, title, ordering, threshold
        self._factors: Any = None
        self._order: Array = None  # in which the matrix is given to SuperLU, from the second time on

    def factorize(self, place: Place, values: Array) -> bool:
        from scipy.sparse.linalg import splu  # it takes 0.1 s to import

        indptr, indices = map(_on_host, with_narrow_indices(self._pattern).csr)
        a = scipy.sparse.csr_array((_on_host(values), indices, indptr), shape=self._pattern.shape)
        if self._factors is None:
            # SuperLU reads beyond its arrays when a column runs out of rows.
            if not a.diagonal().all() and _structural_rank(a) < a.shape[0]:
                return False
            order, ordering = None, self._ordering
        else:
            order, ordering = np.argsort(self._factors.perm_c) if self._order is None else self._order, "NATURAL"
            a = a[order][:, order]
        if not self._threshold:  # a pivot that cancels exactly would leave the diagonal, and the factors would fill
            roundings = np.random.default_rng(0).integers(-2, 3, a.shape[0]) * np.finfo(a.dtype).eps
            a = a + scipy.sparse.diags_array((a.diagonal() * roundings).astype(a.dtype))
        try:
            factors = splu(a.tocsc(), ordering, self._threshold, options={"SymmetricMode": self._threshold < 1})
        except RuntimeError as error:
            if "alloc" in str(error).lower():
                raise MemoryError("SuperLU has no room for the factors") from None
            return False
        except (MemoryError, SystemError):  # the second, once the bytes that it lacks overflow its status
            raise MemoryError("SuperLU has no room for the factors") from None
        self._factors, self._order, self.entries = factors, order, factors.nnz
        self.nbytes = 0 if place.gpu else factors.nnz * (values.itemsize + 4)
        self.title = f"SuperLU's {self._title}" + ", on the host" * bool(place.gpu)
        return True

    def solve(self, place: Place, b: Array, is_adjoint: bool) -> Array:
        b, mode = _on_host(b), "H" if is_adjoint else "N"
        if self._order is None:
            return place.bring(self._factors.solve(b, mode))
        x = np.empty_like(b)
        x[self._order] = self._factors.solve(b[self._order], mode)
        return place.bring(x)


_ON_THE_DIAGONAL = partial(SuperLu, title="LU with pivots on the diagonal", ordering="MMD_AT_PLUS_A", threshold=0.0)
_PARTIAL_PIVOTING = partial(SuperLu, title="LU with partial pivoting", ordering="COLAMD", threshold=1.0)


def methods_for(traits: Traits) -> list[Method]:
    """Gives the fastest first, and the surest last."""
    return [_ON_THE_DIAGONAL, _PARTIAL_PIVOTING] if traits.has_strong_diagonal else [_PARTIAL_PIVOTING]
