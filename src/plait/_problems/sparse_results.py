"""The problems of the operations that give a sparse matrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from plait._core.kernel import GpuKernel, HostKernel
from plait._matrix.on_gpu.rows import count_products
from plait._matrix.pattern import Pattern
from plait._problems.base import MatrixProblem
from plait._problems.layouts import DenseLayout, Shape, packed
from plait._runtime.arrays import DType

_GATHERED_BYTES = 32  # for an entry of A, at most, while the length of its row of B is looked up
_FEWEST_GATHERED, _MOST_GATHERED = 1 << 12, 1 << 22  # entries at a time


@dataclass(frozen=True, eq=False)
class SparseResultProblem(MatrixProblem):
    """Two operands give the values of a matrix of `dtype`. Only that of a sampled product can be a half."""

    dtype: DType
    planned: bool  # whether the kernel runs more than once


@dataclass(frozen=True, eq=False)
class SumProblem(SparseResultProblem):
    """alpha A + beta B. The operands are the matrices' values, in `dtype`."""

    name = "sum"

    a: Pattern
    b: Pattern
    deterministic: bool = False

    @property
    def has_one_pattern(self) -> bool:
        """Says whether A and B store the same entries. It is only for the host."""
        a, b = self.a, self.b
        if a is b or (a.nnz, a.longest_row) != (b.nnz, b.longest_row):
            return a is b
        starts_alike = a.indices[:64].tobytes() == b.indices[:64].astype(a.indices.dtype, copy=False).tobytes()
        return starts_alike and np.array_equal(a.indptr, b.indptr) and np.array_equal(a.indices, b.indices)


@dataclass(frozen=True, eq=False)
class ProductProblem(SparseResultProblem):
    """alpha A B + beta C, where C is the result. The operands are the matrices' values, in `dtype`."""

    name = "product of two sparse matrices"

    a: Pattern
    b: Pattern
    memory_limit: int | None  # of the workspace
    deterministic: bool = False
    single_call: bool = False  # whether it is `planned` only for a single call's sake, which no compilation may delay

    @property
    def shape(self) -> Shape:
        return self.a.shape[0], self.b.shape[1]

    @property
    def entries_at_a_time(self) -> int:
        """Says how many of A's entries may look up their rows of B at once."""
        return max(min((self.memory_limit or 2**62) // _GATHERED_BYTES, _MOST_GATHERED), 1)

    @cached_property
    def most_terms(self) -> int:
        """Gives the number of multiplications, or an upper bound where the limit leaves no room to count them."""
        a, ends, step, total = self.a, self.b.indptr, self.entries_at_a_time, 0
        if self.place.gpu:
            with self.place.allocating("counting a product's terms"):
                return count_products(self.place, a.indices, ends)
        if step < _FEWEST_GATHERED:
            return a.nnz * self.b.longest_row
        for first in range(0, a.nnz, step):
            with self.place.allocating("counting a product's terms"):
                named = a.indices[first : first + step]
                total += int((ends[1:][named] - ends[named]).sum(dtype=np.int64))
        return total


@dataclass(frozen=True, eq=False)
class MaskedProblem(SparseResultProblem):
    """alpha A B.T + beta C, at the entries of C, which is the result. The operands are the matrices' values."""

    name = "masked product"

    pattern: Pattern
    a: Pattern
    b: Pattern


@dataclass(frozen=True, eq=False)
class EntrywiseProblem(SparseResultProblem):
    """alpha A * B + beta C, or alpha A + beta C, where all have one pattern. The operands are the matrices' values."""

    name = "entrywise product"

    pattern: Pattern
    has_b: bool


@dataclass(frozen=True, eq=False)
class SampledProblem(SparseResultProblem):
    """alpha U W.T + beta C, at the entries of C, which is the result."""

    name = "sampled product"

    pattern: Pattern
    u: DenseLayout
    w: DenseLayout
    deterministic: bool = False

    @property
    def depth(self) -> int:
        return self.u.shape[1]

    @property
    def timed_operands(self) -> list[DenseLayout]:
        shape = self.pattern.nnz, 1
        return [self.u, self.w, DenseLayout(shape, self.dtype, packed(shape, self.dtype))] if self.pattern.nnz else []


class SparseHostKernel(HostKernel):
    """Such a kernel is given no `out`, and does not round its result to a half. Only a sum heeds beta."""

    pattern: Pattern | None = None  # of the result; unless it is planned, only the first run may find it


class SparseGpuKernel(GpuKernel):
    """Such a kernel's operands are aligned. A new pattern that it finds does not count as workspace."""

    pattern: Pattern  # of the result
