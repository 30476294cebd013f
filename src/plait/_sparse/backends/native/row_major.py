"""A product that first copies a column-major X into rows."""

from collections.abc import Callable
from dataclasses import replace

from plait._runtime.scalars import Factor
from plait._sparse.dense_result.problem import GpuKernel, Problem
from plait._sparse.layouts import Layout, Shape, Strides, is_column_major
from plait._sparse.staging import Staging


def repays_a_copy(shape: Shape, layout: Layout, uses: int) -> bool:
    """Each use of a row of a column-major operand touches a sector for each element. Two uses repay a copy."""
    rows, width = shape
    return is_column_major(layout) and width >= 4 and uses >= 2 * rows


class OnRowMajorCopy(GpuKernel):
    exclusive = True  # the copy

    def __init__(self, problem: Problem, build: Callable[[Problem], GpuKernel]) -> None:
        form = problem.form
        self._x = Staging(problem.place, problem.x_shape, form.x_dtype, form.x_dtype, None)
        self._kernel = build(replace(problem, form=form._replace(x_layout=self._x.strides)))
        self.description = f"{self._kernel.description}, on a row-major copy of x"

    @property
    def workspace_bytes(self) -> int:
        return self._x.nbytes + self._kernel.workspace_bytes

    def refresh(self, stream: int) -> None:
        self._kernel.refresh(stream)

    def run(
        self, x: int, x_strides: Strides, y: int, y_strides: Strides, alpha: Factor, beta: Factor, stream: int
    ) -> None:
        self._kernel.run(self._x.bring(x, x_strides, stream), self._x.strides, y, y_strides, alpha, beta, stream)
