"""The routines on the CPU, by NumPy and SciPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from plait._matrix.entries.routines import Entries, Function, Other, Per, Picks, Reduction, Routines
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, DType
from plait._runtime.memory import fits_on_host, require_host_memory
from plait._runtime.numbers.halves import is_half
from plait._runtime.numbers.sparse_types import index_dtype, sum_dtype
from plait._runtime.scipy_private import kernels

_FUNCTIONS: dict[Function, Any] = {
    Function.MULTIPLY: np.multiply,
    Function.DIVIDE: np.divide,
    Function.POWER: np.power,
    Function.ABS: lambda values, _: abs(values),
    Function.REAL: lambda values, _: values.real.copy(),
    Function.IMAG: lambda values, _: values.imag.copy(),
    Function.NOT_EQUAL: np.not_equal,
    Function.LESS: np.less,
    Function.LESS_EQUAL: np.less_equal,
    Function.GREATER: np.greater,
    Function.GREATER_EQUAL: np.greater_equal,
    Function.NOT_SMALL: lambda values, tolerance: ~(abs(values) <= tolerance),
}
_BYTES_AN_ENTRY = 24
_MOST_TRANSPOSED = 1 << 20  # entries. While they fit the cache, two transpositions take less than sorting.


class HostRoutines(Routines):
    def take_rows(self, a: Entries, rows: Picks) -> Entries:
        pattern, values = a
        (height, width), index = pattern.shape, pattern.indices.dtype
        if isinstance(rows, range) and rows.step == 1:
            indptr = pattern.indptr[rows.start : rows.start + len(rows) + 1]
            own, shape = slice(indptr[0], indptr[-1]), (len(rows), width)
            return Entries(Pattern.of(shape, indptr - indptr[0], pattern.indices[own].copy()), values[own].copy())
        starts, ends = pattern.indptr[:-1], pattern.indptr[1:]
        if isinstance(rows, range):
            lengths, rows = ends[_as_slice(rows)] - starts[_as_slice(rows)], _listed(rows, index)
        else:
            lengths = ends.take(rows) - starts.take(rows)  # which checks them
            rows = rows % np.int64(height) if rows.min() < 0 else rows
        longest = int(lengths.max(initial=0))
        if not _surely_fits(len(rows) * max(longest, 1)):
            pattern = _with_room_for(a, max(int(lengths.sum(dtype=np.int64)), len(rows))).pattern
        indptr = np.zeros(len(rows) + 1, index := pattern.indices.dtype)
        np.cumsum(lengths, dtype=index, out=indptr[1:])
        indices, taken = np.empty(indptr[-1], index), np.empty(indptr[-1], values.dtype)
        kernels.csr_row_index(
            len(rows), rows.astype(index, copy=False), *pattern.csr, _bits(values), indices, _bits(taken)
        )
        return Entries(Pattern((len(rows), width), indptr, indices, longest), taken)

    def take_columns(self, a: Entries, columns: Picks) -> Entries:
        if isinstance(columns, range) and columns.step == 1:
            return _from_scipy(_to_scipy(a)[:, _as_slice(columns)], a.values.dtype)
        if isinstance(columns, range) and len(columns) > 8 * a.pattern.nnz:
            return self._take_long_range(a, columns)
        a, listed = self._on_picked_columns(a, _listed(columns, np.dtype(np.int64)))
        is_sorted = listed[0] >= 0 and (listed[1:] > listed[:-1]).all()
        if not is_sorted and 8 * len(listed) > a.pattern.shape[1] and a.pattern.nnz <= _MOST_TRANSPOSED:
            return _transposed(self.take_rows(_transposed(a), listed))
        if not is_sorted and not _surely_fits(len(listed) * a.pattern.shape[0]):
            counts = np.bincount(a.pattern.indices, minlength=a.pattern.shape[1])
            a = _with_room_for(a, int(counts[listed].sum()))
        taken = _to_scipy(a)[:, listed]
        return _from_scipy(taken if is_sorted else _sorted(taken), a.values.dtype)

    def _take_long_range(self, a: Entries, columns: range) -> Entries:
        places, rest = np.divmod(a.pattern.indices.astype(np.int64) - columns.start, columns.step)
        shape, indptr = (a.pattern.shape[0], len(columns)), a.pattern.indptr
        renumbered = Entries(Pattern(shape, indptr, places.astype(indptr.dtype), 0), a.values)
        kept = self.keep(renumbered, (rest == 0) & (places >= 0) & (places < len(columns)))
        return kept if columns.step > 0 else _from_scipy(_sorted(_to_scipy(kept)), a.values.dtype)

    def keep(self, a: Entries, mask: Array) -> Entries:
        (pattern, values), order = a, np.flatnonzero(mask)
        indptr = np.searchsorted(order, pattern.indptr).astype(pattern.indptr.dtype)
        return Entries(Pattern.of(pattern.shape, indptr, pattern.indices.take(order)), values.take(order))

    def concatenate(self, pieces: Sequence[Entries], first_columns: Sequence[int], width: int) -> Entries:
        height, count = sum(each.pattern.shape[0] for each in pieces), sum(len(each.values) for each in pieces)
        require_host_memory(count * _BYTES_AN_ENTRY // 2, f"a matrix of {count} entries")
        dtype, row, entry = index_dtype(height, width, count), 1, 0
        indptr, indices = np.empty(height + 1, dtype), np.empty(count, dtype)
        indptr[0] = 0
        for (pattern, _), column in zip(pieces, first_columns, strict=True):
            np.add(pattern.indptr[1:], dtype.type(entry), out=indptr[row : (row := row + pattern.shape[0])])
            np.add(pattern.indices, dtype.type(column), out=indices[entry : (entry := entry + pattern.nnz)])
        pattern = Pattern((height, width), indptr, indices, max(each.pattern.longest_row for each in pieces))
        return Entries(pattern, np.concatenate([each.values for each in pieces]))

    def look_up(self, a: Entries, rows: Picks, columns: Picks) -> Array:
        if not len(rows):
            return np.empty(0, a.values.dtype)
        rows, columns = (_listed(each, a.pattern.indices.dtype) for each in (rows, columns))
        return _to_scipy(a)[rows, columns].view(a.values.dtype)

    def kron(self, a: Entries, b: Entries) -> Entries:
        dtype = a.values.dtype
        operands = (each.pattern.to_scipy(each.values.astype(sum_dtype(dtype), copy=False)) for each in (a, b))
        product = scipy.sparse.kron(*operands, format="csr")
        pattern = Pattern(product.shape, product.indptr, product.indices, a.pattern.longest_row * b.pattern.longest_row)
        return Entries(pattern, product.data.astype(dtype, copy=False))

    def mapped(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        (pattern, values), (per, others) = a, other
        if per == Per.ROW:
            others = np.repeat(others, np.diff(pattern.indptr))
        elif per == Per.COLUMN:
            others = others.take(pattern.indices)
        values = values.astype(sum_dtype(values.dtype), copy=False)
        if function <= Function.DIVIDE and values.dtype.kind == "c" and others.dtype.kind != "c":
            # As in the kernels, a real number meets each part alone: 0j times infinity would be NaN.
            parts = values.view(values.real.dtype).reshape(-1, 2)
            return _FUNCTIONS[function](parts, np.reshape(others, (-1, 1))).view(dtype).reshape(-1)
        if function <= Function.DIVIDE and per in (Per.ROW, Per.COLUMN) and others.dtype == dtype:
            return _FUNCTIONS[function](values, others, out=others)
        return _FUNCTIONS[function](values, others).astype(dtype, copy=False)

    def reduced(self, reduction: Reduction, a: Entries, axis: int | None) -> Array:
        pattern, values = a.pattern, a.values.astype(sum_dtype(a.values.dtype), copy=False)
        if reduction == Reduction.COUNT:
            return _count(pattern, values, axis)
        if reduction != Reduction.SUM:
            return _extreme(np.maximum if reduction == Reduction.MAX else np.minimum, pattern, values, axis)
        if axis is None:
            return self.total(values)
        return along_rows(np.add, pattern.indptr, values) if axis else _column_sums(pattern, values)

    def total(self, values: Array) -> Array:
        return values.astype(sum_dtype(values.dtype), copy=False).sum(keepdims=True)

    def added_to(self, dense: Array, a: Entries) -> Array:
        dense[self.rows_of(a.pattern), a.pattern.indices] += a.values
        return dense


def _bits(values: Array) -> Array:
    """SciPy has no halves, but it can move their bits."""
    return values.view(np.int16) if is_half(values.dtype) else values


def _to_scipy(a: Entries) -> Any:
    return a.pattern.to_scipy(_bits(a.values))


def _from_scipy(made: Any, dtype: DType) -> Entries:
    return Entries(Pattern.of(made.shape, made.indptr, made.indices), made.data.view(dtype))


def _as_slice(picks: range) -> slice:
    return slice(picks.start, picks.stop if picks.stop >= 0 else None, picks.step)


def _listed(picks: Picks, dtype: DType) -> Array:
    return np.arange(picks.start, picks.stop, picks.step, dtype=dtype) if isinstance(picks, range) else picks


def _transposed(a: Entries) -> Entries:
    return _from_scipy(_to_scipy(a).tocsc().T, a.values.dtype)


def _sorted(made: Any) -> Any:
    made.has_sorted_indices = False
    made.sort_indices()
    return made


def _surely_fits(entries: int) -> bool:
    return index_dtype(entries).itemsize == 4 and fits_on_host(entries * _BYTES_AN_ENTRY)


def _with_room_for(a: Entries, entries: int) -> Entries:
    """SciPy counts a result's entries in the operand's type of index, which repeated picks can overflow."""
    require_host_memory(entries * _BYTES_AN_ENTRY // 2, f"a matrix of {entries} entries")
    return Entries(a.pattern.with_indices(index_dtype(*a.pattern.shape, a.pattern.nnz, entries)), a.values)


def along_rows(function: np.ufunc, indptr: Array, values: Array) -> Array:
    """Reduces each row's entries, which lie along the first axis of `values`. An empty row gives zero."""
    starts = indptr[:-1]
    if (is_filled := starts != indptr[1:]).all():
        return function.reduceat(values, starts)
    found = np.zeros((len(starts), *values.shape[1:]), values.dtype)
    found[is_filled] = function.reduceat(values, starts[is_filled])
    return found


def _column_sums(pattern: Pattern, values: Array) -> Array:
    sums = pattern.to_scipy(values).T @ np.ones(pattern.shape[0], values.dtype)
    if values.dtype.kind == "c" and np.isnan(sums).any():  # an infinity times 1 + 0j has spoilt its other part
        sums[...] = 0
        np.add.at(sums, pattern.indices, values)
    return sums


def _count(pattern: Pattern, values: Array, axis: int | None) -> Array:
    if axis is None:
        return np.array([np.count_nonzero(values)], np.int64)
    is_zero = values == 0
    if not axis:
        return np.bincount(pattern.indices[~is_zero] if is_zero.any() else pattern.indices, minlength=pattern.shape[1])
    zeros = np.flatnonzero(is_zero)
    return np.diff(pattern.indptr - np.searchsorted(zeros, pattern.indptr) if len(zeros) else pattern.indptr).astype(
        int
    )


def _extreme(choose: np.ufunc, pattern: Pattern, values: Array, axis: int | None) -> Array:
    height, width = pattern.shape
    if axis is None:
        return choose.reduce(values, keepdims=True, initial=0 if len(values) < height * width else values[0])
    if axis:
        found = along_rows(choose, pattern.indptr, values)
        return choose(found, 0, out=found, where=np.diff(pattern.indptr) < width)
    found = np.zeros(width, values.dtype)
    if len(values) >= height:  # a full column has no zero, and so starts from its first entry
        first = slice(pattern.indptr[1])
        is_full = np.bincount(pattern.indices, minlength=width)[pattern.indices[first]] == height
        found[pattern.indices[first][is_full]] = values[first][is_full]
    choose.at(found, pattern.indices, values)
    return found
