"""`cg`, `minres`, `bicgstab` and `gmres`, with the arguments and the results of SciPy's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from plait._core.options import Options
from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidTypeError, InvalidValueError
from plait._linalg.application import Application
from plait._linalg.engine.operator import Operator, Ranks
from plait._linalg.engine.recording import Status
from plait._linalg.methods.bicgstab import BiCgStab
from plait._linalg.methods.cg import ConjugateGradients
from plait._linalg.methods.gmres import Gmres
from plait._linalg.methods.method import Goal, Method, Outcome
from plait._linalg.methods.minres import Minres
from plait._linalg.setting import Setting, checked_count, checked_real, checked_tolerance, options_of, ranks_of
from plait._linalg.symmetry import is_hermitian
from plait._runtime.arrays import Array
from plait._runtime.hook import untraced

_INFO = {Status.CONVERGED: 0, Status.BREAKDOWN: -10, Status.INDEFINITE: -11, Status.NOT_FINITE: -12}


def right_sides(setting: Setting, length: int) -> tuple[Array, list[Array | None]]:
    """Gives b with its columns, and a guess for each."""
    b = setting.columns("b", setting.a.shape[0])
    if not setting.dense["x0"]:
        return b, [None] * b.shape[1]
    x0 = setting.columns("x0", length)
    if x0.shape[1] != b.shape[1]:
        raise InvalidValueError(f"b has {b.shape[1]} columns, but x0 has {x0.shape[1]}")
    return b, [x0[:, column] for column in range(b.shape[1])]


def share_done(outcome: Outcome) -> int:
    """Gives the digits that have been gained, in hundredths of those that are wanted."""
    first, last = outcome.residuals[0], outcome.residuals[-1]
    if not 0 < last < first:
        return 100 * (last == 0)
    return min(int(100 * math.log(first / last) / math.log(first / max(outcome.tolerance, first * 1e-16))), 100)


class _Request(NamedTuple):
    """These are a call's arguments as the user gave them."""

    name: str
    a: Any
    b: Any
    x0: Any
    m: Any
    rtol: Any
    atol: Any
    maxiter: Any
    callback: Any
    progress: Progress
    options: Callable[[], Options]


class _System:
    """This is a checked call."""

    def __init__(self, request: _Request, ranks: Ranks) -> None:
        self.request, guesses_by_m = request, isinstance(request.x0, str) and request.x0 == "Mb"
        if request.b is None:
            raise InvalidTypeError("b is None; pass an array")
        arrays = {"b": request.b, "x0": None if guesses_by_m else request.x0}
        self.setting = Setting(request.a, arrays, request.options(), request.m, ranks)
        self.length = self.setting.require_square(request.name, ". For least squares, use lsmr")
        self._guesses_by_m, self.order = guesses_by_m, self.setting.a.order
        self._tolerances = checked_tolerance(request.rtol, "rtol"), checked_tolerance(request.atol, "atol")
        self._maxiter = checked_count(request.maxiter, "maxiter", (5 if request.name == "minres" else 10) * self.order)
        check_progress(request.progress)
        if request.callback is not None and not callable(request.callback):
            raise InvalidTypeError(f"callback is a {type(request.callback).__name__}; pass a function")

    def solve(
        self, make: Callable[[Setting, Operator | None], Method], steps: int = 1, reports: str = "x", **facts: object
    ) -> tuple[Any, int]:
        """`steps` iterations count as one for `maxiter`. The callback gets x, or for other `reports` the residuals."""
        setting, request, goal = self.setting, self.request, Goal(*self._tolerances, self._maxiter * steps)
        with setting.working(request.name), reporting(request.progress, request.name) as report:
            b, guesses = right_sides(setting, self.length)
            method, width = make(setting, setting.m), b.shape[1]
            kinds = {"the type": setting.dtype, "a GPU": bool(setting.place.gpu), "M": bool(setting.m)}
            given = {"x0": request.x0 is not None, "callback": bool(request.callback), "b's columns": width}
            setting.ranks.agree({"the method": request.name, "the goal": goal, **kinds, **given, **facts})
            x, infos = setting.place.result((self.length, width), setting.dtype), [0]

            def watch(column: int, outcome: Outcome, count: int) -> None:
                report(100 * column + share_done(outcome), 100 * width)
                if request.callback and count and reports == "x":
                    iterate = setting.deliver(self._shaped(method.machine.array(method.x) / method.scale))
                    setting.place.wait()  # the callback may work on another stream
                    request.callback(iterate)
                elif request.callback and count:
                    for residual in outcome.residuals[-count:]:
                        request.callback(residual / outcome.b_norm)

            for column, guess in enumerate(guesses):
                if self._guesses_by_m:
                    guess = Application(setting, setting.m).of(b[:, column]) if setting.m else b[:, column]
                outcome = method.solve(b[:, column], guess, goal, partial(watch, column), bool(request.callback))
                x[:, column] = method.machine.array(method.x)
                infos.append(_INFO.get(outcome.status, max(self._maxiter, 1)))
            return setting.deliver(self._shaped(x)), min(infos) or max(infos)

    def _shaped(self, x: Array) -> Array:
        """One column gives a vector, as in SciPy."""
        b = self.setting.dense["b"]
        assert b
        if x.size != self.length or (x.ndim == 2 and x.shape[1] != 1):
            return x
        return x.reshape(-1 if b.shape == (self.length, 1) and self.length else b.shape)


@untraced
def cg(
    A: Any, b: Any, x0: Any = None, *, rtol: float = 1e-5, atol: float = 0.0, maxiter: int | None = None,
    M: Any = None, callback: Callable[[Any], object] | None = None,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> tuple[Any, int]:  # fmt: skip
    """Solves A x = b by conjugate gradients, for a Hermitian definite A. Gives (x, info).

    `info` is 0 only if norm(b - A @ x) <= max(rtol * norm(b), atol). It is `maxiter` if the iterations ran out or
    stagnated, and negative after a breakdown or a NaN.
    """
    options = partial(options_of, device, stream, deterministic)
    with (ranks := ranks_of(A)).together():
        system = _System(_Request("cg", A, b, x0, M, rtol, atol, maxiter, callback, progress, options), ranks)
        return system.solve(ConjugateGradients)


@untraced
def bicgstab(
    A: Any, b: Any, x0: Any = None, *, rtol: float = 1e-5, atol: float = 0.0, maxiter: int | None = None,
    M: Any = None, callback: Callable[[Any], object] | None = None,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> tuple[Any, int]:  # fmt: skip
    """Solves A x = b by BiCGStab, for any square A. Gives (x, info) as `cg` does."""
    options = partial(options_of, device, stream, deterministic)
    with (ranks := ranks_of(A)).together():
        system = _System(_Request("bicgstab", A, b, x0, M, rtol, atol, maxiter, callback, progress, options), ranks)
        return system.solve(BiCgStab)


@untraced
def minres(
    A: Any, b: Any, x0: Any = None, *, rtol: float = 1e-5, shift: float = 0.0, maxiter: int | None = None,
    M: Any = None, callback: Callable[[Any], object] | None = None, show: bool = False, check: bool = False,
    atol: float = 0.0, progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> tuple[Any, int]:  # fmt: skip
    """Solves (A - shift I) x = b by MINRES, for a Hermitian A and a positive definite M. Gives (x, info) as `cg` does.

    `check` first tests that both are Hermitian. `show` is another name for `progress`.
    """
    options = partial(options_of, device, stream, deterministic)
    with (ranks := ranks_of(A)).together():
        system = _System(
            _Request("minres", A, b, x0, M, rtol, atol, maxiter, callback, progress or show, options), ranks
        )
        shift = checked_real(shift, "shift")
        for name, operator in {"A": system.setting.a, "M": system.setting.m}.items():
            if check and operator and not is_hermitian(system.setting, operator):
                raise InvalidValueError(f"{name} is not Hermitian, which minres needs; use gmres or bicgstab")
        return system.solve(partial(Minres, shift=shift), shift=shift)


@untraced
def gmres(
    A: Any, b: Any, x0: Any = None, *, rtol: float = 1e-5, atol: float = 0.0, restart: int | None = None,
    maxiter: int | None = None, M: Any = None, callback: Callable[[Any], object] | None = None,
    callback_type: str | None = None,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> tuple[Any, int]:  # fmt: skip
    """Solves A x = b by GMRES, restarted after `restart` iterations, by default 20. Gives (x, info) as `cg` does.

    `maxiter` counts cycles. The callback gets x after each cycle for the `callback_type` "x", and each iteration's
    relative residual for "pr_norm" and for the default, "legacy", with which `maxiter` counts iterations.
    """
    options = partial(options_of, device, stream, deterministic)
    with (ranks := ranks_of(A)).together():
        system = _System(_Request("gmres", A, b, x0, M, rtol, atol, maxiter, callback, progress, options), ranks)
        if callback_type not in (None, "x", "pr_norm", "legacy"):
            raise InvalidValueError(f"callback_type={callback_type!r} is none of 'x', 'pr_norm' and 'legacy'")
        restart = max(min(checked_count(restart, "restart", 20, least=1), system.order), 1)
        steps = 1 if callback and callback_type in (None, "legacy") else restart
        return system.solve(partial(Gmres, restart=restart), steps, callback_type or "legacy", restart=restart)
