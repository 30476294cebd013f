"""The product of two sparse matrices, in blocks of rows: they bound the workspace, and the cost of a dropped zero."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait._backends.scipy.zeros import on_whole
from plait._matrix.pattern import Pattern, cut_rows
from plait._problems.room import Room
from plait._problems.sparse_results import ProductProblem, SparseHostKernel
from plait._runtime.arrays import Array
from plait._runtime.memory import require_host_memory, require_within_limit
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.scipy_private import kernels

_BYTES_AN_ENTRY = 80  # of a block's result, at most, while its zeros are put back
_USUAL_ENTRIES = 1 << 18
_MOST_UNCHECKED = 64  # times a block's usual terms, which rows may have at worst before their terms are looked up


class _Block(NamedTuple):
    rows: slice
    in_a: slice
    in_result: slice


class Product(SparseHostKernel):
    def __init__(self, problem: ProductProblem) -> None:
        self._shape, limit, b = problem.shape, problem.memory_limit, problem.b
        self._columns: Array | None = None
        bytes_a_column = problem.dtype.itemsize + 8
        if b.shape[1] > 4 * b.nnz + 1024 or 4 * b.shape[1] * bytes_a_column > (limit or np.inf):
            self._columns, b = b.without_empty_columns(problem.place)
        dtype = np.result_type(problem.a.indices.dtype, b.indices.dtype)
        self._a, self._b = problem.a.with_indices(dtype), b.with_indices(dtype)
        # The limit has a quarter for the accumulator, a quarter for the orders, and half for a block.
        require_within_limit(4 * b.shape[1] * bytes_a_column, limit, "a row's accumulator, and the work beside it,")
        self._blocks = self._cut(limit, Room(problem))
        self._nnz = self._blocks[-1].in_result.stop if self._blocks else 0
        require_host_memory(self._nnz * (problem.dtype.itemsize + 4), f"a product with {self._nnz} entries")
        self.description = f"a row at a time in a dense accumulator, then sorted, in {len(self._blocks)} blocks"

        self._orders: list[Array] = []  # of each block's entries as the kernel gives them, if it drops none
        if problem.planned:
            indptr, indices = self._empty_pattern()
            for block in self._blocks:
                found, order = self._find_pattern(block)
                self._enter(block, found, indptr, indices)
                if 4 * self._nnz * order.itemsize <= (limit or np.inf):
                    self._orders.append(order)
            self.pattern = Pattern.of(self._shape, indptr, indices)

    def _cut(self, limit: int | None, room: Room) -> list[_Block]:
        a, b = self._a, self._b
        # Each block clears an accumulator, so it should have several entries a column.
        most = min(max(_USUAL_ENTRIES, 8 * b.shape[1]), (limit or 2**62) // (2 * _BYTES_AN_ENTRY), 2**30)
        blocks, before = [], 0
        for waiting in self._first_cuts(most):
            while waiting:
                start, end = waiting.pop()
                rows = a.indptr[start : end + 1]
                count = int(kernels.csr_matmat_maxnnz(end - start, b.shape[1], rows, a.indices, *b.csr))
                room.require(before + count)
                if end - start > 1 and count + end - start > (most if limit else min(4 * most, 2**30)):
                    waiting += [((start + end) // 2, end), (start, (start + end) // 2)]
                    continue
                require_within_limit(2 * count * _BYTES_AN_ENTRY, limit, f"row {start}, with {count} entries,")
                blocks.append(_Block(slice(start, end), slice(rows[0], rows[-1]), slice(before, before + count)))
                before += count
        return blocks

    def _first_cuts(self, most: int) -> Iterator[list[tuple[int, int]]]:
        """Gives stacks of runs of rows, each with about `most` terms, so that no one count takes long."""
        a, b = self._a, self._b
        for start, end in pairwise(cut_rows(a.indptr, int(most / max(b.mean_row, 1)))):
            named = a.indices[a.indptr[start] : a.indptr[end]]
            if end - start == 1 or len(named) * b.longest_row <= _MOST_UNCHECKED * most:
                yield [(start, end)]
                continue
            terms = np.zeros(len(named) + 1, np.int64)
            np.cumsum(b.indptr[1:].take(named) - b.indptr.take(named), out=terms[1:])
            cuts = cut_rows(terms[a.indptr[start : end + 1] - a.indptr[start]], 4 * most)
            del terms
            yield [(start + first, start + last) for first, last in pairwise(cuts)][::-1]

    @property
    def workspace_bytes(self) -> int:
        renumbered = [] if self._columns is None else [self._columns, self._b.indices]
        return sum(array.nbytes for array in (*self._orders, *renumbered))

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        first, second = inputs[0], np.ascontiguousarray(inputs[1])
        values, arrays = np.empty(self._nnz, first.dtype), () if self.pattern else self._empty_pattern()
        for number, block in enumerate(self._blocks):
            own = values[block.in_result]
            given = np.empty_like(own) if self._orders else own
            found = self._multiply(block, first[block.in_a], second, given)
            if found.nnz < len(own):
                part, found = found, self._find_pattern(block)[0]
                own[...] = on_whole(part, given[: part.nnz], found)
            elif self._orders:
                given.take(self._orders[number], out=own, mode="clip")  # any other mode works through a buffer
            else:
                kernels.csr_sort_indices(found.shape[0], *found.csr, own)
            if arrays:
                self._enter(block, found, *arrays)
        self.pattern = self.pattern or Pattern.of(self._shape, *arrays)
        return scale_in_place(values, alpha)

    def _multiply(self, block: _Block, first: Array, second: Array, values: Array) -> Pattern:
        """Multiplies one block into `values`, and gives its pattern, whose rows are unsorted and lack the zeros."""
        a, b = self._a, self._b
        own_indptr = a.indptr[block.rows.start : block.rows.stop + 1] - block.in_a.start
        shape = len(own_indptr) - 1, b.shape[1]
        indptr, indices = np.empty_like(own_indptr), np.empty(len(values), a.indices.dtype)
        kernels.csr_matmat(*shape, own_indptr, a.indices[block.in_a], first, *b.csr, second, indptr, indices, values)
        return Pattern(shape, indptr, indices[: indptr[-1]], longest_row=b.shape[1])

    def _find_pattern(self, block: _Block) -> tuple[Pattern, Array]:
        order = np.arange(block.in_result.stop - block.in_result.start)
        marks = np.ones(block.in_a.stop - block.in_a.start, bool)  # True + True is True, so nothing cancels
        pattern = self._multiply(block, marks, self._marks_of_b, np.empty(len(order), bool))
        kernels.csr_sort_indices(pattern.shape[0], *pattern.csr, order)
        return pattern, order

    @cached_property
    def _marks_of_b(self) -> Array:
        return np.ones(self._b.nnz, bool)

    def _empty_pattern(self) -> tuple[Array, Array]:
        dtype = index_dtype(*self._shape, self._nnz)
        return np.zeros(self._shape[0] + 1, dtype), np.empty(self._nnz, dtype)

    def _enter(self, block: _Block, found: Pattern, indptr: Array, indices: Array) -> None:
        np.add(found.indptr[1:], block.in_result.start, out=indptr[1:][block.rows], dtype=indptr.dtype)
        indices[block.in_result] = found.indices if self._columns is None else self._columns[found.indices]
