"""One product with an operator, outside any method."""

from __future__ import annotations

from plait._linalg.engine.operator import Operator
from plait._linalg.setting import Setting
from plait._runtime.arrays import Array


class Application:
    def __init__(self, setting: Setting, operator: Operator) -> None:
        run = setting.recording()
        self._x, self._y = run.output(operator.shape[1]), run.output(operator.shape[0])
        with run.section("product"):
            operator(self._x, self._y)
        self._setting, self._machine = setting, setting.machine(run)

    def move_to(self, setting: Setting) -> None:
        """Serves another call of the same type and device."""
        self._setting = setting
        self._machine.refresh(setting.place)

    def of(self, x: Array) -> Array:
        """Gives the product, in memory that the next one overwrites."""
        self._setting.load(self._machine.array(self._x), x)
        self._machine.run("product")
        return self._machine.array(self._y)
