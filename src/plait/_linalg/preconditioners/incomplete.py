"""ILU(0) and IC(0): factors with the matrix's own pattern, in its own order or with its rows ordered by colours.

Rows of one colour do not depend on each other, so a GPU solves for them all at once. That order costs iterations, but
a solve in the natural one waits for a chain of rows as long as the mesh is wide.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from plait._backends.native import factors as on_gpu
from plait._backends.threads import factors as on_host
from plait._errors import InvalidValueError, UnsuitableMatrixError
from plait._linalg.engine.operator import Apply, Operator
from plait._linalg.engine.recording import Vector
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.operators import Composition
from plait._linalg.preconditioners.jacobi import first_not_finite
from plait._linalg.preconditioners.preconditioner import Approximation, Preconditioner, made_from
from plait._linalg.setting import Setting
from plait._linalg.symmetry import has_hermitian_entries
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.pattern import Pattern, expand
from plait._matrix.storage import Storage
from plait._ops.entries.constructors import eye
from plait._ops.entries.indexing import tril
from plait._ops.solve import SOLVE
from plait._runtime.arrays import Array, DType
from plait._runtime.devices import device_name
from plait._runtime.hook import untraced
from plait._runtime.places import Place

_MOST_COLORS = 128  # that "auto" takes: each is two launches
_FIRST_SHIFT, _LAST_SHIFT = 1e-3, 1e4  # of IC(0), beside the diagonal


def _colors(a: SparseMatrix, place: Place) -> Array:
    """Most patterns are symmetric, and testing the lower triangle's colours costs less than adding the transpose."""
    find, pattern = (on_gpu if place.gpu else on_host).find_colors, a._view.storage.pattern
    colors = find(place, tril(a)._view.storage.pattern)
    are_alike = colors.take(expand(place, pattern.indptr, pattern.nnz)) == colors.take(pattern.indices)
    return colors if int(are_alike.sum()) == a.shape[0] else find(place, tril(a + a.T)._view.storage.pattern)


class _Arrangement:
    """This is all that depends only on the pattern: the order of the rows, and where each entry's value is from."""

    def __init__(self, a: SparseMatrix, place: Place, by_colors: bool, is_symmetric: bool, has_diagonal: bool) -> None:
        xp, storage, rows = place.xp, a._view.storage, a.shape[0]
        # Each entry's value is its number, so that the matrix operations tell where they have moved it.
        whole = wrap(storage.sibling(place, xp.arange(4, 4 * storage.nnz + 4, 4, dtype=float)))
        if not has_diagonal:
            whole = whole + eye(rows, device=device_name(place.device))
        if is_symmetric:
            whole = whole + wrap(storage.sibling(place, xp.ones(storage.nnz))).T
        self.order: Array = None
        self.starts = [0, rows]  # of the colours
        if by_colors and rows:
            colors = _colors(whole, place)
            order = xp.argsort(colors, kind="stable")
            self.starts = xp.searchsorted(colors[order], xp.arange(int(colors.max()) + 2, dtype=colors.dtype)).tolist()
            whole = whole[order][:, order]
            self.order = order.astype(whole._view.storage.pattern.indices.dtype)
        self.pattern = pattern = whole._view.storage.pattern
        self.sources = (whole._view.storage.values / 4).astype(pattern.indices.dtype)  # from 1; 0 for a new entry
        is_diagonal = expand(place, pattern.indptr, pattern.nnz) == pattern.indices
        self.diagonal = xp.flatnonzero(is_diagonal).astype(pattern.indices.dtype)
        self.substitution = None
        if place.gpu and self.order is not None:
            self.substitution = on_gpu.ColorSubstitution(place, pattern, self.diagonal, self.order, self.starts)

    def factors(self, a: SparseMatrix, place: Place, shift: float) -> tuple[Array, Array]:
        """Gives the values of L and U, and the pivots, for A with its diagonal times 1 + shift."""
        values = place.xp.concatenate([place.xp.zeros(1, a.dtype), a._view.storage.values]).take(self.sources)
        if shift:
            values[self.diagonal] *= 1 + shift
        (on_gpu if place.gpu else on_host).factorize(place, self.pattern, self.diagonal, values)
        return values, values.take(self.diagonal)

    def row_of_a(self, row: int) -> int:
        return row if self.order is None else int(self.order[row])


class IncompleteFactors(Approximation):
    """For a Hermitian matrix U is D L.H, so IC(0) is ILU(0) with pivots that keep the diagonal's sign."""

    is_costly = True
    _factors: SparseMatrix | None = None

    def __init__(self, a: SparseMatrix, device: int, ordering: str, is_cholesky: bool) -> None:
        if ordering not in ("auto", "natural", "colors"):
            raise InvalidValueError(f"ordering={ordering!r} is none of 'auto', 'natural' and 'colors'")
        super().__init__(a, device)
        self._ordering, self._is_cholesky, self.title = ordering, is_cholesky, "IC(0)" if is_cholesky else "ILU(0)"

    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        place = setting.place
        if self._is_cholesky and not has_hermitian_entries(setting, a):
            raise UnsuitableMatrixError(
                "IC(0) needs a finite Hermitian matrix; use ilu0, or for one stored triangle A.hermitian(side)"
            )
        if self._factors is not None:
            return self._factors.set_values(self._factorized(a, place))
        # A row with no diagonal entry gets its pivot from the rows that its author has put before it.
        has_diagonal = bool((a.diagonal() != 0).all())
        automatic = [True, False] if place.gpu and has_diagonal else [False]
        for by_colors in automatic if self._ordering == "auto" else [self._ordering == "colors"]:
            self._arrangement = _Arrangement(a, place, by_colors, self._is_cholesky, has_diagonal)
            is_a_trial = by_colors and self._ordering == "auto"
            if is_a_trial and len(self._arrangement.starts) > _MOST_COLORS + 1:
                continue
            try:
                values = self._factorized(a, place)
            except UnsuitableMatrixError:
                if is_a_trial:
                    continue
                raise
            self._factors = wrap(Storage(place, self._arrangement.pattern, values))
            return

    def _factorized(self, a: SparseMatrix, place: Place) -> Array:
        xp, arrangement, shift = place.xp, self._arrangement, 0.0
        sign = self._sign_of_diagonal(a, xp) if self._is_cholesky else 0
        while True:
            values, pivots = arrangement.factors(a, place, shift)
            if not sign or (sign * pivots.real > 0).all() or shift >= _LAST_SHIFT:
                break
            shift = max(4 * shift, _FIRST_SHIFT)
        with np.errstate(all="ignore"):
            row = first_not_finite(xp, pivots / (xp.maximum(sign * pivots.real, 0) if sign else pivots))
        if row is not None:
            raise UnsuitableMatrixError(
                f"{self.title} breaks down in row {arrangement.row_of_a(row)}, whose pivot is {pivots[row].item()}. "
                "Reorder the rows, add to the diagonal, or use another preconditioner"
            )
        if first_not_finite(xp, values) is not None:
            raise UnsuitableMatrixError(f"{self.title} has an infinity or a NaN, from the matrix or from a tiny pivot")
        self._shift = shift
        return values

    def _sign_of_diagonal(self, a: SparseMatrix, xp: Any) -> int:
        diagonal = a.diagonal().real
        sign = -1 if len(diagonal) and diagonal[0] < 0 else 1
        if len(wrong := xp.flatnonzero(sign * diagonal <= 0)):
            raise UnsuitableMatrixError(
                f"IC(0) needs a definite matrix, but the diagonal entry of row {int(wrong[0])} is "
                f"{diagonal[int(wrong[0])].item()}; use ilu0"
            )
        return sign

    @property
    def nbytes(self) -> int:
        own = self._arrangement
        arrays = [*own.pattern.csr, own.sources, own.diagonal, own.order]
        arrays += [own.substitution.columns] if own.substitution else []
        return own.pattern.nnz * self.dtype.itemsize + sum(each.nbytes for each in arrays if each is not None)

    def describe(self) -> str:
        own = self._arrangement
        order = "in the natural order" if own.order is None else f"with the rows in {len(own.starts) - 1} colours"
        return f"{self.title} {order}" + f", of A with its diagonal times {1 + self._shift:g}" * bool(self._shift)

    def record(self, x: Vector, y: Vector) -> None:
        assert self._factors is not None
        storage, substitution = self._factors._view.storage, self._arrangement.substitution
        x.recording.once(self, partial(_ByColors, storage, substitution) if substitution else self._solves)(x, y)

    def adjoint(self) -> Operator:
        return self._solves().adjoint()

    def _solves(self) -> Operator:
        assert self._factors is not None
        triangles = self._factors.triangle("lower", unit_diagonal=True), self._factors.triangle("upper")
        solves = [MatrixOperator(each, self.device, False, SOLVE) for each in triangles]
        if (order := self._arrangement.order) is None:
            return Composition(*solves)
        with (place := Place.on(self.device)).allocating("making a permutation") as xp:
            pattern = Pattern(self.shape, xp.arange(len(order) + 1, dtype=order.dtype), order, 1)
            ones = Storage(place, pattern, xp.ones(len(order), self.dtype), shared_pattern=True)
        permutation = MatrixOperator(wrap(ones), self.device, True)
        return Composition(permutation, *solves, permutation.adjoint())


class _ByColors(Operator):
    fits_a_graph = True

    def __init__(self, factors: Storage, substitution: on_gpu.ColorSubstitution) -> None:
        self.shape, self.dtype, self.storages = factors.pattern.shape, factors.dtype, [factors]
        self._substitution = substitution
        self._launches: dict[tuple[int, int], list[Any]] = {}

    @contextmanager
    def ready(self, place: Place, dtype: DType, calls: int) -> Iterator[tuple[Apply, Hashable]]:
        with self.storages[0].reading(place, "applying incomplete factors"):
            yield self.apply, None

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        if (key := (x.data.ptr, y.data.ptr)) not in self._launches:
            self._launches[key] = self._substitution.launches(self.storages[0].values, x, y)
        for launch in self._launches[key]:
            launch(stream)


@untraced
def ilu0(A: Any, ordering: str = "auto", *, device: Any = None) -> Preconditioner:
    """Gives the incomplete LU factors with A's own pattern and its whole diagonal. A zero pivot is an error.

    `ordering` is "natural" or "colors". "auto" takes colours on a GPU where they serve, and else the natural order.
    """
    return made_from(A, device, lambda a, device: IncompleteFactors(a, device, ordering, is_cholesky=False))


@untraced
def ic0(A: Any, ordering: str = "auto", *, device: Any = None) -> Preconditioner:
    """Gives the incomplete Cholesky factors of a Hermitian definite A, as `ilu0` does.

    Where a pivot would change its sign, it enlarges the diagonal until none does, and `explain` says by how much.
    """
    return made_from(A, device, lambda a, device: IncompleteFactors(a, device, ordering, is_cholesky=True))
