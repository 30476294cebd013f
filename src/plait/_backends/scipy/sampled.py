"""The sampled product, which SciPy lacks."""

from collections.abc import Sequence

import numpy as np

from plait._matrix.pattern import Pattern, expand
from plait._problems.sparse_results import SampledProblem, SparseHostKernel
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype

_GATHERED_BYTES = 1 << 18  # of each operand at a time, so that they stay in the cache


class Sampled(SparseHostKernel):
    description = "rows of U and columns of V, gathered a few at a time"
    pattern: Pattern

    def __init__(self, problem: SampledProblem) -> None:
        self.pattern, self._dtype = problem.pattern, sum_dtype(problem.dtype)
        self._rows = expand(problem.place, problem.pattern.indptr, problem.pattern.nnz)

    @property
    def workspace_bytes(self) -> int:
        return int(self._rows.nbytes)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        pattern, values = self.pattern, np.empty(self.pattern.nnz, self._dtype)
        u, w = (np.ascontiguousarray(each, self._dtype) for each in inputs)
        step = max(_GATHERED_BYTES // max(u.shape[1] * u.itemsize, 1), 1)
        for start in range(0, pattern.nnz, step):
            some = slice(start, start + step)
            np.einsum("ij,ij->i", u.take(self._rows[some], 0), w.take(pattern.indices[some], 0), out=values[some])
        return scale_in_place(values, alpha)
