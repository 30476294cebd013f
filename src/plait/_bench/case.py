"""Each operation as a workload whose results are checked on the host, against SciPy's."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

import plait
from plait._bench.workload import Check, Unfit, Workload, tolerance_for
from plait._matrix.building.foreign import is_foreign_sparse
from plait._matrix.matrix import SparseMatrix, matrix
from plait._runtime.arrays import Array
from plait._runtime.memory import available_host_bytes

_BYTES_A_PRODUCT = 100  # a bound on the results that all contenders hold at once


class Case(Workload):
    formula: ClassVar[str]
    generated_size: ClassVar[float] = 1  # of the generated matrices, relative to SpMV's
    has_columns: ClassVar[bool] = False  # whether the right-hand side is a matrix

    def __init__(self, name: str, source: SparseMatrix, columns: int) -> None:
        super().__init__(type(self).__name__.lower(), name, source)
        self._columns = columns
        self._rng = np.random.default_rng(0)
        a = source.to_scipy()
        if not isinstance(self, Spmv) and not np.isfinite(a.data).all():
            raise Unfit("its values are not all finite, so the results could not be checked")
        self.on_host = self._operands(a)  # as SciPy and NumPy hold them
        self.operands = self.for_plait(source.device)
        terms = np.diff(self.on_host[0].indptr).max(initial=0) + (columns if isinstance(self, Sddmm) else 0)
        self.tolerance = tolerance_for(source.dtype, terms)

    @abstractmethod
    def _operands(self, a: Any) -> list[Any]: ...

    @abstractmethod
    def _compared(self, result: Any) -> tuple[Array, Array, Array]:
        """Gives what was found, what is right, and the sum of the sizes of its terms."""

    def for_plait(self, device: str) -> list[Any]:
        xp = np if device == "cpu" else self.place.xp
        return [matrix(each, device=device) if is_foreign_sparse(each) else xp.asarray(each) for each in self.on_host]

    def one_call(self) -> Callable[[], Any]:
        function, operands = type(self).function, self.operands
        if function is plait.multiply:
            left, right = operands
            return lambda: left @ right
        return lambda: function(*operands)

    def poisoned_result(self, xp: Any = None) -> Array:
        shape = self.matrix.shape[0], *self.on_host[1].shape[1:]
        return (xp or self.place.xp).full(shape, np.nan, self.matrix.dtype)

    def check(self, result: Any, is_plait: bool) -> Check:
        error = self.error(result := on_host(result))
        is_correct = error <= self.tolerance and (not is_plait or self.has_right_pattern(result))
        return Check(error, is_correct, sum(map(_bytes, (*self.on_host, result))))

    def has_right_pattern(self, result: Any) -> bool:
        """Checks the pattern of a result of plait's. Other libraries drop zeros, or leave rows unsorted."""
        return True

    def error(self, result: Any) -> float:
        """Gives the largest error of an element of a result on the host, relative to the sum of its terms' sizes."""
        found, expected, magnitude = self._compared(result)
        finite = np.isfinite(expected)
        if (np.isfinite(found) != finite).any():
            return float("inf")
        scale = np.maximum(magnitude[finite], np.finfo(self.matrix.dtype).tiny)
        return float((abs(found[finite] - expected[finite]) / scale).max(initial=0))

    def _random(self, *shape: int) -> Array:
        values = self._rng.uniform(-1, 1, shape)
        if self.matrix.dtype.kind == "c":
            values = values + 1j * self._rng.uniform(-1, 1, shape)
        return values.astype(self.matrix.dtype)

    def _right_hand_side(self, rows: int) -> Array:
        return self._random(rows, self._columns) if self.has_columns else self._random(rows)


def _bytes(operand: Any) -> int:
    arrays = (operand.indptr, operand.indices, operand.data) if is_foreign_sparse(operand) else (operand,)
    return sum(array.nbytes for array in arrays)


def _precise(array: Any) -> Any:
    return array.astype(np.result_type(array.dtype, np.float64))


def on_host(result: Any) -> Any:
    if isinstance(result, SparseMatrix):
        return result.to_scipy()
    if hasattr(result, "layout"):  # PyTorch's
        return matrix(result).to_scipy() if is_foreign_sparse(result) else result.numpy(force=True)
    return result.get() if hasattr(result, "get") else result


class Spmv(Case):
    formula, function = "y = A x", plait.multiply

    def _operands(self, a: Any) -> list[Any]:
        x = self._right_hand_side(a.shape[1])
        self._expected, self._magnitude = a @ _precise(x), abs(a) @ abs(_precise(x))
        return [a, x]

    def _compared(self, result: Any) -> tuple[Array, Array, Array]:
        return result, self._expected, self._magnitude


class Spmm(Spmv):
    formula, generated_size, has_columns = "Y = A X", 1 / 4, True


class Spsv(Case):
    """This case solves with the lower triangle, under a diagonal that dominates it, and checks the residual."""

    formula, function, generated_size = "L y = b", plait.triangular_solve, 1 / 16

    def _operands(self, a: Any) -> list[Any]:
        if a.shape[0] != a.shape[1]:
            raise Unfit("a solve needs a square matrix")
        strict = scipy.sparse.tril(a, -1, format="csr")
        lower = strict + scipy.sparse.diags_array(1 + 2 * abs(strict).sum(axis=1), dtype=None)
        return [scipy.sparse.csr_array(lower, dtype=a.dtype), self._right_hand_side(a.shape[0])]

    def for_plait(self, device: str) -> list[Any]:
        lower, b = super().for_plait(device)
        return [lower.triangle("lower"), b]

    def _compared(self, result: Any) -> tuple[Array, Array, Array]:
        (lower, b), result = self.on_host, _precise(result)
        return lower @ result, b, abs(lower) @ abs(result) + abs(b)


class Spsm(Spsv):
    formula, generated_size, has_columns = "L Y = B", 1 / 32, True


class SparseResult(Case):
    """The values are checked through the result's product with a random vector."""

    has_sparse_result = True
    _probe: Array
    _expected: Array
    _magnitude: Array

    def _compared(self, result: Any) -> tuple[Array, Array, Array]:
        return result @ self._probe, self._expected, self._magnitude

    @abstractmethod
    def _entries(self, *marks: Any) -> int:
        """Counts the result's entries, from the sparse operands with True at each entry."""

    @cached_property
    def _right_count(self) -> int:
        sparse = (each for each in self.on_host if is_foreign_sparse(each))
        marks = (type(each)((np.ones(each.nnz, bool), each.indices, each.indptr), each.shape) for each in sparse)
        return self._entries(*marks)

    def has_right_pattern(self, result: Any) -> bool:
        return bool(result.has_canonical_format and result.nnz == self._right_count)


class Sddmm(SparseResult):
    formula, function, generated_size = "U V at A's entries", plait.sampled_multiply, 1 / 8

    def _operands(self, a: Any) -> list[Any]:
        u, w = (self._random(rows, self._columns) for rows in a.shape)
        self._probe, marks = _precise(self._random(a.shape[1])), a.copy()
        marks.data[:] = 1
        self._expected = (u * (marks @ (self._probe[:, None] * w))).sum(axis=1)
        self._magnitude = (abs(u) * (abs(marks) @ abs(self._probe[:, None] * w))).sum(axis=1)
        return [a, u, w.T]

    def _entries(self, *marks: Any) -> int:
        return marks[0].nnz


class Add(SparseResult):
    """B has A's rows, each one further down, and values of its own: so the patterns overlap in part."""

    formula, function, generated_size = "C = A + B", plait.add, 1 / 4

    def _operands(self, a: Any) -> list[Any]:
        b, self._probe = a[np.roll(np.arange(a.shape[0]), 1)], _precise(self._random(a.shape[1]))
        b.data = self._random(b.nnz)
        self._expected = a @ self._probe + b @ self._probe
        self._magnitude = abs(a) @ abs(self._probe) + abs(b) @ abs(self._probe)
        return [a, b]

    def _entries(self, *marks: Any) -> int:
        return (marks[0] + marks[1]).nnz


class Spgemm(SparseResult):
    """B is A, or its transpose if A is not square."""

    formula, function, generated_size = "C = A B", plait.multiply, 1 / 64

    def _operands(self, a: Any) -> list[Any]:
        b = a if a.shape[0] == a.shape[1] else a.T.tocsr()
        products = int(np.diff(b.indptr)[a.indices].sum(dtype=np.int64))
        free = self.place.gpu.free_bytes() if self.place.gpu else available_host_bytes()
        if min(products, a.shape[0] * b.shape[1]) * _BYTES_A_PRODUCT > free:
            raise Unfit(f"the contenders' results of {products:,} products may not fit the memory")
        self._probe = _precise(self._random(b.shape[1]))
        self._expected, self._magnitude = a @ (b @ self._probe), abs(a) @ (abs(b) @ abs(self._probe))
        return [a, b]

    def _entries(self, *marks: Any) -> int:
        return (marks[0] @ marks[1]).nnz


CASES: dict[str, type[Case]] = {kind.__name__.lower(): kind for kind in (Spmv, Spmm, Spsv, Spsm, Sddmm, Add, Spgemm)}
