"""Picks the instance of a kernel that loads the longest runs (runs.cuh) that its operands allow."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from plait._core.kernel import GpuKernel, Run, Strides
from plait._problems.dense_results import OperandLayouts
from plait._problems.layouts import LONGEST_STRIDE
from plait._runtime.arrays import ALIGNMENT, DType
from plait._runtime.numbers.scalars import Factor


def longest_run(width: int, *dtypes: DType, most_bytes: int = ALIGNMENT) -> int:
    return math.gcd(width, max(most_bytes // max(dtype.itemsize for dtype in dtypes), 1))


def run_for(longest: int, dtype: DType, address: int, strides: Strides | None) -> int:
    """Gives `longest` for an operand whose rows are contiguous and aligned for it, and otherwise 1."""
    return run_in_rows(longest, dtype, address, strides) or 1


def run_in_rows(longest: int, dtype: DType, address: int, strides: Strides | None) -> int:
    """Gives what `run_for` does, but 0 if the rows are not contiguous."""
    (down, across), size = strides or (0, 0), dtype.itemsize
    if across != size or abs(down) >= LONGEST_STRIDE:
        return 0
    return 1 if (address | down) % (longest * size) else longest


class ByRun(ABC):
    """Such a kernel has one instance for row-major, aligned operands, and one for any other."""

    _instances: dict[int, Run]

    @abstractmethod
    def _bind(self, run: int) -> Run:
        """Gives the instance that loads runs of this length. It must not allocate."""

    def _start_with(self, run: int) -> None:
        self._instances = {run: self._bind(run)}

    def _instance(self, run: int) -> Run:
        if run not in self._instances:
            self._instances[run] = self._bind(run)
        return self._instances[run]


class InRuns(ByRun, GpuKernel):
    """Such a product with a dense X picks its instance at each call, by how X lies: see `run_in_rows`."""

    def _expect(self, layouts: OperandLayouts, longest: int) -> None:
        self._x_dtype, self._longest_run = layouts.x_dtype, longest
        self._start_with(run_in_rows(longest, layouts.x_dtype, 0, layouts.x_layout))

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        run = run_in_rows(self._longest_run, self._x_dtype, addresses[0], strides[0])
        self._instance(run)(addresses, strides, alpha, beta, stream)
