"""Products with a vector or a dense matrix."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from plait._backends.threads import operands, pool
from plait._backends.threads.jobs import Instance, ProductJob
from plait._backends.threads.tasks import tasks_of
from plait._core.kernel import Commit, HostKernel
from plait._problems.dense_results import MultiplyProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype
from plait._runtime.places import Place


def reads_through_order(problem: MultiplyProblem) -> bool:
    """Says whether a transpose reads its values in place: those that change externally would need a copy each run."""
    return problem.transposed and problem.changes_externally


def product_instance(problem: MultiplyProblem) -> Instance:
    dtypes = problem.pattern.indices.dtype, problem.values.dtype, problem.layouts.y_dtype
    return instance_for(*dtypes, reads_through_order(problem))


@cache
def instance_for(index: DType, matrix: DType, result: DType, through_order: bool) -> Instance:
    order, values, real = {"order": index} if through_order else {}, sum_dtype(matrix), real_dtype(sum_dtype(result))
    return Instance.of("product", indptr=index, indices=index, **order, values=values, x=real, y=real, pieces=real)


class Multiply(HostKernel):
    description = "CSR in tasks of equal work, with long rows in pieces"

    def __init__(self, problem: MultiplyProblem) -> None:
        self._function = operands.load(product_instance(problem))
        self._dtype, self._sign = sum_dtype(problem.layouts.y_dtype), -1.0 if problem.conjugated else 1.0
        selection, through_order = problem.orientation, reads_through_order(problem)
        self._csr = problem.csr(transpose=not through_order, dtype=sum_dtype(problem.values.dtype))
        self._pattern, self._tasks = selection.pattern, tasks_of(selection.pattern)
        order = selection.order if through_order else ()
        indices = (operands.plain(each, self._pattern.indices.dtype) for each in (*self._pattern.csr, order))
        self._arrays = [self._tasks.table, *indices]
        self._addresses = [array.ctypes.data for array in self._arrays]
        self._order_bytes = selection.nbytes if through_order else 0

    @property
    def workspace_bytes(self) -> int:
        return self._csr.workspace_bytes + self._order_bytes + self._tasks.nbytes

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        derived = self._csr.of(values, place)
        return lambda: setattr(self._csr, "values", derived)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        values, x = operands.plain(self._csr.values), operands.by_rows(inputs[0], self._dtype)
        if out is None:
            out = np.empty((self._pattern.shape[0], *x.shape[1:]), self._dtype)
        elif not operands.has_contiguous_rows(out) or np.may_share_memory(out, x) or np.may_share_memory(out, values):
            result = np.empty(out.shape, out.dtype)
            if beta:
                operands.copy(out, result)
            self._run(values, x, result, alpha, beta)
            operands.copy(result, out)
            return out
        self._run(values, x, out, alpha, beta)
        return out

    def _run(self, values: Array, x: Array, y: Array, alpha: Scalar, beta: Scalar) -> None:
        if not y.size:
            return
        tasks, nnz, width = self._tasks, self._pattern.nnz, y.size // len(y) * operands.reals_in(y.dtype)
        pieces: Array = np.empty((tasks.pieces, *y.shape[1:]), y.dtype) if tasks.pieces else 0
        job = ProductJob._make((
            *self._addresses, values, x, y, pieces,
            nnz, operands.row_stride(x), operands.row_stride(y), width,
            self._sign, alpha.real, alpha.imag, beta.real, beta.imag,
        ))  # fmt: skip
        pool.run(self._function, job, len(tasks.table), pool.threads_for((nnz + len(y)) * (1 + width // 4)))
        if tasks.pieces:
            with np.errstate(all="ignore"):  # as in the other rows
                sums = scale_in_place(np.add.reduceat(pieces, tasks.first_pieces), alpha)
                y[tasks.long_rows] = sums + scale_in_place(y[tasks.long_rows], beta) if beta else sums
