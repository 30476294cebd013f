"""The error of a solver that has no result to give."""

from __future__ import annotations

from typing import Any

from plait._errors import PlaitError


class ConvergenceError(PlaitError, RuntimeError):
    """The tolerance was not met. `x` is the last iterate, and `residuals` has the first residual and each later one."""

    __module__ = "plait.linalg"

    def __init__(self, message: str, x: Any = None, iterations: int = 0, residuals: Any = ()) -> None:
        super().__init__(message)
        self.x, self.iterations, self.residuals = x, iterations, residuals
