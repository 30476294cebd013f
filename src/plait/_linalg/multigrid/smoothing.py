"""A level's smoother: two sweeps of weighted Jacobi, which together are a polynomial in A over its diagonal."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from plait._backends.shared.multigrid import BlockMatrix, Diagonal, Kind, Step
from plait._errors import UnsuitableMatrixError
from plait._linalg.multigrid.parts import matrices, prepared, times
from plait._linalg.preconditioners.jacobi import first_not_finite
from plait._runtime.arrays import Array
from plait._runtime.places import Place

Random: TypeAlias = Callable[[int], Array]  # gives the vector of a seed, as long as the first level

_STEPS, _MARGIN = 10, 1.1  # of the estimate of the largest eigenvalue
_NEARLY_HERMITIAN = 1e-5  # of a row's size
_DOMINANT = 2.2  # Gershgorin's bound, up to which the diagonal nearly dominates
_LOOSE = 1.22  # by which that bound is then too high at least, as a rule, on a level that a smoothed P has made
_ROW_OF_A_CHAIN = 6  # entries at most; its bound stays tight


class Smoother(NamedTuple):
    """The first factors are those of a level's weights, which bring A's eigenvalues to 1 at most."""

    title: str
    sweeps: tuple[float, float]
    of_prolongator: float
    of_correction: float  # where the aggregates are large, since the coarse level then underestimates it


# Its roots are those of the polynomial of the fourth kind (Lottes, 2023), which needs no lower bound, and which still
# damps eigenvalues up to 1.25.
CHEBYSHEV = Smoother("Chebyshev", (1 / math.sin(math.pi / 5) ** 2, 1 / math.sin(2 * math.pi / 5) ** 2), 1.5, 1.2)
L1_JACOBI = Smoother("l1-Jacobi", (2.3, 1.1), 4 / 3, 1.0)  # milder, for eigenvalues off the real axis


def diagonal_of(place: Place, a: BlockMatrix, noise: Array) -> Diagonal:
    """`noise` bounds the rounding in each diagonal entry. It is None for the user's matrix."""
    found: Diagonal = matrices(place).diagonal(place, a, noise)
    if math.isfinite(found.bound):
        return found
    if noise is not None:
        raise UnsuitableMatrixError(f"a coarse level of multigrid overflows {a.values.dtype}; scale the matrix")
    row = first_not_finite(place.xp, found.sums * abs(found.inverse)) or 0
    problem = f"{float(found.sizes[row])} on the diagonal" if math.isfinite(found.sums[row]) else "an infinity or a NaN"
    raise UnsuitableMatrixError(f"multigrid cannot smooth row {row}, which has {problem}; use ilu0 or factorize")


def smoother_for(place: Place, a: BlockMatrix, diagonal: Diagonal, random: Random) -> Smoother:
    """Only the speed depends on it, so one pair of vectors is test enough. Rows that fix an unknown do not count."""
    x, y = (diagonal.scales * random(seed) for seed in range(2))
    defect = abs(complex((y.conj() * times(place, a, x) - times(place, a, y).conj() * x).sum()))
    return CHEBYSHEV if defect <= _NEARLY_HERMITIAN * math.sqrt(len(x)) else L1_JACOBI


def chebyshev_weights(place: Place, a: BlockMatrix, diagonal: Diagonal, random: Random, is_smooth: bool) -> Array:
    """Gives the inverse diagonal, over the largest eigenvalue that A has with it."""
    if (largest := diagonal.bound) <= _DOMINANT:
        largest /= _LOOSE if is_smooth and a.pattern.mean_row > _ROW_OF_A_CHAIN else 1
    else:
        start = random(0) if len(random(0)) >= a.shape[0] else place.xp.tile(random(0), a.block[0])  # modes add rows
        v, w = start[: a.shape[0]] * diagonal.scales, place.xp.empty_like(diagonal.inverse)
        multiply = prepared(place, Step(Kind.PRODUCT, a, v, w))
        sums = matrices(place).lanczos(place, multiply, diagonal.inverse, v, w, _STEPS)
        squares, alongs = sums[np.logical_and.accumulate((sums[:, 0] > 0) & np.isfinite(sums).all(axis=1))].T
        if len(squares):
            tridiagonal = np.diag(alongs / squares) + np.diag(np.sqrt(squares[1:] / squares[:-1]), -1)
            largest = min(largest, _MARGIN * float(abs(np.linalg.eigvalsh(tridiagonal)).max()))
    return diagonal.inverse / max(largest, 1.0)


def l1_weights(place: Place, adjoint: BlockMatrix, diagonal: Diagonal) -> Array:
    """Each is one over the geometric mean of its row's and its column's sums, with the diagonal's phase."""
    xp = place.xp
    sums = xp.sqrt(diagonal.sums) * xp.sqrt(matrices(place).diagonal(place, adjoint, None).sums)
    return diagonal.inverse * xp.where(sums > 0, diagonal.sizes / sums, sums)


def relaxed_constant(place: Place, a: BlockMatrix, diagonal: Diagonal, weights: Array) -> Array:
    """Gives a near-null vector as a column, or None if the constant serves. Sweeps adapt that to the rows' scales."""
    if diagonal.bound <= _DOMINANT:
        return None
    x, y, b = place.xp.ones_like(weights), place.xp.empty_like(weights), place.xp.zeros_like(weights)
    for factor in CHEBYSHEV.sweeps * 2:
        prepared(place, Step(Kind.SWEEP, a, x, y, b, weights, factor))(place.stream)
        x, y = y, x
    return x.astype(np.promote_types(x.dtype, float), copy=False)[:, None]
