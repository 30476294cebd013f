"""`linalg.solve`, its plan and its gradients."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from plait._core.operation import PUBLIC, Backward, Operation, Public, Spec
from plait._core.options import Options
from plait._core.plan import Plan, planned_by
from plait._core.prepared import Kind, as_planned, closed_plan, kinds_of
from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidTypeError, InvalidValueError
from plait._linalg.choice import GIVEN, check_names
from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Status
from plait._linalg.errors import ConvergenceError
from plait._linalg.methods.method import Goal, Outcome
from plait._linalg.methods.systems import right_sides, share_done
from plait._linalg.operators import operator_for
from plait._linalg.setting import Setting, checked_count, checked_tolerance, options_of, work_dtype
from plait._linalg.solver import UNLIMITED, Solver
from plait._runtime.arrays import describe
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.devices import device_name
from plait._runtime.hook import differentiable, untraced
from plait._runtime.memory import format_bytes


def default_rtol(setting: Setting) -> float:
    return 1e-8 if setting.eps < 1e-10 else 1e-4


class SolvePlan(Plan):
    """This is the plan of `linalg.solve`. Calls from several threads take turns."""

    def __init__(
        self, a: Any, b: Any, method: Any, preconditioner: Any, rtol: Any, atol: Any, maxiter: Any, x0: Any,
        progress: Progress, options: Options, copy: bool,
    ) -> None:  # fmt: skip
        check_names(method, preconditioner)
        check_progress(progress)
        if b is None:
            raise InvalidTypeError("b is None; pass an array")
        is_named = preconditioner is None or isinstance(preconditioner, str)
        self._setting = setting = Setting(
            a, {"b": b, "x0": x0}, options, None if is_named else preconditioner, copy=copy
        )
        length = setting.require_square("solve", ". For least squares, use lsmr")
        tolerances = (
            checked_tolerance(default_rtol(setting) if rtol is None else rtol, "rtol"),
            checked_tolerance(atol, "atol"),
        )
        goal = Goal(*tolerances, checked_count(maxiter, "maxiter", UNLIMITED))
        self._kinds = kinds_of({name: each for name, each in setting.dense.items() if each})
        self._progress, self._lock, self._outcomes = progress, threading.Lock(), [Outcome(residuals=[np.nan])]
        with setting.working("choosing a solver"):
            setting.columns("b", length)
            self._solver: Solver | None = Solver(setting, method, preconditioner if is_named else GIVEN, goal, copy)
        self._title = f"a solve on {device_name(setting.device)}, where A is {length} x {length}, in {setting.dtype}"

    @untraced
    def __call__(self, b: Any, /, *, x0: Any = None, out: Any = None, stream: Any = None) -> Any:
        """Solves for a b like the planned one, with the matrix's present values, from `x0` or else from zero."""
        shape, _, device = self._kinds["b"]
        dense = {"b": as_planned(b, "b", self._kinds["b"]), "x0": None if x0 is None else describe(x0, "x0")}
        with self._lock:
            if not (solver := self._solver):
                raise closed_plan()
            setting = self._setting
            target = None if out is None else as_planned(out, "out", (shape, setting.dtype, device))
            if target:
                target.framework.prepare_to_write(target)
            setting.take_arrays(dense, None if stream is None else stream_handle(stream))
            with setting.working("solve"):
                solver.follow_matrix()
                return self._run(target)

    def _run(self, out: Any = None) -> Any:
        """Solves for the setting's arrays, and lets go of them."""
        setting, solver, model = self._setting, self._solver, self._setting.dense["b"]
        assert solver and model
        with setting.working("solve"), reporting(self._progress, "solve") as report:
            b, guesses = right_sides(setting, setting.a.shape[0])
            setting.dense = {}
            x, self._outcomes = setting.place.xp.zeros(b.shape, setting.dtype), []

            def watch(column: int, outcome: Outcome, count: int) -> None:
                report(100 * column + share_done(outcome), 100 * len(guesses))

            for column, guess in enumerate(guesses):
                x[:, column], outcome = solver.solve(b[:, column], guess, partial(watch, column))
                self._outcomes.append(outcome)
                if outcome.status is not Status.CONVERGED:
                    which = f" for column {column} of b" * (len(guesses) > 1)
                    raise ConvergenceError(
                        f"solve did not reach a residual of {outcome.tolerance:.2e}{which}: {'; '.join(solver.notes)}. "
                        + _advice(outcome, setting),
                        setting.place.deliver(x.reshape(model.shape), model, None),
                        outcome.iterations,
                        np.array(outcome.residuals),
                    )
            return setting.place.deliver(x.reshape(model.shape), model, out)

    @property
    def _longest(self) -> Outcome:
        return max(self._outcomes, key=lambda each: each.iterations, default=Outcome(residuals=[0.0]))

    @property
    def iterations(self) -> int:
        """The iterations of the last solve. Of several columns, it is the one that took the most."""
        return self._longest.iterations

    @property
    def residuals(self) -> np.ndarray[Any, Any]:
        """Its residual's norm at the start and after each iteration. The last is the true one."""
        return np.array(self._longest.residuals)

    @property
    def backend(self) -> str:
        return "native" if self._setting.place.gpu else "scipy"

    @property
    def workspace_bytes(self) -> int:
        return self._solver.nbytes if self._solver else 0

    def _operand_kinds(self) -> Sequence[Kind]:
        return [self._kinds["b"]]

    def explain(self) -> str:
        if not (solver := self._solver):
            return f"{self._title}\nChosen: closed"
        attempts = ", ".join(f"{method} with {name or 'none'}" for method, name, _ in solver.choice.attempts)
        lines = [self._title, f"Chosen: {solver.title}, because {solver.choice.reason}", f"In turn: {attempts}"]
        lines += [f"Workspace: {format_bytes(self.workspace_bytes)}", *["Last solve:"] * bool(solver.notes)]
        return "\n".join([*lines, *(f"  {note}" for note in solver.notes)])

    def close(self) -> None:
        with self._lock:
            self._solver = None
            self._setting.forget_operators()

    def __repr__(self) -> str:
        return f"<plait.Plan by {self.backend}: {self._title}>"


def _advice(outcome: Outcome, setting: Setting) -> str:
    if outcome.status is Status.NOT_FINITE:
        return "Check A and b for infinities and NaNs"
    if outcome.residuals[-1] < outcome.b_norm * setting.eps**0.4:
        return f"Rounding in {setting.dtype} may allow no less; raise rtol" + ", or use float64" * (setting.eps > 1e-10)
    return "A may be singular; otherwise raise maxiter, or pass a stronger preconditioner"


class LinearSolve(Operation):
    """A x = b. One solve with A's adjoint gives both gradients."""

    forward_options = "method", "preconditioner", "rtol", "atol", "maxiter", "x0", "progress"

    def check(self, operands: Sequence[Any]) -> None:
        a, b, *guess = (each.shape for each in operands)
        if a[0] != a[1] or len(b) not in (1, 2) or b[0] != a[0] or guess not in ([], [b]):
            raise InvalidValueError(
                f"solve needs a square matrix, a b with as many rows, and an x0 like b, but A has shape {a}, b {b}"
                + "".join(f" and x0 {each}" for each in guess)
            )

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(operands[1].shape, work_dtype(*(each.dtype for each in operands)))

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [True, False]

    def needs_result(self, wanted: Sequence[bool]) -> bool:
        return wanted[0]

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        # `atol` is in b's units, so it says nothing of the gradient's.
        options = {name: value for name, value in backward.all_options.items() if name not in ("x0", "atol")}
        options["rtol"] = options.get("rtol") or None
        if not isinstance(given := options.get("preconditioner", "auto"), str | None):
            options["preconditioner"] = given.given if isinstance(given, _Adjoint) else _Adjoint(given)
        of_b = solve(operands[0].H, gradient, **options)
        return [wanted[0] and backward.of_product(0, -of_b, result), of_b]


class GuessedSolve(LinearSolve):
    """Its third operand is x0, for a compiler that cannot take an array as an option."""

    without_gradient = (2,)

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return [*super().gradients(backward, operands, result, gradient, wanted), None]


class _Adjoint:
    """This stands for a user's preconditioner in the adjoint solve. One that has no adjoint serves as it is."""

    def __init__(self, given: Any) -> None:
        self.given = given

    def _as_operator(self, options: Options, ranks: Any) -> Operator:
        operator = operator_for(self.given, "M", options, {}, ranks, copy=False)
        return operator if operator.is_foreign else operator.adjoint()


def _plan(A: Any, b: Any, device: Any, stream: Any, deterministic: Any, tune: bool, mutable: bool, **rest: Any) -> Plan:
    plan = SolvePlan(A, b, **rest, options=options_of(device, stream, deterministic), copy=True)
    plan._setting.dense = {}
    return plan


@planned_by(_plan)
@differentiable
def solve(
    A: Any, b: Any, /, *, method: str = "auto", preconditioner: Any = "auto", rtol: float | None = None,
    atol: float = 0.0, maxiter: int | None = None, x0: Any = None,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> Any:  # fmt: skip
    """Gives the x with norm(b - A @ x) <= max(rtol * norm(b), atol) in each column, or raises `ConvergenceError`.

    `rtol` is 1e-8 by default, and 1e-4 in single precision. "auto" chooses from the matrix, and goes on to multigrid
    or a direct solver when a cheaper way is slow or fails; `maxiter` bounds the iterations of all together. It has
    gradients in b and in a matrix's values.
    """
    options = options_of(device, stream, deterministic)
    return SolvePlan(A, b, method, preconditioner, rtol, atol, maxiter, x0, progress, options, copy=False)._run()


PUBLIC["solve"] = Public(solve, lambda are_sparse, options: LinearSolve())
