"""The levels for one set of a matrix's values. A hierarchy never changes: an update makes another."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait._backends.shared.multigrid import BlockMatrix, Diagonal
from plait._linalg.multigrid.coarsening import Coarsening, coarsened
from plait._linalg.multigrid.parts import matrices, times
from plait._linalg.multigrid.smoothing import (
    CHEBYSHEV,
    Random,
    Smoother,
    chebyshev_weights,
    diagonal_of,
    l1_weights,
    relaxed_constant,
    smoother_for,
)
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place

MOST_DENSE_ROWS = 128  # as in dense_level.cu
_ROUNDINGS = 4  # of the terms of a coarse diagonal entry, that it must exceed


class Level(NamedTuple):
    """The last has no P and R. It has a dense `inverse` if it is small, and else it is only smoothed."""

    a: BlockMatrix
    weights: Array = None
    p: BlockMatrix | None = None
    r: BlockMatrix | None = None
    inverse: BlockMatrix | None = None

    def adjoint(self, place: Place) -> Level:
        adjoint = matrices(place).adjoint
        r, p, inverse = (each and adjoint(place, each, None) for each in (self.p, self.r, self.inverse))
        return Level(adjoint(place, self.a, None), None if self.weights is None else self.weights.conj(), p, r, inverse)

    def arrays(self) -> list[Array]:
        own = [
            one for each in (self.a, self.p, self.r, self.inverse) if each for one in (each.values, *each.pattern.csr)
        ]
        return own if self.weights is None else [*own, self.weights]


class TopLevel(NamedTuple):
    a: BlockMatrix
    diagonal: Diagonal
    smoother: Smoother

    @classmethod
    def of(cls, place: Place, a: BlockMatrix, random: Random, earlier: Hierarchy | None) -> TopLevel:
        diagonal = diagonal_of(place, a, None)
        return cls(a, diagonal, earlier.smoother if earlier else smoother_for(place, a, diagonal, random))


class Hierarchy:
    def __init__(self, place: Place, top: TopLevel, random: Random, modes: Array, earlier: Hierarchy | None) -> None:
        """It keeps the aggregates and patterns of an `earlier` one, and else finds them for the near-null `modes`."""
        (a, diagonal, self.smoother), may_narrow = top, True
        noise = diagonal.sizes * (_ROUNDINGS * float(np.finfo(a.values.dtype).eps))
        self.levels: list[Level] = []
        self.coarsenings: list[Coarsening] = [*earlier.coarsenings] if earlier else []
        self._of_adjoints: list[Pattern] = []
        while a.shape[0] > MOST_DENSE_ROWS:
            number, adjoint = len(self.levels), None
            diagonal = diagonal_of(place, a, noise) if number else diagonal
            may_narrow &= diagonal.may_narrow
            read = _narrowed(a) if may_narrow else a
            if self.smoother is CHEBYSHEV:
                is_smooth = number > 0 and self.coarsenings[number - 1].is_smoothed
                weights = chebyshev_weights(place, read, diagonal, random, is_smooth)
                if modes is None and not (earlier or number):
                    modes = relaxed_constant(place, a, diagonal, weights)
            else:
                adjoint = matrices(place).adjoint(place, a, earlier and earlier._of_adjoints[number])
                weights = l1_weights(place, adjoint, diagonal)
                self._of_adjoints.append(adjoint.pattern)
            p = r = None
            damped = self.smoother.of_prolongator * weights
            if number < len(self.coarsenings):
                p, r, coarse = self.coarsenings[number].matrices(place, a, adjoint, damped)
            elif found := not earlier and coarsened(place, a, adjoint, diagonal, damped, modes):
                coarsening, (p, r, coarse), modes = found
                self.coarsenings.append(coarsening)
            if may_narrow:
                weights, p, r = _in_single(weights), p and _narrowed(p), r and _narrowed(r)
            self.levels.append(Level(read, weights, p, r))
            if not r:
                return
            # A part of a singular matrix may shrink to one row, which then holds nothing but rounding.
            squares = place.xp.ascontiguousarray((r.values * r.values.conj()).real)
            a, noise = coarse, times(place, r._replace(values=squares), noise)
        self.levels.append(Level(a, inverse=_dense_inverse(place, a, noise)))

    def arrays(self) -> list[Array]:
        own = [one for each in self.levels for one in each.arrays()]
        own += [one for each in self.coarsenings for one in each.arrays()]
        return own + [one for each in self._of_adjoints for one in each.csr]


def _in_single(values: Array) -> Array:
    return values.astype(np.complex64 if values.dtype.kind == "c" else np.float32, copy=False)


def _narrowed(matrix: BlockMatrix) -> BlockMatrix:
    """A cycle may read its matrices in single precision, as long as the next level was made without that rounding.

    The cycle stays Hermitian and definite.
    """
    return matrix._replace(values=_in_single(matrix.values))


def _dense_inverse(place: Place, a: BlockMatrix, noise: Array) -> BlockMatrix:
    """It is a generalised inverse: an unknown whose pivot is within the `noise` stays zero."""
    xp, rows = place.xp, a.shape[0]
    pattern = Pattern(a.shape, xp.arange(0, rows**2 + 1, rows, "i"), xp.arange(rows**2, dtype="i") % rows, rows)
    return BlockMatrix(pattern, (1, 1), matrices(place).dense_inverse(place, a, noise))
