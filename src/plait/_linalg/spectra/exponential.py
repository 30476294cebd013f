"""`expm_multiply`, by Taylor's series over short steps of time, after Al-Mohy and Higham.

A Krylov basis would need fewer products for a stiff A, but it mixes the rows' scales, and so loses every digit on some
matrices that are far from normal. Each step here checks its own terms, so an estimate of A's size is enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.operands import is_sparse
from plait._linalg.engine.recording import Status
from plait._linalg.errors import ConvergenceError
from plait._linalg.matrix_operator import MatrixOperator, snapshot
from plait._linalg.methods.method import norm, safe_scale
from plait._linalg.setting import Setting, checked_count, checked_real, options_of
from plait._runtime.arrays import Array
from plait._runtime.hook import untraced
from plait._runtime.numbers.scalars import host_number, plain_scalar

_POWER_STEPS = 4
_LONGEST_STEP, _MOST_TERMS = 8.0, 64  # the step is in units of one over A's spectral radius
_MOST_STEPS = 1e8


class _Propagator:
    """The result so far is y times exp(`_exponent`), so that y stays in range however it grows or decays."""

    def __init__(self, setting: Setting, shift: complex) -> None:
        self._setting, self._shift, length, run = setting, shift, setting.a.shape[0], setting.recording()
        self._most_cancellation = 1000 if setting.eps < 1e-10 else 50  # of a step's largest term, over its result
        self._y = y = run.output(length)
        before, term = run.vector(length), run.vector(length)
        mean, count, last = run.variable(is_complex=True), run.variable(), run.variable()
        self._step, self._factor, self._norm, self._largest = (run.variable() for _ in range(4))
        with run.section("rescale"):
            self._norm.set(norm(y.set(self._factor * y)))
        with run.section("power"):
            y.set((1 / self._norm) * y)
            self._norm.set(norm(y.set(setting.a(y, term) - mean * y)))
            run.end_iteration(self._norm, self._norm <= 0)
        for name in ("start", "start_again"):
            with run.section(name):
                term.set(y.set(before.set((1 / self._norm) * y) if name == "start" else before))
                count.set(0)
                last.set(1)
                self._largest.set(1)
        with run.section("step"):
            count.set(count + 1)
            factor = self._step / count
            term.set(factor * setting.a(term) - (factor * mean) * term)
            y += term
            of_term, of_y = term.dot(term), y.dot(y)
            size = of_term.real.sqrt()
            self._norm.set(of_y.real.sqrt())
            self._largest.set(self._largest.or_larger(size))
            has_ended = size + last <= setting.eps / 2 * self._norm
            last.set(size)
            run.end_iteration(self._norm, has_ended * self._norm.is_finite())
        self._machine = setting.machine(run)
        self._machine[mean] = shift
        self._longest = self._longest_step()

    def _longest_step(self) -> float:
        self.load(self._setting.noise(0))
        growths = [each for _, batch in self._machine.iterate("power", _POWER_STEPS) for each in batch]
        if not math.isfinite(growths[-1]):
            raise ConvergenceError("expm_multiply met an infinity or a NaN in a product with A")
        # Two steps, since an oscillator's rows may differ in scale by any factor.
        return _LONGEST_STEP / math.sqrt(growths[-1]) / math.sqrt(growths[-2]) if growths[-1] else math.inf

    def _rescale(self, factor: float) -> float:
        self._machine[self._factor] = factor
        self._machine.run("rescale")
        return float(self._machine[self._norm])

    def load(self, b: Array) -> None:
        self._setting.load(y := self._machine.array(self._y), b)
        length = self._rescale(1)
        if (scale := safe_scale(self._setting, y, length)) != 1:
            length = self._rescale(scale)
        if not math.isfinite(length):
            raise InvalidValueError("B has an infinity or a NaN")
        self._exponent: complex = -math.log(scale)

    def result(self) -> Array:
        y = self._machine.array(self._y)
        with np.errstate(all="ignore"):
            half = np.exp(self._exponent / 2).item()  # the whole factor may be out of range where the result is not
            return y.astype(np.promote_types(y.dtype, float)) * half * half

    def advance(self, time: float, report: Callable[[float], object]) -> None:
        machine, left, longest, start = self._machine, abs(time), self._longest, "start"
        while left and (start != "start" or machine[self._norm]):
            if left > _MOST_STEPS * longest:
                raise ConvergenceError(
                    f"expm_multiply would take over {_MOST_STEPS:.0e} steps, since A times the time is so large"
                )
            if start == "start":
                self._exponent += math.log(machine[self._norm])
            step = left / max(math.ceil(left / longest), 1)
            machine[self._step] = math.copysign(step, time)
            machine.run(start)
            *_, (status, _) = machine.iterate("step", _MOST_TERMS)
            if status is not Status.CONVERGED or machine[self._largest] > self._most_cancellation * machine[self._norm]:
                longest, start = step / 2, "start_again"
                continue
            longest = min(1.05 * longest, self._longest)  # what needed short steps may have decayed
            self._exponent += self._shift * math.copysign(step, time)
            left, start = 0 if step == left else left - step, "start"
            report(step)


def _mean_of_diagonal(setting: Setting, trace: Any) -> complex:
    """Any shift gives the same result. This one makes A about as small as it can be."""
    if trace is None and isinstance(setting.a, MatrixOperator):
        trace = snapshot(setting.a.matrix, setting.device).trace()
    mean = 0 if trace is None else plain_scalar(host_number(trace), "traceA") / setting.a.shape[0]
    return mean if setting.dtype.kind == "c" else mean.real


@untraced
def expm_multiply(
    A: Any, B: Any, start: float | None = None, stop: float | None = None, num: int | None = None,
    endpoint: bool | None = None, traceA: Any = None, *,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> Any:  # fmt: skip
    """Gives expm(A) @ B. With the arguments of `numpy.linspace`, it gives expm(t A) @ B for each t along a first axis.

    For an A that is no sparse matrix, `traceA` may save products.
    """
    if B is None or is_sparse(B):
        raise InvalidTypeError(f"B is a {type(B).__name__}; pass a dense array, such as a sparse one's toarray()")
    setting = Setting(A, {"B": B}, options_of(device, stream, deterministic))
    length, dense = setting.require_square("expm_multiply"), setting.dense["B"]
    is_single = start is stop is num is endpoint is None
    times = [1.0] if is_single else _times(start, stop, num, endpoint)
    check_progress(progress)
    with setting.working("expm_multiply"), reporting(progress, "expm_multiply") as report, np.errstate(all="ignore"):
        columns = setting.columns("B", length)
        result = setting.place.result((len(times), *columns.shape), setting.dtype)
        # Each side of 0 is walked outwards. A step back would magnify the rounding errors that did not decay.
        outwards = sorted(range(len(times)), key=lambda place: abs(times[place]))
        sides = [[place for place in outwards if (times[place] < 0) == is_negative] for is_negative in (False, True)]
        done, whole = 0.0, sum(abs(times[side[-1]]) for side in sides if side) * columns.shape[1]

        def count(step: float) -> None:
            nonlocal done
            report(round(100 * (done := done + step) / whole), 100)

        if result.size:
            propagator = _Propagator(setting, _mean_of_diagonal(setting, traceA))
            for column, side in product(range(columns.shape[1]), filter(None, sides)):
                propagator.load(columns[:, column])
                for place, step in zip(side, np.diff([0, *(times[at] for at in side)]).tolist(), strict=True):
                    propagator.advance(step, count)
                    result[place, :, column] = propagator.result()
        assert dense
        return setting.deliver(result.reshape(dense.shape if is_single else (len(times), *dense.shape)))


def _times(start: Any, stop: Any, num: Any, endpoint: Any) -> list[float]:
    ends = checked_real(start, "start"), checked_real(stop, "stop")
    if not all(map(math.isfinite, ends)):
        raise InvalidValueError(f"start={start!r} and stop={stop!r} must be finite")
    return np.linspace(*ends, checked_count(num, "num", 50), endpoint=endpoint is None or bool(endpoint)).tolist()
