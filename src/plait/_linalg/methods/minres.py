"""Paige and Saunders' MINRES, for a Hermitian matrix and a positive definite preconditioner."""

from __future__ import annotations

from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Recording, Status, Vector
from plait._linalg.methods.method import Method, norm
from plait._linalg.setting import Setting


class Minres(Method):
    def __init__(self, setting: Setting, m: Operator | None, shift: float = 0.0) -> None:
        self._shift = shift
        super().__init__(setting, m)

    def product(self, x: Vector) -> Vector:
        y = self.a(x)
        if self._shift:
            y -= x.recording.constant(self._shift) * x
        return y

    def record(self, run: Recording) -> None:
        # u has the Lanczos vectors, v = M u, and w has the directions.
        u, last_u, w, last_w, next_w = (run.vector(self.length) for _ in range(5))
        x, r, v = self.x, self.r, run.vector(self.length) if self.m else u
        beta, cosine, sine, delta_bar, epsilon, phi_bar, size = (run.variable() for _ in range(7))
        with run.section("start"):
            y = self.preconditioned(r)
            squares = r.dot(y).real
            run.stop_unless(squares > 0, Status.INDEFINITE)
            phi_bar.set(squares.sqrt())
            u.set((1 / phi_bar) * r)
            if self.m:
                v.set((1 / phi_bar) * y)
            for vector in (last_u, w, last_w):
                vector.set(None)
            for scalar in (beta, sine, delta_bar, epsilon, size):
                scalar.set(0)
            cosine.set(-1)
        with run.section("step"):
            q = self.product(v)
            q -= beta * last_u
            alpha = v.dot(q).real
            q -= alpha * u
            y = self.preconditioned(q, y)
            squares = q.dot(y).real
            run.stop_unless(squares.is_finite(), Status.NOT_FINITE)
            run.stop_unless(-squares <= 0, Status.INDEFINITE)
            beta.set(squares.sqrt())

            # The last rotation acts on the new column, and a new one clears its lowest entry.
            delta, gamma_bar = cosine * delta_bar + sine * alpha, sine * delta_bar - cosine * alpha
            gamma = gamma_bar.hypot(beta)
            size.set(size.or_larger(alpha.hypot(beta)))
            run.stop_unless(gamma > self.setting.eps * size, Status.BREAKDOWN)
            next_w.set((1 / gamma) * v - (epsilon / gamma) * last_w - (delta / gamma) * w)
            epsilon.set(sine * beta)
            delta_bar.set(-cosine * beta)
            cosine.set(gamma_bar / gamma)
            sine.set(beta / gamma)
            x += (cosine * phi_bar) * next_w
            phi_bar.set(sine * phi_bar)

            last_w.set(w)
            w.set(next_w)
            last_u.set(u)
            u.set((1 / beta) * q)
            residual = phi_bar
            if self.m:  # then that is the residual in M's norm
                v.set((1 / beta) * y)
                residual = norm(r.set((sine * sine) * r - (phi_bar * cosine) * u))
            run.end_iteration(residual, residual <= self.aim)
