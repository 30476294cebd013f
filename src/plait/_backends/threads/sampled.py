"""The sampled product."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait._backends.threads import operands, pool
from plait._backends.threads.jobs import Instance, SampledJob
from plait._backends.threads.tasks import tasks_of
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import SampledProblem, SparseHostKernel
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype


def sampled_instance(problem: SampledProblem) -> Instance:
    index, dtype = problem.pattern.indices.dtype, sum_dtype(problem.dtype)
    return Instance.of("sampled", indptr=index, indices=index, values=dtype, u=real_dtype(dtype), w=real_dtype(dtype))


class Sampled(SparseHostKernel):
    description = "a dot product for each entry, in tasks of equal work"
    pattern: Pattern

    def __init__(self, problem: SampledProblem) -> None:
        self._function = operands.load(sampled_instance(problem))
        self.pattern, self._dtype, self._tasks = problem.pattern, sum_dtype(problem.dtype), tasks_of(problem.pattern)
        self._indices = [operands.plain(array) for array in problem.pattern.csr]

    @property
    def workspace_bytes(self) -> int:
        return self._tasks.nbytes

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        nnz, table, (indptr, indices) = self.pattern.nnz, self._tasks.table, self._indices
        u, w = (operands.by_rows(each, self._dtype) for each in inputs)
        values, depth = np.empty(nnz, self._dtype), u.shape[1] * operands.reals_in(self._dtype)
        job = SampledJob(
            table, indptr, indices, values, u, w,
            nnz, operands.row_stride(u), operands.row_stride(w), depth, alpha.real, alpha.imag,
        )  # fmt: skip
        pool.run(self._function, job, len(table), pool.threads_for(nnz * (2 + depth // 4)))
        return values
