"""Fong and Saunders' LSMR, for least squares. The names are those of their paper."""

from __future__ import annotations

import math
from typing import Any

from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidTypeError
from plait._linalg.engine.recording import Recording, Scalar
from plait._linalg.methods.method import norm, safe_scale
from plait._linalg.methods.systems import right_sides
from plait._linalg.setting import Setting, checked_count, checked_real, checked_tolerance, options_of
from plait._runtime.arrays import Array
from plait._runtime.hook import untraced

# Why it has stopped, by SciPy's numbers.
_NOTHING_TO_DO, _SOLVED, _MINIMISED, _ILL_CONDITIONED, _SOLVED_TO_ROUNDING, _MINIMISED_TO_ROUNDING = range(6)
_SINGULAR, _FAILED = 6, 7


def _rotation(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    length = a.hypot(b)
    return a / length, b / length, length


class Lsmr:
    def __init__(self, setting: Setting, damp: float, atol: float, btol: float, conlim: float) -> None:
        self._setting, self._a, self._adjoint = setting, setting.a, setting.a.adjoint()
        self._tolerances, run = (atol, btol, conlim), setting.recording()
        rows, columns = self._a.shape
        self._b, self._x, self._x0 = run.output(rows), run.output(columns), run.output(columns)
        self._u, self._v, self._h, self._h_bar = run.vector(rows), *(run.vector(columns) for _ in range(3))
        self._damp = run.constant(damp)
        self._b_norm, self._r_norm, self._ar_norm, self._x_norm, self._a_norm, self._condition, self._factor = (
            run.variable() for _ in range(7)
        )
        self._record_check(run)
        self._record_steps(run, *map(run.constant, self._tolerances))
        self.machine = setting.machine(run)

    def _record_check(self, run: Recording) -> None:
        """The check finds the true norms of the damped problem, and leaves u = b - A x and v = A.H u - damp**2 step."""
        x, u, v, step, damp = self._x, self._u, self._v, self._h, self._damp
        with run.section("rescale"):
            for vector in (self._b, x, self._x0):
                vector.set(self._factor * vector)
        with run.section("check"):
            u.set(self._b - self._a(x))
            of_b, of_u = self._b.dot(self._b), u.dot(u)
            step.set(x - self._x0)
            v.set(self._adjoint(u) - (damp * damp) * step)
            of_v, of_x, of_step = v.dot(v), x.dot(x), step.dot(step)
            self._b_norm.set(of_b.real.sqrt())
            self._r_norm.set(of_u.real.sqrt().hypot(damp * of_step.real.sqrt()))
            self._ar_norm.set(of_v.real.sqrt())
            self._x_norm.set(of_x.real.sqrt())

    def _record_steps(self, run: Recording, atol: Scalar, btol: Scalar, conlim: Scalar) -> None:
        x, u, v, h, h_bar = self._x, self._u, self._v, self._h, self._h_bar
        alpha, alpha_bar, zeta_bar, beta_dd, largest, least_reciprocal, entries = (run.variable() for _ in range(7))
        start_as_one = rho, rho_bar, c_bar, rho_d = [run.variable() for _ in range(4)]
        start_as_zero = s_bar, zeta, beta_d, tau_tilde, theta_tilde, lost = [run.variable() for _ in range(6)]
        with run.section("start"):
            beta_dd.set(self._r_norm)
            zeta_bar.set(self._ar_norm)
            for each in (alpha, alpha_bar, entries, self._a_norm):
                each.set(self._ar_norm / self._r_norm)
            for each in (*start_as_zero, largest, least_reciprocal):
                each.set(0)
            for each in (*start_as_one, self._condition):
                each.set(1)
            u.set((1 / self._r_norm) * u)
            h.set(v.set((1 / self._ar_norm) * v))
            h_bar.set(None)

        with run.section("step"):
            # Golub and Kahan's bidiagonalisation. u is scaled only where it is read.
            u.set(self._a(v) - alpha * u)
            of_u = u.dot(u)
            product, beta = self._adjoint(u), of_u.real.sqrt()
            alpha.set(norm(v.set((1 / beta) * product - beta * v)))
            u.set((1 / beta) * u)
            v.set((1 / alpha) * v)

            c_hat, s_hat, alpha_hat = _rotation(alpha_bar, self._damp)
            c, s, next_rho = _rotation(alpha_hat, beta)
            theta, theta_bar, rho_temp = s * alpha, s_bar * next_rho, c_bar * next_rho
            next_c_bar, next_s_bar, next_rho_bar = _rotation(rho_temp, theta)
            next_zeta = next_c_bar * zeta_bar
            h_bar.set(h - (theta_bar / rho * (next_rho / rho_bar)) * h_bar)
            x += (next_zeta / next_rho / next_rho_bar) * h_bar
            h.set(v - (theta / next_rho) * h)
            of_x = x.dot(x)

            # The estimates of the norms.
            beta_acute = c_hat * beta_dd
            lost.set(lost.hypot(s_hat * beta_dd))
            c_tilde, s_tilde, rho_tilde = _rotation(rho_d, theta_bar)
            tau_tilde.set((zeta - theta_tilde * tau_tilde) / rho_tilde)
            theta_tilde.set(s_tilde * next_rho_bar)
            rho_d.set(c_tilde * next_rho_bar)
            beta_d.set(c_tilde * c * beta_acute - s_tilde * beta_d)
            beta_dd.set(-s * beta_acute)
            r_norm = lost.hypot(beta_d - (next_zeta - theta_tilde * tau_tilde) / rho_d).hypot(beta_dd)
            a_norm = entries.hypot(beta)
            self._a_norm.set(a_norm)
            entries.set(a_norm.hypot(alpha))
            self._condition.set(largest.or_larger(rho_temp) * least_reciprocal.or_larger(1 / rho_temp))
            largest.set(largest.or_larger(next_rho_bar))
            least_reciprocal.set(least_reciprocal.or_larger(1 / next_rho_bar))

            alpha_bar.set(c * alpha)
            zeta_bar.set(-next_s_bar * zeta_bar)
            carried = (rho, rho_bar, c_bar, s_bar, zeta), (next_rho, next_rho_bar, next_c_bar, next_s_bar, next_zeta)
            for variable, value in zip(*carried, strict=True):
                variable.set(value)
            eps, size = self._setting.eps, a_norm * of_x.real.sqrt()
            is_solved = r_norm <= btol.or_larger(eps) * self._b_norm + atol.or_larger(eps) * size
            is_minimised = abs(zeta_bar) <= atol.or_larger(eps) * a_norm * r_norm
            run.end_iteration(r_norm, is_solved + is_minimised + (self._condition * (1 / conlim).or_larger(eps) > 1))

    def solve(self, b: Array, x0: Array | None, most: int, report: Any) -> tuple[Any, ...]:
        setting, machine, x = self._setting, self.machine, self.machine.array(self._x)
        setting.load(machine.array(self._b), b)
        if x0 is None:
            x.fill(0)
        else:
            setting.load(x, x0)
        machine.array(self._x0)[...] = x
        machine.run("check")
        if (scale := safe_scale(setting, machine.array(self._b), machine[self._b_norm])) != 1:
            self._rescale(scale)
            machine.run("check")
        if not machine[self._b_norm]:
            x.fill(0)
            return x, _NOTHING_TO_DO, 0, 0.0, 0.0, 0.0, 1.0, 0.0
        iterations, reason = 0, _NOTHING_TO_DO
        machine.run("start")
        if machine[self._ar_norm]:
            for _, residuals in machine.iterate("step", most):
                report(iterations := iterations + len(residuals), most)
            machine.run("check")
            reason = self._reason()
        r_norm, ar_norm, x_norm = (machine[each] / scale for each in (self._r_norm, self._ar_norm, self._x_norm))
        if scale != 1:
            self._rescale(1 / scale)
        return x, reason, iterations, r_norm, ar_norm, machine[self._a_norm], machine[self._condition], x_norm

    def _rescale(self, factor: float) -> None:
        self.machine[self._factor] = factor
        self.machine.run("rescale")

    def _reason(self) -> int:
        """Tests the true norms, and not their estimates."""
        machine, (atol, btol, conlim), eps = self.machine, self._tolerances, self._setting.eps
        b_norm, r_norm, ar_norm, a_norm = (
            machine[each] for each in (self._b_norm, self._r_norm, self._ar_norm, self._a_norm)
        )
        size, condition = a_norm * machine[self._x_norm], machine[self._condition]
        rounding = 100 * eps * (b_norm + size)
        tests = {
            _FAILED: not math.isfinite(size + r_norm),
            _SOLVED: r_norm <= btol * b_norm + atol * size,
            _MINIMISED: ar_norm <= atol * a_norm * r_norm,
            _ILL_CONDITIONED: 0 < conlim <= condition,
            _SOLVED_TO_ROUNDING: r_norm <= btol * b_norm + atol * size + rounding,
            _MINIMISED_TO_ROUNDING: ar_norm <= a_norm * (atol * r_norm + rounding),
            _SINGULAR: condition * eps >= 1,
        }
        return next((reason for reason, holds in tests.items() if holds), _FAILED)


@untraced
def lsmr(
    A: Any, b: Any, damp: float = 0.0, atol: float = 1e-6, btol: float = 1e-6, conlim: float = 1e8,
    maxiter: int | None = None, show: bool = False, x0: Any = None, *,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """Minimises norm(b - A @ x)**2 + damp**2 * norm(x - x0)**2, for A of any shape.

    Gives SciPy's (x, istop, itn, normr, normar, norma, conda, normx). `istop` is decided by the true `normr` and
    `normar`, and is 7 for any failure. For a b with several columns, all but x are tuples with an entry for each.
    """
    if b is None:
        raise InvalidTypeError("b is None; pass an array")
    setting = Setting(A, {"b": b, "x0": x0}, options_of(device, stream, deterministic))
    tolerances = [checked_tolerance(*each) for each in ((atol, "atol"), (btol, "btol"), (conlim, "conlim"))]
    most, length = checked_count(maxiter, "maxiter", min(setting.a.shape)), setting.a.shape[1]
    check_progress(progress)
    with setting.working("lsmr"), reporting(progress or show, "lsmr") as report:
        sides, guesses = right_sides(setting, length)
        method = Lsmr(setting, checked_real(damp, "damp"), *tolerances)
        x, results = setting.place.result((length, len(guesses)), setting.dtype), []
        for column, guess in enumerate(guesses):
            x[:, column], *rest = method.solve(sides[:, column], guess, most, report)
            results.append(rest)
        if len(results) == 1:
            return setting.deliver(x[:, 0]), *results[0]
        return setting.deliver(x), *(tuple(each[place] for each in results) for place in range(7))
