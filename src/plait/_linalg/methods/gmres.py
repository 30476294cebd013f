"""Restarted GMRES. It is preconditioned from the right, so what it minimises is the true residual."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Recording, Status
from plait._linalg.methods.method import Method
from plait._linalg.setting import Setting


class Gmres(Method):
    """A round is one cycle."""

    name = "gmres"

    def __init__(self, setting: Setting, m: Operator | None, restart: int) -> None:
        self._restart, self._basis = restart, setting.basis(restart)
        super().__init__(setting, m)

    def record(self, run: Recording) -> None:
        x, v = self.x, run.given(self._basis.newest)
        with run.section("start"):
            v.set((1 / self.residual) * self.r)
        with run.section("step"):
            run.extend(self._basis, self.a(z := self.preconditioned(v)))
        with run.section("update"):
            x += self.residual * self.preconditioned(v, z)

    def improve(self, most: int, one_by_one: bool) -> Iterator[tuple[Status, list[float]]]:
        machine, basis, first = self.machine, self._basis, self.machine[self.residual]
        machine.run("start")
        basis.begin(tolerance=machine[self.aim] / first)
        status, shares = basis.grow(machine, min(most, self._restart))
        if status is Status.NOT_FINITE:
            yield Status.NOT_FINITE, []
            return
        hessenberg = basis.hessenberg()
        right_side = np.zeros(len(hessenberg), hessenberg.dtype)
        right_side[0] = basis.r[0, 0]
        factors = scipy.linalg.lstsq(hessenberg, right_side, check_finite=False, lapack_driver="gelsy")[0]
        basis.combine(factors[:, None], basis.newest[None])
        machine.run("update")
        last = float(np.linalg.norm(right_side - hessenberg @ factors))
        yield status, [first * each for each in [*shares, last][1:]]
