"""Workloads that never leave their device: too large to make or check on the host in good time.

The reference is CuPy's double-precision product of a CSR matrix and a vector (SciPy's on the CPU). A result that is a
matrix is checked through its product with a vector of random positive weights.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse

import plait
from plait._bench.workload import Check, Workload, finite_poison, tolerance_for
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array
from plait._runtime.numbers.sparse_types import sum_dtype

_BLOCK_ELEMENTS = 2**26  # bounds the float64 temporaries of an operand of many GB


@cache  # seeding CuPy's generator is a long kernel
def _generator(xp: Any) -> Any:
    return xp.random.default_rng(0)


def _row_blocks(array: Array) -> Iterator[slice]:
    rows = max(_BLOCK_ELEMENTS // math.prod(array.shape[1:]), 1)
    return (slice(first, first + rows) for first in range(0, len(array), rows))


def _in_double(array: Array) -> Array:
    return array.astype(np.result_type(array.dtype, np.float64), copy=False)


def csr_bytes(matrix: SparseMatrix) -> int:
    return matrix._view.storage.nbytes


def repeated(xp: Any, block: SparseMatrix, size: float = 1.0) -> SparseMatrix:
    """Repeats the pattern of `block`, with random values, along the diagonal to the generated matrices' size."""
    copies = max(round(50_000_000 * size / block.nnz), 1)
    number = xp.arange(copies)[:, None]
    ends = (xp.asarray(block.indptr)[1:] + number * block.nnz).ravel()
    indices = (xp.asarray(block.indices) + number * block.shape[1]).ravel()
    values = xp.random.default_rng(7).random(indices.size) + 0.5
    shape = copies * block.shape[0], copies * block.shape[1]
    return SparseMatrix.from_csr(xp.concatenate([xp.zeros(1, ends.dtype), ends]), indices, values, shape)


class _Resident(Workload):
    _expected: Array
    _magnitude: Array
    _tolerance: float
    _result_bytes: int

    def __init__(self, operation: str, name: str, source: SparseMatrix) -> None:
        super().__init__(operation, name, source)
        self._xp, self._indptr, self._indices = self.place.xp, source.indptr, source.indices
        self._longest_row = source._view.storage.pattern.longest_row

    @abstractmethod
    def _as_vector(self, result: Any) -> Array:
        """What is compared with `_expected`."""

    def check(self, result: Any, is_plait: bool) -> Check:
        scale = self._xp.maximum(self._magnitude, float(np.finfo(self.matrix.dtype).tiny))
        errors = abs(self._as_vector(result) - self._expected) / scale
        error = float(errors.max()) if math.isfinite(float(errors.sum())) else math.inf
        nbytes = csr_bytes(self.matrix) + sum(each.nbytes for each in self.operands[1:]) + self._result_bytes
        return Check(error, error <= self._tolerance, nbytes)

    def _random(self, *shape: int) -> Array:
        array = self._xp.empty(shape, self.matrix.dtype)
        for rows in _row_blocks(array):
            parts = array[rows].view(array.real.dtype)
            parts[...] = _generator(self._xp).random(parts.shape) - 0.5
        return array

    def _weights(self, count: int) -> Array:
        return _generator(self._xp).random(count) + 0.5

    def _reference(self, values: Array) -> Any:
        """These values on the matrix's pattern."""
        arrays = _in_double(values), self._indices, self._indptr
        if not self.place.gpu:
            return scipy.sparse.csr_array(arrays, shape=self.matrix.shape)
        from cupyx.scipy.sparse import csr_matrix

        reference = csr_matrix(arrays, shape=self.matrix.shape)
        reference.has_canonical_format = True  # spares CuPy's look
        return reference


class ResidentProduct(_Resident):
    """With a vector if `columns` is None. All contenders write to one array."""

    function = plait.multiply

    def __init__(self, name: str, source: SparseMatrix, columns: int | None = None) -> None:
        super().__init__("spmm" if columns else "spmv", name, source)
        width = [columns] if columns else []
        x = self._random(source.shape[1], *width)
        self.operands = [source, x]
        self._result = self._xp.empty((source.shape[0], *width), source.dtype)
        self._result_bytes = self._result.nbytes
        self._probe = self._weights(columns or 1)
        values = _in_double(source.values)
        self._expected = self._reference(values) @ self._as_vector(x)
        self._magnitude = self._reference(abs(values)) @ self._as_vector(x, absolute=True)
        self._tolerance = tolerance_for(sum_dtype(source.dtype), self._longest_row) + float(np.finfo(source.dtype).eps)

    def _as_vector(self, result: Any, absolute: bool = False) -> Array:
        parts = []
        for rows in _row_blocks(result):
            block = _in_double(abs(result[rows]) if absolute else result[rows])
            parts.append(block if block.ndim == 1 else block.dot(self._probe))
        return self._xp.concatenate(parts)

    def poisoned_result(self, xp: Any = None) -> Array:
        self.spoil_shared_result()
        return self._result

    def spoil_shared_result(self) -> None:
        self._result.fill(finite_poison(self._result.dtype))


class ResidentSampledProduct(_Resident):
    """U is row-major and V column-major."""

    function, has_sparse_result = plait.sampled_multiply, True

    def __init__(self, name: str, source: SparseMatrix, columns: int) -> None:
        super().__init__("sddmm", name, source)
        u, w = (self._random(rows, columns) for rows in source.shape)
        self.operands = [source, u, w.T]
        self._result_bytes = csr_bytes(source)
        self._probe = self._weights(source.shape[1])
        marks = self._reference(self._xp.ones(source.nnz))
        self._expected, self._magnitude = (self._xp.zeros(source.shape[0]) for _ in range(2))
        for column in range(columns):
            left, right = u[:, column].astype(np.float64), w[:, column].astype(np.float64) * self._probe
            self._expected += left * (marks @ right)
            self._magnitude += abs(left) * (marks @ abs(right))
        # The sums along rows are the check's own, in float64.
        self._tolerance = tolerance_for(source.dtype, columns) + tolerance_for(np.dtype(np.float64), self._longest_row)

    def _as_vector(self, result: Any) -> Array:
        return self._reference(result.values) @ self._probe

    def poisoned_result(self, xp: Any = None) -> Array:
        raise TypeError("the result of a sampled product is sparse")
