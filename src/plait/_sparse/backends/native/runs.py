"""Picks the instance of a kernel that loads the longest runs (runs.cuh) that its operands allow."""

from __future__ import annotations

import math
from abc import abstractmethod

from plait._runtime.arrays import ALIGNMENT, DType
from plait._runtime.scalars import Factor
from plait._sparse.dense_result.problem import Form, GpuKernel
from plait._sparse.launches import Run
from plait._sparse.layouts import LONGEST_STRIDE, Strides


def longest_run(width: int, *dtypes: DType, most_bytes: int = ALIGNMENT) -> int:
    return math.gcd(width, max(most_bytes // max(dtype.itemsize for dtype in dtypes), 1))


def run_for(longest: int, dtype: DType, address: int, strides: Strides | None) -> int:
    """`longest` for an operand whose rows are contiguous and aligned for it, and otherwise 1."""
    (down, across), size = strides or (0, 0), dtype.itemsize
    fits = across == size and not (address | down) % (longest * size) and abs(down) < LONGEST_STRIDE
    return longest if fits else 1


class InRuns(GpuKernel):
    """A product that has an instance for a row-major, aligned X, and one for any other."""

    def _expect(self, form: Form, longest: int) -> None:
        self._x_dtype, self._longest_run = form.x_dtype, longest
        expected = run_for(longest, form.x_dtype, 0, form.x_layout)
        self._instances = {expected: self._bind(expected)}

    @abstractmethod
    def _bind(self, run: int) -> Run:
        """It must not allocate."""

    def run(
        self, x: int, x_strides: Strides, y: int, y_strides: Strides, alpha: Factor, beta: Factor, stream: int
    ) -> None:
        if (run := run_for(self._longest_run, self._x_dtype, x, x_strides)) not in self._instances:
            self._instances[run] = self._bind(run)
        self._instances[run](x, x_strides, y, y_strides, alpha, beta, stream)
