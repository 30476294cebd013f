"""Chooses the kernel for a problem on matrices: by rule, or by timing the candidates on operands of ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.choice import Choice, choose
from plait._core.kernel import GpuKernel
from plait._core.timing import quick_seconds
from plait._errors import OutOfMemoryError
from plait._problems.base import MatrixProblem
from plait._problems.layouts import example_operand


def kernel_for(problem: MatrixProblem, backend: str, *, tune: bool, deterministic: bool) -> tuple[Any, Choice]:
    seconds_of = _timer(problem) if tune and problem.on_gpu and problem.timed_operands else None
    return choose(problem, SPARSE_BACKENDS, backend, seconds_of=seconds_of, repeatable=deterministic)


def _timer(problem: MatrixProblem) -> Callable[[GpuKernel], float] | None:
    """Gives None, so that the rule chooses, if there is no memory for the operands."""
    place = problem.place
    try:
        with place.allocating("timing the candidates"):
            arrays, strides = zip(*(example_operand(place, *each) for each in problem.timed_operands), strict=True)
    except OutOfMemoryError:
        return None

    def seconds_of(kernel: GpuKernel) -> float:
        addresses = [array.data.ptr for array in arrays]
        return quick_seconds(lambda: kernel.run(addresses, strides, 1.0, 0.0, place.stream), place.wait)

    return seconds_of
