"""The product of two sparse matrices.

Its entries are counted first, so that each task knows where to write. That is a third of the work, so a single call
on one thread only guesses their number from a sample, and counts if the guess turns out too low.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from plait._backends.threads import board, operands, pool
from plait._backends.threads.accumulators import Accumulators, Scratch
from plait._backends.threads.code import address_of
from plait._backends.threads.jobs import Instance, SparseProductJob
from plait._backends.threads.tasks import number_entries
from plait._errors import OutOfMemoryError
from plait._matrix.pattern import Pattern
from plait._problems.room import Room
from plait._problems.sparse_results import ProductProblem, SparseHostKernel
from plait._runtime.arrays import Array, DType
from plait._runtime.memory import require_host_memory, require_within_limit
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import index_dtype

_TERMS_A_RUN = 1 << 23  # of a thread: some tens of milliseconds
_TERMS_A_TASK, _FEWEST_ENTRIES, _MOST_TASKS = 1 << 14, 16, 1 << 12
_MOST_UNSAMPLED, _MARGIN = 1 << 16, 1.2  # entries that a guess may take on trust, and what it adds to a sample's


@cache
def _instances(index: DType, dtype: DType) -> tuple[Instance, Instance, Instance]:
    names = "a_indptr", "a_indices", "b_indptr", "b_indices", "marks", "found", "indptr", "indices"
    indices, values = dict.fromkeys(names, index), dict.fromkeys(("sums", "a_values", "b_values", "values"), dtype)
    of_values = Instance.of("product_values", **indices, **values)
    return Instance.of("sort", columns=index), Instance.of("product_pattern", **indices), of_values


def _index_dtype(problem: ProductProblem) -> DType:
    return np.promote_types(problem.a.indices.dtype, problem.b.indices.dtype)


def sparse_product_instances(problem: ProductProblem) -> tuple[Instance, Instance, Instance]:
    return _instances(_index_dtype(problem), problem.dtype)


class SparseProduct(SparseHostKernel):
    description = "a row at a time in each thread's dense accumulator, then sorted"

    def __init__(self, problem: ProductProblem) -> None:
        a, b, limit = problem.a, problem.b, problem.memory_limit
        self._problem, self._columns = problem, None
        self._use(b, _index_dtype(problem))
        if b.shape[1] > 16 * b.nnz + 65536 or (limit and self._accumulators.bytes_a_thread > limit):
            self._columns, b = b.without_empty_columns(problem.place)
            self._use(b, self._index)
        require_within_limit(self._accumulators.bytes_a_thread, limit, "a row's accumulator, and the work beside it,")
        # The tasks are cut by A's entries. Where some of B's rows are long they are small, and so even out.
        most = min(_MOST_TASKS, (limit or 2**62) // (32 * board.TASK_LINE))
        count = min(a.nnz * (b.longest_row + 1) // _TERMS_A_TASK, a.nnz // _FEWEST_ENTRIES, most) + 1
        self._tasks, self._room = np.zeros((count, board.TASK_LINE), np.int64), 0
        scratch = self._accumulators.allocate(count)
        if problem.planned or limit or len(scratch.sums) > 1 or not self._guess(scratch):
            scratch = self._count(scratch)
        self._unused = [] if problem.planned else [scratch]  # whose pages are already there
        if problem.planned:
            csr = operands.empty_csr(self._problem.shape[0], self._room, self._index)
            self._finish(self._tasks, board.PATTERN, scratch, (*csr, 0, 0, 0))
            self._keep(self._tasks, *csr)

    def _use(self, b: Pattern, index: DType) -> None:
        """Takes this B, with indices of that type, and loads the kernels for them."""
        sort, of_pattern, of_values = _instances(index, self._problem.dtype)
        self._b, self._index, self._sort, self._of_pattern = b, index, address_of(sort), address_of(of_pattern)
        self._of_values = operands.load(of_values)
        self._operands = *operands.plain_csr(self._problem.a, index), *operands.plain_csr(b, index)
        self._accumulators = Accumulators(self._problem, b, index)

    def _guess(self, scratch: Scratch) -> bool:
        """Guesses the room that the result needs, and says whether that much is easy to spare."""
        a, b = self._problem.a, self._b
        room = min(a.nnz * b.longest_row, a.shape[0] * b.shape[1])
        if room > _MOST_UNSAMPLED:
            self._finish(self._tasks, board.SAMPLE, scratch, (0,) * 5)
            entries, longest_row = number_entries(self._tasks)
            room = min(room, int((entries * _MARGIN + longest_row) * _row_step(a.shape[0])))
            try:
                self._require(2 * room)
            except OutOfMemoryError:
                return False
        self._room = room
        return index_dtype(room).itemsize <= self._index.itemsize

    def _require(self, entries: int) -> None:
        Room(self._problem).require(entries)
        require_host_memory(entries * (self._problem.dtype.itemsize + 4), f"a product with {entries} entries")

    def _count(self, scratch: Scratch) -> Scratch:
        """Counts the entries and refuses too many. It gives the scratch for the next stage."""
        scratch.words[:, board.MARKS_CLEARED] = 0  # a sample may have left some
        self._finish(self._tasks, board.COUNT, scratch, (0,) * 5)
        self._room = nnz = number_entries(self._tasks)[0]
        self._require(nnz)
        if self._columns is not None:
            what = "the result's columns under their new numbers, and the work beside them,"
            require_within_limit(3 * nnz * self._index.itemsize, self._problem.memory_limit, what)
        if index_dtype(nnz).itemsize <= self._index.itemsize:
            return scratch
        self._use(self._b, index_dtype(nnz))
        return self._accumulators.allocate(len(self._tasks))

    @property
    def workspace_bytes(self) -> int:
        renumbered = [] if self._columns is None else [self._columns, self._b.indices]
        renumbered += self._csr[1:] if renumbered and self.pattern else []
        return sum(array.nbytes for array in (self._tasks, *renumbered))

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        tasks, values, finds = self._tasks.copy(), np.empty(self._room, self._problem.dtype), self.pattern is None
        csr = operands.empty_csr(self._problem.shape[0], self._room, self._index) if finds else self._csr
        scratch = self._unused.pop() if self._unused else self._accumulators.allocate(len(tasks), finds)
        arrays = *csr, operands.plain(inputs[0]), operands.plain(inputs[1]), values
        self._finish(tasks, board.BOTH if finds else board.VALUES, scratch, arrays, 1.0 if alpha.imag else alpha.real)
        if finds and tasks.item(-1, board.STAGE_DONE) != board.BOTH:
            del values, csr, arrays  # the guess was too low
            self._unused = [self._count(scratch)]
            return self.run(inputs, out, alpha, beta)
        if finds:
            self._keep(tasks, *csr)
        values = _first(values, self._room)
        return scale_in_place(values, alpha) if alpha.imag else values

    def _finish(self, tasks: Array, stage: int, scratch: Scratch, arrays: tuple[Array, ...], alpha: float = 1) -> None:
        """Runs a stage to its end. `arrays` are the result's two of indices, and the three of values."""
        function = self._of_pattern if stage < board.BOTH else self._of_values
        rows, spent = self._problem.a.shape[0], scratch.words[:, board.TERMS_DONE]
        parts = scratch.sums.shape[1], scratch.found.shape[1], scratch.words.shape[1]
        sizes = rows, len(tasks), _row_step(rows), self._room, *parts
        job = SparseProductJob._make((
            tasks, *self._operands, *scratch, *arrays, *sizes, stage, _TERMS_A_RUN, self._sort, alpha
        ))  # fmt: skip
        is_guessed = stage == board.BOTH and tasks.item(board.STAGE_DONE) < board.COUNT
        while True:
            spent[...] = 0
            pool.run(function, job, len(tasks), 1 if is_guessed else len(spent))
            if max(spent.tolist()) <= _TERMS_A_RUN:
                return
            if stage <= board.COUNT:
                Room(self._problem).require(int(tasks[:, board.ENTRIES].sum()))

    def _keep(self, tasks: Array, indptr: Array, indices: Array) -> None:
        (nnz, longest_row), shape = number_entries(tasks), self._problem.shape
        self._tasks, self._room, self._csr = tasks, nnz, (indptr, indices := _first(indices, nnz))
        indices, dtype = indices if self._columns is None else self._columns[indices], index_dtype(*shape, nnz)
        self.pattern = Pattern(shape, indptr.astype(dtype, copy=False), indices.astype(dtype, copy=False), longest_row)


def _row_step(rows: int) -> int:
    """Says of how many rows a sample counts one. It is a prime, so as not to fall in step with a grid."""
    return 23 if rows < 100_000 else 101


def _first(array: Array, count: int) -> Array:
    """Gives that many elements. They are copied if they would otherwise keep twice their memory alive."""
    return array if count == len(array) else array[:count] if 2 * count > len(array) else array[:count].copy()
