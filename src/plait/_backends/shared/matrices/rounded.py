"""A sum or a product of halves on a GPU: a float32 kernel writes to a buffer, which is then rounded once."""

from __future__ import annotations

from collections.abc import Sequence

from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import Strides
from plait._problems.sparse_results import SparseGpuKernel, SparseResultProblem, SumProblem
from plait._runtime.arrays import DType
from plait._runtime.numbers.scalars import Factor


class Rounded(SparseGpuKernel):
    exclusive = True  # the buffer

    def __init__(self, kernel: SparseGpuKernel, problem: SparseResultProblem, dtype: DType) -> None:
        """Wraps `kernel`, which solves `problem`, so that the result is of `dtype`."""
        self._kernel, self._is_sum = kernel, isinstance(problem, SumProblem)
        self.pattern, self.description = kernel.pattern, f"{kernel.description}, rounded from {problem.dtype}"
        self._sums = Staging(problem.place, (kernel.pattern.nnz, 1), dtype, problem.dtype, None, is_result=True)
        problem.place.wait()

    @property
    def workspace_bytes(self) -> int:
        return self._kernel.workspace_bytes + self._sums.nbytes

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        of_b, of_out = (beta, 0.0) if self._is_sum else (0.0, beta)
        sums = self._sums
        self._kernel.run((*addresses[:-1], sums.buffer(stream)), (*strides[:-1], sums.strides), alpha, of_b, stream)
        sums.deliver(addresses[-1], strides[-1], 1.0, of_out, stream)
