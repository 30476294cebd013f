"""The sum of two sparse matrices."""

from collections.abc import Callable, Sequence

import numpy as np

from plait._backends.scipy.zeros import on_whole, places_in
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import SparseHostKernel, SumProblem
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.scipy_private import kernels


def _rows_of(pattern: Pattern, rows: Array) -> Pattern:
    indptr = np.zeros(len(rows) + 1, pattern.indptr.dtype)
    np.cumsum(lengths := pattern.indptr[rows + 1] - pattern.indptr[rows], out=indptr[1:])
    entries = np.arange(indptr[-1]) + np.repeat(pattern.indptr[rows] - indptr[:-1], lengths)
    return Pattern.of((len(rows), pattern.shape[1]), indptr, pattern.indices[entries])


def _cannot_cancel(first: Array, second: Array, subtracts: bool) -> bool:
    """Says whether a sum adds only positive values, such as weights. A few values usually show at once if not."""
    parts = (values[:most] for most in (64, None) for values in (first, second))
    return not subtracts and first.dtype.kind == "f" and all(part.min(initial=1) > 0 for part in parts)


def _scaled(values: Array, factor: Scalar) -> Array:
    return values if factor == 1 else scale_in_place(values.copy(), factor)


class Sum(SparseHostKernel):
    description = "the rows merged"

    def __init__(self, problem: SumProblem) -> None:
        dtype = index_dtype(*problem.a.shape, problem.a.nnz + problem.b.nnz)
        self._a, self._b = a, b = problem.a.with_indices(dtype), problem.b.with_indices(dtype)
        self._are_equal = problem.has_one_pattern
        self._places: tuple[Array, ...] = ()
        if self._are_equal:
            self.pattern = problem.a.for_a_result(problem.place)
        elif problem.planned:
            self.pattern = self._union(a, b)
            self._places = places_in(a, self.pattern), places_in(b, self.pattern)

    @property
    def workspace_bytes(self) -> int:
        return sum(places.nbytes for places in self._places)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        subtracts = beta == -1
        first, second = _scaled(inputs[0], alpha), inputs[1] if subtracts else _scaled(inputs[1], beta)
        operation = np.subtract if subtracts else np.add
        if self._are_equal:
            return operation(first, second)
        if self.pattern and self._places:
            values = np.zeros(self.pattern.nnz, first.dtype)
            values[self._places[0]] = first
            operation.at(values, self._places[1], second)
            return values

        found, values = self._merge(
            kernels.csr_minus_csr if subtracts else kernels.csr_plus_csr, self._a, first, self._b, second
        )
        is_whole = _cannot_cancel(first, second, subtracts) or self._few_rows_overlap_and_lost_nothing(found)
        self.pattern = whole = found if is_whole else self._union(self._a, self._b)
        return values if whole.nnz == found.nnz else on_whole(found, values, whole)

    def _few_rows_overlap_and_lost_nothing(self, found: Pattern) -> bool:
        """Checks the rows with fewer entries than A's and B's together, since only those can have lost one."""
        a, b = self._a, self._b
        shortfall = a.indptr + b.indptr - found.indptr
        if 16 * shortfall[-1] > found.nnz:
            return False
        rows = np.flatnonzero(shortfall[1:] != shortfall[:-1])
        entries = int((found.indptr[rows + 1] - found.indptr[rows]).sum())
        return self._union(_rows_of(a, rows), _rows_of(b, rows)).nnz == entries

    @classmethod
    def _union(cls, a: Pattern, b: Pattern) -> Pattern:
        return cls._merge(kernels.csr_plus_csr, a, np.ones(a.nnz, np.int8), b, np.ones(b.nnz, np.int8))[0]

    @staticmethod
    def _merge(
        kernel: Callable[..., None], a: Pattern, first: Array, b: Pattern, second: Array
    ) -> tuple[Pattern, Array]:
        most, dtype = a.nnz + b.nnz, np.result_type(a.indices.dtype, b.indices.dtype)
        indptr, indices, values = np.empty(a.shape[0] + 1, dtype), np.empty(most, dtype), np.empty(most, first.dtype)
        kernel(*a.shape, *a.csr, first, *b.csr, second, indptr, indices, values)
        nnz = int(indptr[-1])
        return Pattern.of(a.shape, indptr, indices[:nnz]).with_indices(index_dtype(*a.shape, nnz)), values[:nnz]
