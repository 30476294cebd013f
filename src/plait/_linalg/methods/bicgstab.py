"""Van der Vorst's BiCGStab, preconditioned from the right."""

from __future__ import annotations

from plait._linalg.engine.recording import Recording, Status
from plait._linalg.methods.method import Method


class BiCgStab(Method):
    def record(self, run: Recording) -> None:
        x, r = self.x, self.r
        shadow, p = run.vector(self.length), run.vector(self.length)
        rho, can_go_on = run.variable(is_complex=True), run.variable()
        with run.section("start"):
            shadow.set((1 / self.residual) * r)
            p.set(r)
            rho.set(self.residual)
            can_go_on.set(1)
            direction = self.preconditioned(p)
        with run.section("step"):
            v = self.a(direction)
            curvature = shadow.dot(v)
            run.stop_unless(curvature.is_finite(), Status.NOT_FINITE)
            run.stop_unless(can_go_on * (abs(curvature) > 0), Status.BREAKDOWN)
            alpha = rho / curvature
            r -= alpha * v
            correction = self.preconditioned(r)
            t = self.a(correction)
            omega, length = t.dot(r), t.dot(t)
            omega = omega / length.real
            x += alpha * direction + omega * correction
            r -= omega * t
            squares, next_rho = r.dot(r), shadow.dot(r)
            residual, step = squares.real.sqrt(), next_rho / rho * alpha
            p.set(r + (step / omega) * p - step * v)
            self.preconditioned(p, direction)
            rho.set(next_rho)
            can_go_on.set((abs(omega) > 0) * (abs(next_rho) > self.setting.eps**2 * residual))
            run.end_iteration(residual, residual <= self.aim)
