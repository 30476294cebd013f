"""Conjugate gradients, for a Hermitian definite matrix and preconditioner."""

from __future__ import annotations

from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Recording, Status
from plait._linalg.methods.method import Method
from plait._linalg.setting import Setting


class ConjugateGradients(Method):
    def __init__(self, setting: Setting, m: Operator | None, insists_on_definite: bool = False) -> None:
        """It often solves an indefinite system too, so by default only a curvature of zero stops it."""
        self._insists = insists_on_definite
        super().__init__(setting, m)

    def record(self, run: Recording) -> None:
        x, r, p = self.x, self.r, run.vector(self.length)
        rho, sign, insists = run.variable(), run.variable(), run.constant(self._insists)
        with run.section("start"):
            z = self.preconditioned(r)
            p.set(z)
            rho.set(r.dot(z).real)
            sign.set(0)
        with run.section("step"):
            q = self.a(p)
            curvature = p.dot(q).real
            run.stop_unless(curvature.is_finite(), Status.NOT_FINITE)
            run.stop_unless((abs(curvature) > 0) * (abs(rho) > 0), Status.BREAKDOWN)
            run.stop_unless(-sign * curvature * insists <= 0, Status.INDEFINITE)
            sign.set(curvature / abs(curvature))
            alpha = rho / curvature
            r -= alpha * q
            squares = r.dot(r)
            z = self.preconditioned(r, z)
            next_rho = (r.dot(z) if self.m else squares).real
            x += alpha * p  # in the pass that reads p anyway
            p.set(z + (next_rho / rho) * p)
            rho.set(next_rho)
            residual = squares.real.sqrt()
            run.end_iteration(residual, residual <= self.aim)
