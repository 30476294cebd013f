"""Eigenvalues near a shift, which lie at the ends of the spectrum of (A - shift I)^-1."""

from __future__ import annotations

import copy
from collections.abc import Callable

import numpy as np

from plait._errors import InvalidValueError, UnsuitableMatrixError
from plait._linalg.application import Application
from plait._linalg.engine.operator import Operator
from plait._linalg.errors import ConvergenceError
from plait._linalg.matrix_operator import MatrixOperator, snapshot
from plait._linalg.preconditioners.direct import Factors
from plait._linalg.setting import Setting
from plait._linalg.spectra.lanczos import Lanczos
from plait._linalg.spectra.residuals import are_converged, rayleigh_quotients
from plait._linalg.symmetry import has_hermitian_entries
from plait._matrix.matrix import SparseMatrix
from plait._ops.entries.constructors import eye
from plait._runtime.arrays import Array
from plait._runtime.devices import device_name

_WIDEST_RANGE = 1e4  # of the inverse's eigenvalues that one search can rank


class ShiftInvert:
    """Use it while `setting` is `working`. `make` gives a search with another setting's operator."""

    def __init__(self, setting: Setting, count: int, start: Array | None, tol: float) -> None:
        if not isinstance(setting.a, MatrixOperator):
            raise InvalidValueError(
                "sigma needs A's entries. Pass a sparse matrix, or else an operator that solves with A - sigma I"
            )
        self._setting, self._count, self._start, self._tol = setting, count, start, tol
        self._a = snapshot(setting.a.matrix, setting.device)
        self.size = float(abs(self._a).sum(axis=1).max()) or 1.0  # A's norm, from above
        if not np.isfinite(self.size):
            raise InvalidValueError("A has an infinity or a NaN")
        if not has_hermitian_entries(setting, self._a):
            raise InvalidValueError("A is not Hermitian, which eigsh needs")

    def find(self, make: Callable[[Setting], Lanczos], shift: float, which: str) -> tuple[Lanczos, Array]:
        """Gives A's eigenvalues, in the order of the first vectors of the basis. `which` ranks 1 / (value - shift)."""
        setting, count = self._setting, self._count
        shifted = self._a - shift * eye(self._a.shape[0], dtype=setting.dtype, device=device_name(setting.device))
        if which == "SM":  # those farthest from the shift, which need no inverse
            lanczos = make(self._with(MatrixOperator(shifted, setting.device, setting.options.deterministic)))
            return lanczos, self._add(lanczos, "LM", count, shift, None)
        inverse = self._inverse(shifted, shift)
        lanczos = make(self._with(inverse))
        lanczos.tests_symmetry = False  # near an eigenvalue, the solves' errors would fail it
        ends = [("LA", count - count // 2), ("SA", count // 2)] if which == "BE" else [(which, count)]
        for end, more in ends[:count]:
            values = self._add(lanczos, end, more, shift, inverse)
        return lanczos, values

    def _with(self, operator: Operator) -> Setting:
        other = copy.copy(self._setting)
        other.a = operator
        return other

    def _inverse(self, shifted: SparseMatrix, shift: float) -> Factors:
        factors = Factors(shifted, self._setting.device, self._setting.options.deterministic)
        try:
            factors.update()
        except UnsuitableMatrixError as error:
            raise UnsuitableMatrixError(
                f"sigma={shift:g} is an eigenvalue of A, or too near one for {shifted.dtype}; move it a little, as to "
                f"{shift - self.size * self._setting.eps**0.5:.12g}"
            ) from error
        return factors

    def _add(self, lanczos: Lanczos, which: str, count: int, shift: float, inverse: Factors | None) -> Array:
        """Finds `count` more pairs, and gives all values so far.

        An eigenvalue very near the shift drowns the others in its rounding. They are then sought again without it.
        """
        goal, tol = lanczos.found + count, self._tol
        while True:
            first = lanczos.found
            lanczos.norm = 0.0
            lanczos.find(which, goal - first, None if first else self._start, tol)
            values, shares, are_good = self._checked(lanczos, shift, inverse)
            if inverse and not are_good.all():
                self._purify(lanczos, inverse, first)
                values, shares, are_good = self._checked(lanczos, shift, inverse)
            distances = abs(values[first:] - shift)
            are_good[first:] &= tol * distances <= 2 * self._tol * abs(values[first:])  # the search's tol is of those
            if inverse:
                are_good[first + 1 :] &= distances[1:] <= _WIDEST_RANGE * distances[0]
            if are_good.all():
                return values
            lanczos.found = max(int(are_good.argmin()), first)
            if lanczos.found == first and not (tol or lanczos.may_filter):
                raise ConvergenceError(
                    f"eigsh's vectors have a residual of {shares.max():.1e} of A's norm, which misses "
                    f"tol={self._tol:g}; move sigma away from A's nearest eigenvalue, or raise tol",
                    iterations=lanczos.cycles,
                    residuals=shares * (self.size + abs(shift)),
                )
            if lanczos.found == first:
                tol, lanczos.may_filter = 0, False

    def _purify(self, lanczos: Lanczos, inverse: Factors, first: int) -> None:
        """Does a step of inverse iteration, since a residual that is small in the inverse may be large in A."""
        vectors, product = lanczos.basis.vectors, Application(self._setting, inverse)
        with np.errstate(all="ignore"):
            for row in range(first, lanczos.found):
                w = product.of(vectors[row])
                w = w / abs(w).max()
                for _ in range(2 * bool(row)):
                    w -= (vectors[:row] @ w.conj()).conj() @ vectors[:row]
                vectors[row] = w / (abs(w) ** 2).sum() ** 0.5

    def _checked(self, lanczos: Lanczos, shift: float, inverse: Factors | None) -> tuple[Array, Array, Array]:
        size = self.size + abs(shift)
        values, shares = rayleigh_quotients(self._setting, lanczos, size)
        if inverse:  # A's own would magnify the rounding in rows that are far larger than the others, as penalties are
            with np.errstate(all="ignore"):
                values = shift + 1 / rayleigh_quotients(self._with(inverse), lanczos, 1.0)[0]
        return values, shares, are_converged(self._setting, values / size, shares, self._tol) & np.isfinite(values)
