"""Brings checked indices into canonical order, and remembers how the values follow. Call while `allocating`."""

from __future__ import annotations

import numpy as np
import scipy.sparse

from plait._matrix.assembly import Assembly
from plait._matrix.building.foreign import Format
from plait._matrix.on_gpu.sorting import sort_entries, without_duplicates
from plait._matrix.pattern import Pattern, compress, expand
from plait._runtime.arrays import Array
from plait._runtime.cuda.reports import Findings
from plait._runtime.places import Place


def canonical(
    place: Place, layout: Format, first: Array, second: Array, shape: tuple[int, int], found: Findings | None
) -> tuple[Pattern, Assembly]:
    """`first` and `second` are as in `RawMatrix`. On a GPU, `found` is what their check has found."""
    count = len(second)
    if layout == "csr" and not (found.unsorted if found else _has_unsorted_rows(first, second)):
        return Pattern(shape, first, second, found.longest) if found else Pattern.of(shape, first, second), Assembly(
            count
        )
    if layout == "csc" and found:
        return _sorted_on_gpu(place, second, first, shape, is_compressed=True)
    listed = first if layout == "coo" else expand(place, first, count)
    rows, columns = (second, listed) if layout == "csc" else (listed, second)
    if not (found.unsorted if found else _are_unsorted(rows, columns)):
        return Pattern.of(shape, compress(place, rows, shape[0]), columns), Assembly(count)
    return _sorted_on_gpu(place, rows, columns, shape) if found else _sorted_on_host(rows, columns, shape)


def _has_unsorted_rows(indptr: Array, indices: Array) -> bool:
    out_of_order = np.zeros(len(indices) + 1, bool)
    out_of_order[1:-1] = indices[1:] <= indices[:-1]
    out_of_order[indptr] = False
    return bool(out_of_order.any())


def _are_unsorted(rows: Array, columns: Array) -> bool:
    return not ((rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (columns[1:] > columns[:-1]))).all()


def _sorted_on_gpu(
    place: Place, rows: Array, columns: Array, shape: tuple[int, int], is_compressed: bool = False
) -> tuple[Pattern, Assembly]:
    found, starts = sort_entries(place, shape, rows, columns, is_compressed), None
    if found.may_have_duplicates:
        found, starts = without_duplicates(place, found)
    return Pattern(shape, found.indptr, found.indices, found.longest_row), Assembly(len(rows), found.order, starts)


def _sorted_on_host(rows: Array, columns: Array, shape: tuple[int, int]) -> tuple[Pattern, Assembly]:
    count, dtype, starts = len(rows), rows.dtype, None
    # SciPy's conversions are counting sorts, several times faster than argsort: deal to rows, then sort each.
    one_column = (np.arange(count, dtype=dtype), rows, np.array([0, count], dtype))
    dealt = scipy.sparse.csc_array(one_column, shape=(shape[0], 1)).tocsr()
    numbered = scipy.sparse.csr_array((dealt.data, columns[dealt.data], dealt.indptr), shape=shape)
    numbered.sort_indices()
    order = numbered.data
    rows, columns = rows[order], columns[order]
    starts_run = np.ones(count + 1, bool)
    starts_run[1:-1] = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
    if not starts_run.all():
        starts = np.flatnonzero(starts_run).astype(dtype)
        rows, columns = rows[starts[:-1]], columns[starts[:-1]]
    return Pattern.of(shape, compress(Place(), rows, shape[0]), columns), Assembly(count, order, starts)
