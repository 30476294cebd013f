"""Sums, products and sampled products. SciPy drops every zero that it computes, so this puts them back."""

from dataclasses import replace

import numpy as np
from scipy.sparse import _sparsetools as kernels  # its operators hide how many zeros they have dropped

from plait._runtime.arrays import Array, DType
from plait._runtime.memory import require_host_memory, require_within_limit
from plait._runtime.places import Place
from plait._sparse.dtypes import Scalar, index_dtype
from plait._sparse.pattern import Pattern, expand
from plait._sparse.scalars import scale_in_place
from plait._sparse.sparse_result.problem import HostKernel, ProductProblem, SampledProblem, SumProblem

_GATHERED_BYTES = 1 << 18  # of each operand at a time, so that they stay in the cache


def _places(part: Pattern, whole: Pattern) -> Array:
    """Where each entry of `part`, whose rows need not be sorted, stands in `whole`."""
    dtype = whole.indices.dtype
    rows, columns = (
        expand(Place(), part.indptr, part.nnz).astype(dtype, copy=False),
        part.indices.astype(dtype, copy=False),
    )
    if not part.nnz:
        return np.empty(0, np.intp)
    numbered = whole.to_scipy(np.arange(whole.nnz, dtype=np.intp))
    return np.asarray(numbered[rows, columns])


def _on_whole(part: Pattern, values: Array, whole: Pattern) -> Array:
    spread = np.zeros(whole.nnz, values.dtype)
    spread[_places(part, whole)] = values
    return spread


def _are_equal(a: Pattern, b: Pattern) -> bool:
    return a is b or (a.nnz == b.nnz and all(np.array_equal(*pair) for pair in zip(a.csr, b.csr, strict=True)))


def _rows_of(pattern: Pattern, rows: Array) -> Pattern:
    indptr = np.zeros(len(rows) + 1, pattern.indptr.dtype)
    np.cumsum(lengths := pattern.indptr[rows + 1] - pattern.indptr[rows], out=indptr[1:])
    entries = np.arange(indptr[-1]) + np.repeat(pattern.indptr[rows] - indptr[:-1], lengths)
    return Pattern.of((len(rows), pattern.shape[1]), indptr, pattern.indices[entries])


def _cannot_cancel(first: Array, second: Array, subtracts: bool) -> bool:
    """Weights and counts are positive. A few values usually show at once that others are not."""
    parts = (values[:most] for most in (64, None) for values in (first, second))
    return not subtracts and first.dtype.kind == "f" and all(part.min(initial=1) > 0 for part in parts)


def _scaled(values: Array, factor: Scalar) -> Array:
    return values if factor == 1 else scale_in_place(values.copy(), factor)


class Sum(HostKernel):
    description = "the rows merged"

    def __init__(self, problem: SumProblem) -> None:
        dtype = index_dtype(*problem.a.shape, problem.a.nnz + problem.b.nnz)
        self._a, self._b = a, b = problem.a.with_indices(dtype), problem.b.with_indices(dtype)
        self._pattern: Pattern | None = None
        self._places: tuple[Array, ...] = ()
        if _are_equal(a, b):
            same = problem.a
            self._pattern = (
                replace(same, indptr=same.indptr.copy(), indices=same.indices.copy(), is_lent=False)
                if same.is_lent
                else same
            )
        elif problem.planned:
            self._pattern = self._union(a, b)
            self._places = _places(a, self._pattern), _places(b, self._pattern)

    @property
    def workspace_bytes(self) -> int:
        return sum(places.nbytes for places in self._places)

    def compute(self, first: Array, second: Array, alpha: Scalar, beta: Scalar) -> tuple[Pattern, Array]:
        subtracts = beta == -1
        first, second = _scaled(first, alpha), second if subtracts else _scaled(second, beta)
        operation = np.subtract if subtracts else np.add
        if self._pattern and not self._places:
            return self._pattern, operation(first, second)
        if self._pattern:
            values = np.zeros(self._pattern.nnz, first.dtype)
            values[self._places[0]] = first
            operation.at(values, self._places[1], second)
            return self._pattern, values

        found, values = self._merge(
            kernels.csr_minus_csr if subtracts else kernels.csr_plus_csr, self._a, first, self._b, second
        )
        if _cannot_cancel(first, second, subtracts) or self._lost_nothing(found):
            return found, values
        whole = self._union(self._a, self._b)
        return whole, _on_whole(found, values, whole)

    def _lost_nothing(self, found: Pattern) -> bool:
        """Only a row with fewer entries than A's and B's together can have lost one."""
        a, b = self._a, self._b
        shortfall = a.indptr + b.indptr - found.indptr
        if 16 * shortfall[-1] > found.nnz:
            return self._union(a, b).nnz == found.nnz
        rows = np.flatnonzero(shortfall[1:] != shortfall[:-1])
        return bool(
            self._union(_rows_of(a, rows), _rows_of(b, rows)).nnz == (found.indptr[rows + 1] - found.indptr[rows]).sum()
        )

    @classmethod
    def _union(cls, a: Pattern, b: Pattern) -> Pattern:
        return cls._merge(kernels.csr_plus_csr, a, np.ones(a.nnz, np.int8), b, np.ones(b.nnz, np.int8))[0]

    @staticmethod
    def _merge(kernel: object, a: Pattern, first: Array, b: Pattern, second: Array) -> tuple[Pattern, Array]:
        most, dtype = a.nnz + b.nnz, np.result_type(a.indices.dtype, b.indices.dtype)
        indptr, indices, values = np.empty(a.shape[0] + 1, dtype), np.empty(most, dtype), np.empty(most, first.dtype)
        kernel(*a.shape, *a.csr, first, *b.csr, second, indptr, indices, values)  # type: ignore[operator]
        nnz = int(indptr[-1])
        return Pattern.of(a.shape, indptr, indices[:nnz]).with_indices(index_dtype(*a.shape, nnz)), values[:nnz]


class Product(HostKernel):
    description = "a row at a time, in a dense accumulator, and then sorted"

    def __init__(self, problem: ProductProblem) -> None:
        self._shape, a, b = problem.shape, problem.a, problem.b
        self._columns: Array | None = None
        accumulator = problem.dtype.itemsize + 8  # bytes a column
        if b.shape[1] > 4 * b.nnz + 1024 or b.shape[1] * accumulator > (problem.memory_limit or np.inf):
            self._columns, b = b.without_empty_columns(Place())
        require_within_limit(b.shape[1] * accumulator, problem.memory_limit, "the accumulator of a row")
        self._use_indices(a, b, np.result_type(a.indices.dtype, b.indices.dtype))
        self._nnz = int(kernels.csr_matmat_maxnnz(a.shape[0], b.shape[1], *self._a.csr, *self._b.csr))
        self._use_indices(a, b, np.result_type(self._a.indices.dtype, index_dtype(self._nnz)))
        require_host_memory(self._nnz * (problem.dtype.itemsize + 4), f"a product with {self._nnz} entries")
        self._pattern: Pattern | None = None
        self._order: Array = None  # of the entries as the kernel gives them, when it drops none
        if problem.planned:
            self._whole, self._order = self._find_pattern()
            self._pattern = self._final(self._whole)

    def _use_indices(self, a: Pattern, b: Pattern, dtype: DType) -> None:
        self._a, self._b = a.with_indices(dtype), b.with_indices(dtype)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self._order is None else int(self._order.nbytes)

    def compute(self, first: Array, second: Array, alpha: Scalar, beta: Scalar) -> tuple[Pattern, Array]:
        found, values = self._multiply(first, second)
        if found.nnz < self._nnz:
            whole = self._whole if self._pattern else self._find_pattern()[0]
            found, values = whole, _on_whole(found, values, whole)
        elif self._pattern:
            values = values.take(self._order)
        else:
            kernels.csr_sort_indices(found.shape[0], *found.csr, values)
        return self._pattern or self._final(found), scale_in_place(values, alpha)

    def _multiply(self, first: Array, second: Array) -> tuple[Pattern, Array]:
        a, b = self._a, self._b
        shape, dtype = (a.shape[0], b.shape[1]), a.indices.dtype
        indptr, indices, values = (
            np.empty(shape[0] + 1, dtype),
            np.empty(self._nnz, dtype),
            np.empty(self._nnz, first.dtype),
        )
        kernels.csr_matmat(*shape, *a.csr, first, *b.csr, second, indptr, indices, values)
        return Pattern.of(shape, indptr, indices[: indptr[-1]]), values[: indptr[-1]]

    def _find_pattern(self) -> tuple[Pattern, Array]:
        pattern, _ = self._multiply(np.ones(self._a.nnz, bool), np.ones(self._b.nnz, bool))  # True + True is True
        order = np.arange(pattern.nnz, dtype=np.intp)
        kernels.csr_sort_indices(pattern.shape[0], *pattern.csr, order)
        return pattern, order

    def _final(self, found: Pattern) -> Pattern:
        indices = found.indices if self._columns is None else self._columns[found.indices]
        dtype = index_dtype(*self._shape, found.nnz)
        return Pattern(
            self._shape, found.indptr.astype(dtype, copy=False), indices.astype(dtype, copy=False), found.longest_row
        )


class Sampled(HostKernel):
    description = "rows of U and columns of V, gathered a few at a time"

    def __init__(self, problem: SampledProblem) -> None:
        self._pattern, self._dtype = problem.pattern, problem.dtype
        self._rows = expand(problem.place, problem.pattern.indptr, problem.pattern.nnz)

    @property
    def workspace_bytes(self) -> int:
        return int(self._rows.nbytes)

    def compute(self, first: Array, second: Array, alpha: Scalar, beta: Scalar) -> tuple[Pattern, Array]:
        pattern, values = self._pattern, np.empty(self._pattern.nnz, self._dtype)
        u, w = (np.ascontiguousarray(each, self._dtype) for each in (first, second))
        step = max(_GATHERED_BYTES // max(u.shape[1] * u.itemsize, 1), 1)
        for start in range(0, pattern.nnz, step):
            some = slice(start, start + step)
            np.einsum("ij,ij->i", u.take(self._rows[some], 0), w.take(pattern.indices[some], 0), out=values[some])
        return pattern, scale_in_place(values, alpha)
