"""Restarted GMRES. It is preconditioned from the right, so what it minimises is the true residual."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import get_lapack_funcs

from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Combination, Recording, Status
from plait._linalg.methods.method import Method
from plait._linalg.setting import Setting


class Gmres(Method):
    """A round is one cycle. Each run of a section waits for the GPU, so one section does all that lies between two."""

    after_a_round = None

    def __init__(self, setting: Setting, m: Operator | None, restart: int) -> None:
        self._restart, self._basis = restart, setting.basis(restart)
        super().__init__(setting, m)

    def set_residual(self, value: Combination) -> None:
        super().set_residual(value)
        self.r.recording.given(self._basis.newest).set((1 / self.residual) * self.r)

    def record(self, run: Recording) -> None:
        x, v = self.x, run.given(self._basis.newest)
        with run.section("step"):
            run.extend(self._basis, self.a(z := self.preconditioned(v)))
        with run.section("update"):
            x += self.residual * self.preconditioned(v, z)
            self.set_residual(self.b - self.a(x))

    def improve(self, most: int, one_by_one: bool) -> Iterator[tuple[Status, list[float]]]:
        machine, basis, first = self.machine, self._basis, self.machine[self.residual]
        basis.begin(tolerance=machine[self.aim] / first)
        status, shares = basis.grow(machine, min(most, self._restart))
        if status is Status.NOT_FINITE:
            yield status, []
            return
        hessenberg = basis.hessenberg()
        right_side = np.zeros(len(hessenberg), hessenberg.dtype)
        right_side[0] = basis.r[0, 0]
        if basis.is_invariant:  # only then can it lack full rank
            factors = np.linalg.lstsq(hessenberg, right_side)[0]
        else:
            factors = get_lapack_funcs("gels", dtype=hessenberg.dtype)(hessenberg, right_side)[1][:-1]
        basis.combine(factors[:, None], basis.newest[None])
        machine.run("update")
        yield status, [*(first * each for each in shares), machine[self.residual]][1:]
