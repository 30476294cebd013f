"""The step from one level to the next: its aggregates and patterns, which an update keeps, and its matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from plait._backends.shared.multigrid import BlockMatrix, Diagonal, Tentative
from plait._linalg.multigrid.parts import aggregation, matrices
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import ProductProblem
from plait._runtime.arrays import Array
from plait._runtime.places import Place

_STRONG, _STRONG_BLOCK = 0.3, 0.05  # of a row's strongest connection
_MOST_NODES_LEFT = 0.8
# Smoothing fills the next level of a graph whose nodes are all near each other. These are shares of A's entries.
_MOST_TERMS, _MOST_ENTRIES = 64, 1.5


class Matrices(NamedTuple):
    p: BlockMatrix
    r: BlockMatrix
    coarse: BlockMatrix


class _TooFull(Exception):
    pass


class Coarsening:
    def __init__(self, tentative: Tentative, strengths: Array, of_adjoint: Array) -> None:
        """With no `strengths` P is not smoothed. With none `of_adjoint`, R is P's adjoint."""
        self._tentative, self._strengths, self._of_adjoint = tentative, strengths, of_adjoint
        self._patterns: dict[str, Pattern] = {}

    @property
    def is_smoothed(self) -> bool:
        return self._strengths is not None

    def arrays(self) -> list[Array]:
        aggregates, *of_modes = self._tentative
        own = [aggregates.of_nodes, *of_modes, self._strengths, self._of_adjoint]
        own += [one for each in self._patterns.values() for one in each.csr]
        return [each for each in own if each is not None]

    def matrices(self, place: Place, a: BlockMatrix, adjoint: BlockMatrix | None, weights: Array) -> Matrices:
        """The first call finds the patterns. With an `adjoint`, R is smoothed by that, as Petrov-Galerkin has it."""
        found: dict[str, Pattern] = {}

        def made(name: str, function: Callable[..., BlockMatrix], *operands: object) -> BlockMatrix:
            matrix = function(place, *operands, self._patterns.get(name))
            found[name] = self._patterns.get(name, matrix.pattern)
            return matrix._replace(pattern=found[name])

        def product(name: str, left: BlockMatrix, right: BlockMatrix) -> BlockMatrix:
            problem = ProductProblem(place, a.values.dtype, False, left.pattern, right.pattern, None)
            if 0 < most < left.pattern.nnz * right.pattern.longest_row and problem.most_terms > most:
                raise _TooFull
            return made(name, matrices(place).product, left, right)

        most = _MOST_TERMS * a.pattern.nnz * (self.is_smoothed and not self._patterns)
        prolongator = aggregation(place).prolongator
        p = left = made("P", prolongator, a, self._tentative, self._strengths, weights)
        if self._of_adjoint is not None:
            left = made("left", prolongator, adjoint, self._tentative, self._of_adjoint, weights.conj())
        r = made("R", matrices(place).adjoint, left)
        coarse = product("RAP", r, product("AP", a, p))
        if most and coarse.pattern.nnz > _MOST_ENTRIES * a.pattern.nnz:
            raise _TooFull
        self._patterns = found
        return Matrices(p, r, coarse)


def coarsened(
    place: Place, a: BlockMatrix, adjoint: BlockMatrix | None, diagonal: Diagonal, weights: Array, modes: Array
) -> tuple[Coarsening, Matrices, Array] | None:
    """Gives the next level's near-null vectors last. It gives None if that level would be empty, or hardly smaller."""
    backend, scales = aggregation(place), diagonal.scales
    threshold = _STRONG if a.block[0] == 1 else _STRONG_BLOCK
    strengths, keys = backend.strengths(place, a, scales, diagonal.inverse, threshold)
    aggregates, factors, coarse_modes = backend.aggregates(place, a.pattern, strengths, keys), None, None
    if not 0 < aggregates.total <= _MOST_NODES_LEFT * a.pattern.shape[0]:
        return None
    if modes is not None:
        modes = modes * (scales > 0)[:, None]  # a node may have some of its unknowns fixed
        factors, coarse_modes = backend.orthonormal_modes(place, aggregates, modes)
    tentative = Tentative(aggregates, modes, factors)
    of_adjoint = adjoint and backend.strengths(place, adjoint, scales, diagonal.inverse, threshold)[0]
    try:
        coarsening = Coarsening(tentative, strengths, of_adjoint)
        return coarsening, coarsening.matrices(place, a, adjoint, weights), coarse_modes
    except _TooFull:
        coarsening = Coarsening(tentative, None, None)
    return coarsening, coarsening.matrices(place, a, adjoint, weights), coarse_modes
