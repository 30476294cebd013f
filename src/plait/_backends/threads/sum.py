"""The sum of two sparse matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from plait._backends.threads import board, operands, pool
from plait._backends.threads.code import address_of
from plait._backends.threads.jobs import Instance, SumJob
from plait._backends.threads.tasks import number_entries
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import SparseHostKernel, SumProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import index_dtype

_WORK_A_TASK, _MOST_TASKS = 1 << 13, 512
_NO_SOURCES = np.empty(0, np.int8)


def _index_dtype(problem: SumProblem) -> DType:
    return index_dtype(*problem.a.shape, problem.a.nnz + problem.b.nnz)


@cache
def _instances(index: DType, dtype: DType) -> tuple[Instance, Instance]:
    indices = dict.fromkeys(("a_indptr", "a_indices", "b_indptr", "b_indices", "indptr", "indices"), index)
    return Instance.of("sum_pattern", **indices), Instance.of(
        "sum_values", **indices, a_values=dtype, b_values=dtype, values=dtype
    )


def sum_instances(problem: SumProblem) -> tuple[Instance, Instance]:
    return _instances(_index_dtype(problem), problem.dtype)


class Sum(SparseHostKernel):
    description = "the rows merged, in tasks of equal work"

    def __init__(self, problem: SumProblem) -> None:
        a, b, self._index = problem.a, problem.b, _index_dtype(problem)
        of_pattern, of_values = _instances(self._index, problem.dtype)
        self._of_pattern, self._of_values = address_of(of_pattern), operands.load(of_values)
        self._shape, self._work, self._are_equal = a.shape, a.shape[0] + a.nnz + b.nnz, problem.has_one_pattern
        is_shared = problem.planned or pool.threads_for(self._work) > 1  # a plan may get more threads later
        count = min(self._work // _WORK_A_TASK + 1, _MOST_TASKS) if is_shared else 1
        self._tasks, self._sources = np.zeros((count, board.TASK_LINE), np.int64), _NO_SOURCES
        if self._are_equal:
            self.pattern, self._operands, self._room = a.for_a_result(problem.place), (0,) * 4, a.nnz
            cuts = np.arange(count + 1) * a.nnz // count
            self._tasks[:, board.START : board.START_IN_B + 1] = cuts[:-1, None]
            self._tasks[:, board.ENTRIES] = cuts[1:] - cuts[:-1]
            return
        self._operands = *operands.plain_csr(a, self._index), *operands.plain_csr(b, self._index)
        if count == 1 and not problem.planned:  # one task needs no count, and fills at least half of this room
            self._tasks[0, board.END_ROW], self._room = a.shape[0], a.nnz + b.nnz
            return
        self._run(self._tasks, board.COUNT, (0,) * 5)
        self._room = number_entries(self._tasks)[0]
        if problem.planned:
            csr = operands.empty_csr(self._shape[0], self._room, self._index)
            self._sources = np.empty(self._room, np.int8)
            self._run(self._tasks, board.PATTERN, (*csr, 0, 0, 0))
            self.pattern = self._pattern_of(self._tasks, *csr)

    @property
    def workspace_bytes(self) -> int:
        return int(self._tasks.nbytes + self._sources.nbytes)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        (first, alpha), (second, beta) = _with_real_factor(inputs[0], alpha), _with_real_factor(inputs[1], beta)
        values = np.empty(self._room, first.dtype)
        if self._are_equal or self._sources is not _NO_SOURCES:
            self._run(self._tasks, board.VALUES, (0, 0, first, second, values), alpha, beta)
            return values
        tasks, csr = self._tasks.copy(), operands.empty_csr(self._shape[0], self._room, self._index)
        self._run(tasks, board.BOTH, (*csr, first, second, values), alpha, beta)
        self.pattern = pattern = self._pattern_of(tasks, *csr)
        return values[: pattern.nnz]

    def _run(self, tasks: Array, stage: int, arrays: tuple[Array, ...], alpha: float = 1.0, beta: float = 1.0) -> None:
        sizes = self._shape[0], len(tasks), stage, self._are_equal
        job = SumJob._make((tasks, *self._operands, self._sources, *arrays, *sizes, alpha, beta))
        function = self._of_pattern if stage < board.BOTH else self._of_values
        pool.run(function, job, len(tasks), pool.threads_for(self._work))

    def _pattern_of(self, tasks: Array, indptr: Array, indices: Array) -> Pattern:
        nnz, longest_row = number_entries(tasks)
        return Pattern(self._shape, indptr, indices[:nnz], longest_row).with_indices(index_dtype(*self._shape, nnz))


def _with_real_factor(values: Array, factor: Scalar) -> tuple[Array, float]:
    return (scale_in_place(values.copy(), factor), 1.0) if factor.imag else (operands.plain(values), factor.real)
