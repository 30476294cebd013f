"""Triangular solves. They need no analysis, and no copy of the triangle."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from plait._backends.threads import operands, pool
from plait._backends.threads.jobs import Instance, SolveJob
from plait._core.kernel import Commit, HostKernel
from plait._problems.dense_results import SolveProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype
from plait._runtime.places import Place


def _values_dtype(matrix: DType, result: DType) -> DType:
    return sum_dtype(result) if matrix.kind == "c" else real_dtype(sum_dtype(result))


@cache
def solve_instance(index: DType, matrix: DType, result: DType) -> Instance:
    values = _values_dtype(matrix, result)
    return Instance.of("solve", indptr=index, indices=index, values=values, x=real_dtype(values))


class Solve(HostKernel):
    description = "plain substitution on the stored entries, on one core"

    def __init__(self, problem: SolveProblem) -> None:
        index, matrix, result = problem.pattern.indices.dtype, problem.values.dtype, problem.layouts.y_dtype
        self._function, self._dtype = operands.load(solve_instance(index, matrix, result)), sum_dtype(result)
        self._csr = problem.csr(transpose=False, dtype=_values_dtype(matrix, result))
        self._indices = operands.plain_csr(problem.pattern, index)
        self._orientation = problem.stored_lower, problem.transposed, -1.0 if problem.conjugated else 1.0

    @property
    def workspace_bytes(self) -> int:
        return self._csr.workspace_bytes

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        derived = self._csr.of(values, place)
        return lambda: setattr(self._csr, "values", derived)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        values = operands.plain(self._csr.values)
        if out is None or not operands.has_contiguous_rows(out) or np.may_share_memory(out, values):
            x = inputs[0].astype(self._dtype, order="C")
        else:
            x = out
            x[...] = inputs[0]
        if x.size:
            shape = len(x), operands.row_stride(x), x.size // len(x) * operands.reals_in(x.dtype)
            pool.run(self._function, SolveJob._make((*self._indices, values, x, *shape, *self._orientation)), 1, 1)
        scale_in_place(x, alpha)
        if out is None or out is x:
            return x
        out[...] = x
        return out
