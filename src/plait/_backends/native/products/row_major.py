"""A product that first copies a column-major X into rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import GpuKernel, Strides
from plait._problems.dense_results import MultiplyProblem
from plait._problems.layouts import Layout, Shape, is_column_major
from plait._runtime.numbers.scalars import Factor


def repays_a_copy(shape: Shape, layout: Layout, uses: int) -> bool:
    """Says whether a row-major copy pays. A column-major row costs a sector an element, so two uses repay a copy."""
    rows, width = shape
    return is_column_major(layout) and width >= 4 and uses >= 2 * rows


class OnRowMajorCopy(GpuKernel):
    exclusive = True  # the copy

    def __init__(self, problem: MultiplyProblem, build: Callable[[MultiplyProblem], GpuKernel]) -> None:
        layouts = problem.layouts
        self._x = Staging(problem.place, problem.x_shape, layouts.x_dtype, layouts.x_dtype, None)
        self._kernel = build(replace(problem, layouts=layouts._replace(x_layout=self._x.strides)))
        self.description = f"{self._kernel.description}, on a row-major copy of x"

    @property
    def workspace_bytes(self) -> int:
        return self._x.nbytes + self._kernel.workspace_bytes

    def refresh(self, stream: int) -> None:
        self._kernel.refresh(stream)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        x = self._x.bring(addresses[0], strides[0], stream)
        self._kernel.run((x, addresses[1]), (self._x.strides, strides[1]), alpha, beta, stream)
