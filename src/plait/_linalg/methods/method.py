"""What the methods for A x = b share: they improve x in rounds, and only the true residual decides when it is done."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Combination, Recording, Scalar, Status, Vector
from plait._linalg.setting import Setting
from plait._runtime.arrays import Array

_ROUNDS_IN_VAIN = 3  # after which x has stagnated
_LEAST_GAIN = 1e-9  # of a round that is not in vain
_STALLED = 0.9  # of the residual that is left after doubling the iterations, for a goal with `patience`
_FEWEST_FOR_A_RATE, _SHARE_FOR_A_RATE = 24, 0.064  # iterations, and of the budget: many a residual rises at first


class Goal(NamedTuple):
    rtol: float
    atol: float
    iterations: int
    patience: float = math.inf  # the iterations after which it must keep gaining, as another method may do better
    budget: float = math.inf  # it is given up once its rate says that it needs more iterations than this yet


@dataclass
class Outcome:
    status: Status = Status.RUNNING
    tolerance: float = 0.0
    b_norm: float = 0.0
    residuals: list[float] = field(default_factory=list)  # the true one at the start and at the end of each round

    @property
    def iterations(self) -> int:
        return len(self.residuals) - 1

    def needs_more_than(self, budget: float) -> bool:
        """Judges by the rate of the later half of its iterations. A residual need not fall in each."""
        if (count := self.iterations) < max(_FEWEST_FOR_A_RATE, _SHARE_FOR_A_RATE * budget):
            return False
        earlier, now = (min(self.residuals[end // 2 + 1 : end + 1]) for end in (count // 2, count))
        return not (now < earlier and now * (now / earlier) ** (2 * budget / count) <= self.tolerance)


def norm(x: Vector) -> Scalar:
    return x.dot(x).real.sqrt()


class Method(ABC):
    """A method records the sections "start" and "step". They find the residual of x in `r`, and may change both."""

    after_a_round: str | None = "residual"  # the section that then finds the true residual, if the round has not

    def __init__(self, setting: Setting, m: Operator | None) -> None:
        self.setting, self.a, self.m, self.length = setting, setting.a, m, setting.a.shape[0]
        run = setting.recording()
        self.b, self.x, self.r = (run.output(self.length) for _ in range(3))
        self.aim, self.residual, factor = run.variable(), run.variable(), run.variable()
        self._factor, self.scale = factor, 1.0  # by which b and x are multiplied, so that no dot product overflows
        with run.section("without_x"):
            self.set_residual(self.b)
        with run.section("residual"):
            self.set_residual(self.b - self.product(self.x))
        with run.section("rescale"):
            self.b.set(factor * self.b)
            self.x.set(factor * self.x)
        self.record(run)
        self.machine = setting.machine(run)

    @abstractmethod
    def record(self, run: Recording) -> None: ...

    def set_residual(self, value: Combination) -> None:
        self.residual.set(norm(self.r.set(value)))

    def product(self, x: Vector) -> Vector:
        return self.a(x)

    def preconditioned(self, r: Vector, out: Vector | None = None) -> Vector:
        return self.m(r, out) if self.m else r

    def improve(self, most: int, one_by_one: bool) -> Iterator[tuple[Status, list[float]]]:
        """Does a round of at most so many iterations. Gives the status and the estimated residuals of each batch."""
        if status := self.machine.run("start"):
            yield status, []
        else:
            yield from self.machine.iterate("step", most, one_by_one)

    def solve(
        self, b: Array, x0: Array | None, goal: Goal, watch: Callable[[Outcome, int], None], one_by_one: bool = False
    ) -> Outcome:
        """Leaves the solution in `x`. `watch` is called after each batch, with the number of its iterations."""
        b_norm, self.machine.is_watched = self._load(b, x0), goal.budget < math.inf
        outcome = Outcome(b_norm=b_norm, tolerance=max(goal.rtol * b_norm, goal.atol))
        outcome.residuals.append(b_norm if x0 is None or not b_norm else self._true_residual())
        best, in_vain, status = outcome.residuals[0], 0, Status.RUNNING
        checkpoint, at_checkpoint, aim = goal.patience, best, outcome.tolerance
        while not (ending := self._ending(outcome, goal, status, in_vain)):
            before = outcome.iterations
            # Below a share of where it began, a recurrence says nothing of the true residual.
            self.machine[self.aim] = self.scale * max(aim, outcome.residuals[-1] * self.setting.eps / 100)
            for status, residuals in self.improve(int(min(goal.iterations, checkpoint)) - before, one_by_one):
                outcome.residuals += residuals if self.scale == 1 else [each / self.scale for each in residuals]
                watch(outcome, len(residuals))
                if status in (Status.RUNNING, Status.PAUSED) and outcome.needs_more_than(goal.budget):
                    status = Status.SLOW
                    break
            outcome.residuals[-1] = residual = self._true_residual(self.after_a_round)
            if status is Status.BREAKDOWN and outcome.iterations > before:
                status = Status.RUNNING  # a new start takes another way
            if status is Status.CONVERGED:
                aim = outcome.tolerance / 2
            best, in_vain = (residual, 0) if residual < best * (1 - _LEAST_GAIN) else (best, in_vain + 1)
            if outcome.iterations >= checkpoint:
                status = Status.STAGNATED if best > _STALLED * at_checkpoint else status
                checkpoint, at_checkpoint = 2 * checkpoint, best
        outcome.status = ending
        if self.scale != 1:
            self._undo_scale(outcome)
        return outcome

    @staticmethod
    def _ending(outcome: Outcome, goal: Goal, status: Status, in_vain: int) -> Status:
        if not math.isfinite(outcome.residuals[-1]):
            return Status.NOT_FINITE
        if outcome.residuals[-1] <= outcome.tolerance:
            return Status.CONVERGED
        if status > Status.PAUSED:
            return status
        if outcome.iterations >= goal.iterations:
            return Status.OUT_OF_ITERATIONS
        return Status.STAGNATED if in_vain >= _ROUNDS_IN_VAIN else Status.RUNNING

    def _true_residual(self, section: str | None = "residual") -> float:
        if section:
            self.machine.run(section)
        return float(self.machine[self.residual] / self.scale)

    def _load(self, b: Array, x0: Array | None) -> float:
        """Gives the norm of b."""
        setting, x = self.setting, self.machine.array(self.x)
        setting.load(self.machine.array(self.b), b)
        self.scale = 1.0
        if x0 is None:
            x.fill(0)
        else:
            setting.load(x, x0)
        b_norm = self._true_residual("without_x")
        if (scale := safe_scale(setting, self.machine.array(self.b), b_norm)) != 1:
            self._rescale(scale)
            b_norm = self._true_residual("without_x")
        if not b_norm:
            x.fill(0)
        return b_norm

    def _rescale(self, factor: float) -> None:
        self.machine[self._factor], self.scale = factor, self.scale * factor
        self.machine.run("rescale")

    def _undo_scale(self, outcome: Outcome) -> None:
        """The solution may not fit its type, so it is checked again as it was rounded."""
        for factor in (1 / self.scale, self.scale):
            self._rescale(factor)
        outcome.residuals[-1] = residual = self._true_residual()
        if outcome.status is Status.CONVERGED and not residual <= outcome.tolerance:
            outcome.status = Status.STAGNATED if math.isfinite(residual) else Status.NOT_FINITE
        self._rescale(1 / self.scale)


def safe_scale(setting: Setting, vector: Array, computed_norm: float) -> float:
    """Gives 1, or a power of two that brings the vector near 1 if products of its size would leave the type's range."""
    highest = np.finfo(setting.dtype).maxexp
    if 2.0 ** (-highest // 8) < computed_norm < 2.0 ** (highest // 8):
        return 1.0
    on_host = setting.place.gpu.to_host(vector) if setting.place.gpu else vector
    largest = float(setting.ranks.total(np.abs(on_host.view(on_host.real.dtype)).max(initial=0)))
    if not largest or not math.isfinite(largest):
        return 1.0
    return math.ldexp(1, min(max(-math.frexp(largest)[1], 4 - highest), highest - 4))
