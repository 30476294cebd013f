"""Thick-restart Lanczos, with locking.

One Krylov space holds only one eigenvector for each eigenvalue. So the vectors that have converged are locked, and a
search from a new random vector must then fail to find anything better, before they count as the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plait._errors import InvalidValueError
from plait._linalg.engine.recording import Status
from plait._linalg.errors import ConvergenceError
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.setting import Setting
from plait._linalg.spectra.filter import Filter
from plait._runtime.arrays import Array

_SCORES: dict[str, Callable[[Array], Array]] = {
    "LA": np.positive,
    "SA": np.negative,
    "LM": abs,
    "SM": lambda x: -abs(x),
}
# A Ritz vector with a residual of this share of its distance holds at most that share of a better eigenvector.
_PROOF = 1e-3
_FAR_FROM_DONE = 1e3  # in tolerances: then a new start with a filter pays
_SECONDS_BETWEEN_TESTS, _HOST_BYTES_A_SECOND = 2.5e-3, 1e10  # a test takes a sixth of that
_EQUAL = 64  # roundings, within which Ritz values count as one
_MOST_DOUBLINGS = 7  # of the least residual that is asked for
_LEAST_GAP = 4e-4  # of the spectrum, between the wanted values and those that a filter damps
_HIGHEST_FILTERED = 1e3  # beyond which the smaller values would lose digits


class _Ritz(NamedTuple):
    """These are the Ritz pairs of the basis's unlocked part, the best first."""

    values: Array
    vectors: Array  # in its coordinates
    couplings: Array  # to its next vector, whose sizes are the residuals


def _unmix(values: Array, vectors: Array, last_row: Array, distance: float) -> None:
    """Rotates the vectors of equal values so that only the last of them has a residual.

    Rounding keeps bringing in new copies of a repeated eigenvalue, and each would spoil those that had converged.
    """
    first = 0
    for end in range(1, len(values) + 1):
        if end == len(values) or abs(values[end] - values[first]) > distance:
            if end - first > 1:
                couplings = last_row @ vectors[:, first:end]
                vectors[:, first:end] @= np.linalg.qr(couplings.conj()[:, None], "complete")[0][:, ::-1]
            first = end


class Lanczos:
    """The basis starts with the vectors that earlier searches have found, and then this one's locked vectors."""

    def __init__(
        self, setting: Setting, count: int, room: int, seed: int, most_cycles: int, report: Callable[[int], object]
    ) -> None:
        self._setting, self._length, self._room, self._seed = setting, setting.a.shape[0], room, seed
        self._most_cycles, self._report = most_cycles, report
        self.basis = setting.basis(min(count + room, self._length))
        self.found = self.cycles = 0
        self.norm = 0.0  # of A, from below
        self.tests_symmetry = True
        self.may_filter = isinstance(setting.a, MatrixOperator)  # other products may cost more than the basis does

    def find(self, which: str, count: int, start: Array | None, tol: float) -> None:
        """Adds `count` eigenvectors to those that were found. For "SM" the basis must have room for the whole space."""
        self._which, self._count, self._tol, self._locked = which, count, tol, np.empty(0)
        self._bounds: tuple[float, float] | None = None
        self._use(Filter(), which)
        while True:
            self._begin(start)
            ritz, better = self._converge()
            # A user's start may lack the best vectors. But in DMRG, say, a second search would undo its gain.
            is_trusted = start is None or not (self.basis.is_invariant or isinstance(self._setting.a, MatrixOperator))
            self._lock(ritz, better)
            if len(self._locked) == count:
                # More vectors for the last value are not wanted.
                is_tied = not better or self._score(ritz.values[0]) <= self._score(self._locked[-1]) + self._tie
                if (is_tied and is_trusted) or self.found + count == self._length:
                    break
            start = None
        self.found += count

    @property
    def _first(self) -> int:
        return self.found + len(self._locked)

    def _use(self, polynomial: Filter, which: str) -> None:
        self._filter, self._score = polynomial, _SCORES[which]
        run = self._setting.recording()
        v = run.given(self.basis.newest)
        with run.section("step"):
            run.extend(self.basis, polynomial.record(self._setting.a, v))
        with run.section("measure"):
            run.extend(self.basis, run.vector(v.length).set(v))
        self._machine = self._setting.machine(run)

    def _begin(self, start: Array | None) -> None:
        """Starts after the locked vectors, from `start` or a random vector, made orthogonal to them."""
        basis, first = self.basis, self._first
        self._seed += 1
        self._setting.load(basis.newest, self._setting.noise(self._seed) if start is None else start)
        basis.begin(first)
        basis.grow(self._machine, 1, "measure")
        if not 0 < basis.r[first, first].real < math.inf:
            if start is None:
                raise ConvergenceError("eigsh found no vector that is orthogonal to those it has; ask for a smaller k")
            raise InvalidValueError("v0 is zero, or is not finite, or its norm overflows")
        basis.combine(np.eye(first + 1)[:, first:], basis.newest[None])
        basis.begin(first)

    def _converge(self) -> tuple[_Ritz, int]:
        """Restarts until the Ritz pairs that beat locked ones have converged. Gives those, and their number."""
        while True:
            ritz = self._advance()
            if self._filter.degree > 1 and self._has_failed(ritz):
                self._locked, self.may_filter = self._filter.eigenvalues(self._locked), False
                self._use(Filter(), self._which)
                self._begin(None)
                continue
            allowed, better = self._compare(ritz)
            if not better:
                allowed[0] = max(allowed[0], _PROOF * (self._score(self._locked[-1]) - self._score(ritz.values[0])))
            excess = (abs(ritz.couplings) / allowed)[: max(better, 1)]
            self._report(self.found + min(len(self._locked) + int((excess <= 1).sum()), self._count - 1))
            if self.basis.is_invariant or excess.max() <= 1:
                return ritz, better
            if self._steps_left():
                continue
            if (cycles := self.cycles + 1) >= self._most_cycles:
                raise ConvergenceError(
                    f"eigsh has not converged after maxiter={self._most_cycles} restarts; raise maxiter, ncv or tol",
                    iterations=cycles,
                )
            self.cycles = cycles
            if not (excess.max() > _FAR_FROM_DONE and self._sharpen_filter(ritz)):
                self._restart(ritz, min(max(better, 1) + (len(ritz.values) - better) // 3, len(ritz.values) - 1))

    def _steps_left(self) -> int:
        return min(self._first + self._room, self._length) - self.basis.last

    def _steps_between_tests(self) -> int:
        """The first cycle is never cut short, so that a start near the wrong eigenvector can still leave it."""
        a, gpu = self._setting.a, self._setting.place.gpu
        if (not self.cycles and not self._first) or self._which == "SM":
            return self._room
        vector, matrix = self.basis.newest.nbytes, sum(each.nbytes for each in a.storages)
        seconds = (self._filter.degree * (matrix + 4 * vector) + self._room * vector) / (
            gpu.bytes_a_second if gpu else _HOST_BYTES_A_SECOND
        )
        return max(int(_SECONDS_BETWEEN_TESTS / seconds), 3)

    def _advance(self) -> _Ritz:
        basis, first = self.basis, self._first
        if basis.grow(self._machine, min(self._steps_left(), self._steps_between_tests()))[0] is Status.NOT_FINITE:
            raise ConvergenceError("eigsh met an infinity or a NaN in a product with A", iterations=self.cycles)
        basis.is_invariant |= basis.last == self._length
        hessenberg = basis.hessenberg(first)
        square = hessenberg[:-1]
        # The upper triangle has the products' rounding errors, which would keep the residuals from falling.
        values, vectors = np.linalg.eigh(square, UPLO="L")
        if self._filter.degree == 1:
            self.norm = max(self.norm, float(abs(values).max()))
            limit = max(10 * math.sqrt(self._setting.eps), self._tol) * self.norm
            if self.tests_symmetry and len(values) > 1 and abs(square - square.conj().T).max() > limit:
                raise InvalidValueError("A is not Hermitian, which eigsh needs")
        order = np.argsort(-self._score(values), kind="stable")
        values, vectors = values[order], vectors[:, order]
        _unmix(self._filter.eigenvalues(values), vectors, hessenberg[-1], _EQUAL * self._setting.eps * self.norm)
        return _Ritz(values, vectors, hessenberg[-1] @ vectors)

    def _compare(self, ritz: _Ritz) -> tuple[Array, int]:
        """Gives the residual that each pair may have, and how many of them belong among the best."""
        count, everything = self._count, np.concatenate([self._locked, ritz.values])
        best = everything[np.argsort(-self._score(everything), kind="stable")[:count]]
        # A vector's residual takes up some of the locked ones', so all get the tightest tolerance, and a margin.
        tolerance = self._tol * abs(self._filter.eigenvalues(best)).min() / (2 * math.sqrt(count))
        # In a tight cluster, rounding keeps the residuals from all being at their least at the same time.
        roundings = 2 ** min(self.cycles / 2, _MOST_DOUBLINGS)
        tolerance = max(tolerance, roundings * self._setting.eps * self.norm)
        size = self.norm if self._filter.degree == 1 else abs(everything).max()
        rounding = max(self._setting.eps * size, np.finfo(float).tiny)
        allowed = np.maximum(tolerance * self._filter.residual_share(ritz.values), rounding)
        self._tie = max(tolerance * self._filter.residual_share(best)[-1], 100 * rounding)
        scores = np.concatenate([self._score(self._locked) + self._tie, self._score(ritz.values)])
        return allowed, int((np.argsort(-scores, kind="stable")[:count] >= len(self._locked)).sum())

    def _rotate(self, factors: Array, first: int) -> None:
        """Replaces the vectors from `first` on by combinations of all."""
        combined = self._setting.place.xp.empty((factors.shape[1], self._length), self._setting.dtype)
        self.basis.combine(factors, combined)
        self.basis.vectors[first : first + len(combined)] = combined

    def _in_basis(self, vectors: Array) -> Array:
        return np.pad(vectors, ((self._first, 1), (0, 0)))

    def _restart(self, ritz: _Ritz, kept: int) -> None:
        basis, first = self.basis, self._first
        factors = np.pad(self._in_basis(ritz.vectors[:, :kept]), ((0, 0), (0, 1)))
        factors[-1, -1] = 1
        self._rotate(factors, first)
        basis.newest[...] = basis.vectors[first + kept]
        basis.begin(first + kept, np.vstack([np.diag(ritz.values[:kept]), ritz.couplings[:kept]]))

    def _lock(self, ritz: _Ritz, better: int) -> None:
        if not better:
            return
        values = np.concatenate([self._locked, ritz.values[:better]])
        order = np.argsort(-self._score(values), kind="stable")[: self._count]
        active = self._in_basis(ritz.vectors[:, :better])
        factors = np.hstack([np.eye(len(active))[:, self.found : self._first], active])
        self._rotate(factors[:-1, order], self.found)
        self._locked = values[order]

    def _has_failed(self, ritz: _Ritz) -> bool:
        """Says whether an eigenvalue lies far beyond the bounds that the filter was made for."""
        is_one_sided = self._score is not abs
        return bool(
            abs(ritz.values).max() > _HIGHEST_FILTERED or (is_one_sided and self._score(ritz.values).min() < -2)
        )

    def _sharpen_filter(self, ritz: _Ritz) -> bool:
        """Starts anew from the best Ritz vectors, if their values now allow a filter of twice the degree."""
        count, old, which = self._count, self._filter, self._which
        if not self.may_filter or len(self._locked) or len(ritz.values) < count + 4:
            return False
        values = old.eigenvalues(ritz.values)
        if not self._bounds:
            margins = abs(ritz.couplings) + 0.01 * np.ptp(values)
            self._bounds = (values - margins)[values.argmin()], (values + margins)[values.argmax()]
        # Ritz values lie within the eigenvalues of the same rank, so all that are wanted lie beyond the edge.
        edge, (low, high) = values[count + 1], self._bounds
        side = np.sign(edge) if which == "LM" else 1 if which == "LA" else -1
        best, last = _SCORES[which](values[[0, count - 1]])
        edge = side * min(side * edge, last - max(_LEAST_GAP * (high - low), (best - last) / 10))
        if which == "LM" and side * edge <= 0:
            return False
        if which == "LM" and -low < 0.9 * edge > 0:
            which = "LA"
        elif which == "LM" and high < -0.9 * edge > 0:
            which = "SA"
        other_end = {"LA": low, "SA": high, "LM": -edge}[which]
        is_beyond = old.degree == 1 or abs(ritz.values[count + 1]) > 1
        if not is_beyond or edge == other_end:
            return False
        new = Filter.between(other_end, edge, values[0])
        if new.degree < max(3, 2 * old.degree):
            return False
        self.basis.combine(self._in_basis(ritz.vectors[:, : count + 2].sum(axis=1)[:, None]), self.basis.newest[None])
        self._use(new, which)
        self._begin(self.basis.newest)
        return True
