"""Solves with one matrix: tries the chosen methods in turn, and keeps the one that served for the next b."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Any

from plait._errors import OutOfMemoryError, UnsuitableMatrixError
from plait._linalg.choice import DIRECT, GIVEN, Attempt, Choice, choose, method_for, preconditioner_for
from plait._linalg.engine.recording import Status
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.methods.method import Goal, Method, Outcome
from plait._linalg.preconditioners.preconditioner import Approximation
from plait._linalg.setting import Setting
from plait._runtime.arrays import Array

_ENDINGS = {
    Status.CONVERGED: "converged",
    Status.BREAKDOWN: "broke down",
    Status.NOT_FINITE: "met an infinity or a NaN",
    Status.INDEFINITE: "found A or its preconditioner indefinite",
    Status.STAGNATED: "stagnated",
    Status.OUT_OF_ITERATIONS: "ran out",
    Status.SLOW: "was too slow",
}
UNLIMITED = sys.maxsize  # iterations of all attempts together; each then has a bound of its own
_PATIENCE = 1000  # iterations; fewer for a small matrix, and more for a wide mesh


class _Renewal:
    """This says when old values in a preconditioner have cost as much time, in iterations, as an update would."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._lost = seconds, 0.0
        self._fresh_iterations: int | None = None

    def note(self, iterations: int, seconds: float) -> None:
        if self._fresh_iterations is None:
            self._fresh_iterations = iterations
        elif iterations > self._fresh_iterations:
            self._lost += seconds * (1 - self._fresh_iterations / iterations)

    @property
    def pays(self) -> bool:
        return self._lost >= self._seconds

    @property
    def most_iterations(self) -> int:
        """Gives the number after which an old one is given up within a solve."""
        return 2 * (self._fresh_iterations or 0) + 20


class Solver:
    def __init__(self, setting: Setting, method: str, preconditioner: str | None, goal: Goal, is_planned: bool) -> None:
        """Use it while `setting` is `working`."""
        self.setting, self._asked, self._goal = setting, (method, preconditioner, is_planned), goal
        self._version: object = None
        self.choice = Choice("", ())
        self.notes: list[str] = []
        self.method: Method | None = None
        self._own: Approximation | None = None
        self._own_name: str | None = None
        self._turn, self._served, self._is_stale = 0, 0, False
        self.follow_matrix()

    @property
    def nbytes(self) -> int:
        return (self.method.machine.nbytes if self.method else 0) + (self._own.nbytes if self._own else 0)

    def follow_matrix(self) -> None:
        """Chooses anew if the values may have changed: they need not be as symmetric as the last."""
        a, version = self.setting.a, object()
        if not isinstance(a, MatrixOperator):
            version = True
        elif not (storage := a.matrix._view.storage).changes_externally:
            version = storage.version
        if version != self._version:
            choice = choose(self.setting, *self._asked)
            if choice != self.choice:
                self.choice, self._turn, self._served, self.method = choice, 0, 0, None
            self._version, self._is_stale = version, self._own is not None
        if self.method:
            self.method.machine.refresh(self.setting.place)
        else:
            a.refresh()

    def solve(self, b: Array, x0: Array | None, watch: Callable[[Outcome, int], None]) -> tuple[Array, Outcome]:
        """Gives the last iterate, and the residuals of all attempts. The one that served last time comes first."""
        attempts, whole, x, self.notes = self.choice.attempts, Outcome(), x0, []
        first, self._served, is_indefinite = self._served, 0, False
        failed: set[tuple[str, str | None]] = set()  # for other reasons than their budgets
        for place in range(len(attempts)):
            attempt = attempts[turn := (first + place) % len(attempts)]
            if attempt[:2] in failed or (is_indefinite and attempt.method == "cg"):
                continue
            if turn != self._turn:
                self._turn, self.method = turn, None
            try:
                found = self._attempt(attempt, b, x, whole, watch, place + 1 < len(attempts))
            except (UnsuitableMatrixError, OutOfMemoryError) as error:
                self.notes.append(f"{attempt.method} with {attempt.preconditioner} could not start: {error}")
                if self._asked[1] != "auto" or (isinstance(error, OutOfMemoryError) and not whole.residuals):
                    raise
                failed.add(attempt[:2])
                continue
            if whole.status is not Status.SLOW:
                failed.add(attempt[:2])
            is_indefinite |= whole.status is Status.INDEFINITE
            self._served = turn if whole.status is Status.CONVERGED else 0
            is_final = whole.status is Status.CONVERGED or whole.iterations >= self._goal.iterations
            is_final |= attempt.preconditioner in DIRECT  # what the matrix's own factors leave is rounding
            if is_final or not math.isfinite(whole.b_norm) or place + 1 == len(attempts):
                return found, whole
            x = found.copy() if whole.residuals[-1] < whole.residuals[0] else x0
        return self.setting.place.xp.zeros(len(b), self.setting.dtype) if x is None else x, whole

    def _attempt(
        self, attempt: Attempt, b: Array, x: Array | None, whole: Outcome, watch: Any, has_alternative: bool
    ) -> Array:
        method = self._prepared(attempt)
        # CG's residual says nothing of its progress, and it cannot stall on a definite matrix.
        may_stall = attempt.method != "cg" and (has_alternative or self._asked[0] == "auto")
        patience = max(min(_PATIENCE, 4 * method.length + 50), 4 * math.isqrt(method.length)) if may_stall else math.inf
        left = self._goal.iterations - max(whole.iterations, 0)
        # New values may need an update, and if that is not enough, a structure that suits them.
        is_stale = bool(self._own) and self._is_stale
        is_old = is_stale or bool(
            self._own and self._own.has_structure_of_values and self._renewal is not self._first_renewal
        )
        left = 10 * method.length + _PATIENCE if self._goal.iterations == UNLIMITED else left
        most = min(left, (self._renewal if is_stale else self._first_renewal).most_iterations) if is_old else left
        # A trial also makes way if it cannot finish within the user's limit.
        budget = min(attempt.budget, left) if attempt.budget < math.inf and not is_old else math.inf
        start = time.perf_counter()
        outcome = method.solve(b, x, self._goal._replace(iterations=most, patience=patience, budget=budget), watch)
        if self._own:
            self._renewal.note(outcome.iterations, time.perf_counter() - start)
        whole.residuals += outcome.residuals[bool(whole.residuals) :]
        whole.residuals[-1] = outcome.residuals[-1]
        whole.status, whole.tolerance, whole.b_norm = outcome.status, outcome.tolerance, outcome.b_norm
        self.notes.append(
            f"{self.title}{', of older values,' * is_old} {_ENDINGS[outcome.status]} after {outcome.iterations} "
            f"iterations, with a residual of {outcome.residuals[-1]:.2e}"
        )
        result = method.machine.array(method.x)
        if is_old and outcome.status is not Status.CONVERGED and outcome.iterations < left:
            if is_stale:
                self._renew()
            else:
                self._own = self._own_name = self.method = None
            x = result.copy() if outcome.residuals[-1] < outcome.residuals[0] else x
            return self._attempt(attempt, b, x, whole, watch, has_alternative)
        return result

    @property
    def title(self) -> str:
        name, preconditioner, _ = self.choice.attempts[self._turn]
        if preconditioner == GIVEN:
            return f"{name} with the given preconditioner"
        return f"{name} with {self._own.describe() if self._own else preconditioner}" if preconditioner else name

    def _prepared(self, attempt: Attempt) -> Method:
        setting, name = self.setting, attempt.preconditioner
        if name != self._own_name:
            self._own = self._own_name = None
            if name and name != GIVEN:
                self._own, self._own_name = preconditioner_for(name, setting), name
                self._renew()
                self._first_renewal = self._renewal
        elif self._own and self._is_stale:
            may_wait = self._own.is_costly and not setting.options.deterministic
            if not may_wait or self._renewal.pays:
                self._renew()
        if not self.method:
            m = setting.m if name == GIVEN else self._own
            self.method = method_for(attempt.method, setting, m, has_alternative=self._asked[0] == "auto")
        return self.method

    def _renew(self) -> None:
        assert self._own
        start = time.perf_counter()
        try:
            self._own.update()
        except BaseException:
            self._own = self._own_name = self.method = None
            raise
        self._renewal, self._is_stale = _Renewal(time.perf_counter() - start), False
        if self.method:
            self.method.machine.read_variables()
