"""`expm_multiply`, by Arnoldi's process with time steps that adapt. It needs no norm or trace of A."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.operands import is_sparse
from plait._linalg.engine.recording import Status
from plait._linalg.errors import ConvergenceError
from plait._linalg.methods.method import norm, safe_scale
from plait._linalg.setting import Setting, checked_count, checked_real, options_of
from plait._runtime.arrays import Array
from plait._runtime.pytorch.hook import untraced

_SIZES = 10, 20, 30  # of the basis, at which it is tried
_ROUNDINGS = 2  # the error of a time step, beside its result


class _Projection:
    """This is A on a Krylov space. The last row gives the error, as in Saad's corrected scheme."""

    def __init__(self, hessenberg: Array, is_invariant: bool, sign: float) -> None:
        size, self._is_invariant = hessenberg.shape[1], is_invariant
        # Without the shift, a result that decays would be lost beside the error's own constant mode.
        self.rate = float(np.linalg.eigvals(sign * hessenberg[:size]).real.max())
        self._matrix = np.pad(sign * hessenberg - self.rate * np.eye(size + 1, size), ((0, 0), (0, 1)))

    def after(self, time: float) -> tuple[Array, float]:
        """Gives the result's coordinates, less a factor exp(rate * time), and its relative error."""
        with np.errstate(all="ignore"):
            column = scipy.linalg.expm(time * self._matrix)[:, 0]
            error = float((0 if self._is_invariant else abs(column[-1])) / np.linalg.norm(column[:-1]))
        return column[:-1], error if np.isfinite(column).all() and error >= 0 else math.inf


class _Propagator:
    """The vector is kept at unit length, with the logarithm of its true one beside it."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._tolerance = setting, _ROUNDINGS * setting.eps
        self._sizes = sorted({min(size, setting.a.shape[0]) for size in _SIZES})
        self._basis, run = setting.basis(self._sizes[-1]), setting.recording()
        v, self._norm, self._factor = run.given(self._basis.newest), run.variable(), run.variable()
        with run.section("rescale"):
            self._norm.set(norm(v.set(self._factor * v)))
        with run.section("step"):
            run.extend(self._basis, setting.a(v))
        self._machine = setting.machine(run)

    def _rescale(self, factor: float) -> float:
        self._machine[self._factor] = factor
        self._machine.run("rescale")
        return float(self._machine[self._norm])

    def load(self, b: Array) -> None:
        self._setting.load(self._basis.newest, b)
        length = self._rescale(scale := safe_scale(self._setting, self._basis.newest, self._rescale(1)))
        if not math.isfinite(length):
            raise InvalidValueError("B has an infinity or a NaN")
        self._log_length, self._step = math.log(length) - math.log(scale) if length else -math.inf, math.inf
        self._rescale(1 / length if length else 1)

    def result(self, out: Array) -> None:
        self._basis.vectors[0] = self._basis.newest
        with np.errstate(all="ignore"):
            self._rescale(float(np.exp(self._log_length)))
        out[...], self._basis.newest[...] = self._basis.newest, self._basis.vectors[0]

    def advance(self, time: float, report: Callable[[float], object]) -> None:
        left = abs(time)
        while left and self._log_length > -math.inf:
            step, projection, coordinates = self._next_step(left, math.copysign(1, time))
            length = float(np.linalg.norm(coordinates))
            self._basis.combine(coordinates[:, None] * (self._basis.r[0, 0] / length), self._basis.newest[None])
            self._log_length += projection.rate * step + math.log(length)
            left = 0 if step == left else left - step
            report(step)

    def _next_step(self, left: float, sign: float) -> tuple[float, _Projection, Array]:
        basis = self._basis
        basis.begin()
        for size in self._sizes if left < 2 * self._step else self._sizes[-1:]:
            if basis.grow(self._machine, size - basis.last)[0] is Status.NOT_FINITE:
                raise ConvergenceError("expm_multiply met an infinity or a NaN in a product with A")
            is_invariant = basis.is_invariant or basis.last == basis.length
            projection = _Projection(basis.hessenberg(), is_invariant, sign)
            step = left if is_invariant else min(left, 2 * self._step)
            coordinates, error = projection.after(step)
            if error <= self._tolerance or is_invariant:
                break
        while error > self._tolerance:
            step *= min(max((self._tolerance / error) ** (1 / basis.last), 0.1), 0.9)
            if left - step == left:
                raise ConvergenceError("expm_multiply's time steps are too short to end; A times the time is too large")
            coordinates, error = projection.after(step)
        self._step = step if step < left else self._step
        return step, projection, coordinates


@untraced
def expm_multiply(
    A: Any, B: Any, start: float | None = None, stop: float | None = None, num: int | None = None,
    endpoint: bool | None = None, traceA: Any = None, *,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> Any:  # fmt: skip
    """Gives expm(A) @ B. With the arguments of `numpy.linspace`, it gives expm(t A) @ B for each t along a first axis.

    `traceA` is not needed.
    """
    if B is None or is_sparse(B):
        raise InvalidTypeError(f"B is a {type(B).__name__}; pass a dense array, such as a sparse one's toarray()")
    setting = Setting(A, {"B": B}, options_of(device, stream, deterministic))
    length, dense = setting.require_square("expm_multiply"), setting.dense["B"]
    is_single = start is stop is num is endpoint is None
    times = [1.0] if is_single else _times(start, stop, num, endpoint)
    check_progress(progress)
    with setting.working("expm_multiply"), reporting(progress, "expm_multiply") as report:
        columns, steps = setting.columns("B", length), np.diff([0.0, *times]).tolist()
        result, done = setting.place.result((len(times), *columns.shape), setting.dtype), 0.0
        propagator, whole = _Propagator(setting), sum(map(abs, steps)) * columns.shape[1]

        def count(step: float) -> None:
            nonlocal done
            report(round(100 * (done := done + step) / whole), 100)

        for column in range(columns.shape[1] if length else 0):
            for place, step in enumerate(steps):
                # A step back would undo decay, and magnify the rounding errors that did not decay.
                starts_anew = not place or step * times[place - 1] < 0
                if starts_anew:
                    propagator.load(columns[:, column])
                propagator.advance(times[place] if starts_anew else step, count)
                propagator.result(result[place, :, column])
        assert dense
        return setting.deliver(result.reshape(dense.shape if is_single else (len(times), *dense.shape)))


def _times(start: Any, stop: Any, num: Any, endpoint: Any) -> list[float]:
    ends = checked_real(start, "start"), checked_real(stop, "stop")
    if not all(map(math.isfinite, ends)):
        raise InvalidValueError(f"start={start!r} and stop={stop!r} must be finite")
    return np.linspace(*ends, checked_count(num, "num", 50), endpoint=endpoint is None or bool(endpoint)).tolist()
