"""The sampled product of sampled.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._runtime.launch import BLOCK, blocks_for, lanes_for
from plait._runtime.scalars import Factor
from plait._sparse.kernels import kernel
from plait._sparse.launches import bind_pair
from plait._sparse.layouts import Strides, is_column_major
from plait._sparse.sparse_result.problem import DenseForm, GpuKernel, SampledProblem
from plait._sparse.staging import Staging

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_TERMS_A_LANE = 8
_ROUNDS_A_BLOCK = 8


class Sampled(GpuKernel):
    description = "a group of threads an entry"

    def __init__(self, gpu: Gpu, problem: SampledProblem) -> None:
        self.pattern = pattern = problem.pattern
        self._u, self._w = (_row_major_copy(problem, form) for form in (problem.u, problem.w))
        self.exclusive = bool(self._u or self._w)
        lanes = lanes_for(problem.depth / _TERMS_A_LANE, fewest=4 if problem.depth >= 8 else 1)
        span = _ROUNDS_A_BLOCK * BLOCK // lanes
        name = kernel("sampled_product", pattern.indices.dtype, problem.u.dtype, problem.w.dtype, problem.dtype)
        arguments = pattern.csr, pattern.shape[0], pattern.nnz, span, problem.depth, lanes
        self._run = bind_pair(gpu, name, blocks_for(pattern.nnz, span), problem.dtype, *arguments)

    @property
    def workspace_bytes(self) -> int:
        return sum(copy.nbytes for copy in (self._u, self._w) if copy)

    def run(
        self, u: int, u_strides: Strides, w: int, w_strides: Strides, out: int, alpha: Factor, beta: Factor, stream: int
    ) -> None:
        if self._u:
            u, u_strides = self._u.bring(u, u_strides, stream), self._u.strides
        if self._w:
            w, w_strides = self._w.bring(w, w_strides, stream), self._w.strides
        self._run(u, u_strides, w, w_strides, out, alpha, beta, stream)


def _row_major_copy(problem: SampledProblem, form: DenseForm) -> Staging | None:
    """Each use of a row of a column-major operand touches a sector for each element. Two uses repay a copy."""
    rows, depth = form.shape
    if is_column_major(form.layout) and depth >= 4 and problem.pattern.nnz >= 2 * rows:
        return Staging(problem.place, form.shape, form.dtype, form.dtype, None)
    return None
