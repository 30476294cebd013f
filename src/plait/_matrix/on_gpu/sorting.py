"""Sorts entries into canonical order, by sort.cu."""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from plait._kernels import kernel
from plait._matrix.on_gpu.rows import expand_rows, longest_row, running_sum, span_for
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, blocks_for, launch
from plait._runtime.cuda.reports import Report
from plait._runtime.places import Place

_COUNTED_BY_A_BLOCK, _FIRST_RUN, _WAYS = 8 * BLOCK, 64, 8
# Many entries in long rows take many passes. CuPy's radix sort is faster from so many further passes an entry on,
# when it sorts by rows alone and by both indices. With fewer entries, all passes take less than its Python.
_MOST_PASSES_BY_ROWS, _MOST_PASSES_BY_BOTH, _FEWEST_FOR_RADIX = 0.5, 3, 2**20


class Sorted(NamedTuple):
    indptr: Array
    indices: Array
    order: Array  # where each entry stood in the input
    longest_row: int
    may_have_duplicates: bool
    values: Array | None = None  # in the new order, if that came at no cost


def sort_entries(
    place: Place,
    shape: tuple[int, int],
    rows: Array,
    columns: Array,
    is_compressed: bool = False,
    values: Array | None = None,
) -> Sorted:
    """Sorts checked entries by row and column, and keeps duplicates in their order. It waits for the result.

    If they come column by column, `columns` may be compressed to where each starts. `values` must be contiguous.
    """
    gpu, stream, (height, width), count, dtype = place.gpu, place.stream, shape, len(rows), rows.dtype
    assert gpu
    xp, span = gpu.xp, span_for(gpu, count)
    indptr, spare = xp.zeros(height + 1, dtype), xp.empty(3 * count, dtype)
    ranks, blocks = gpu.address(spare) + 2 * count * dtype.itemsize, blocks_for(count, _COUNTED_BY_A_BLOCK)
    launch(gpu, kernel("count_entries", dtype), blocks, stream, rows, count, indptr, ranks)
    indices, order, blocks = xp.empty(count, dtype), xp.empty(count, dtype), blocks_for(count, span)
    running_sum(report := Report(gpu, stream), indptr)
    longest, moved = 0, None
    if count >= _FEWEST_FOR_RADIX and (is_compressed or height * width < 2**63):
        found = report.read()
        longest, most = found.longest, _MOST_PASSES_BY_ROWS if is_compressed else _MOST_PASSES_BY_BOTH
        if found.in_long_rows * len(_runs_to_merge(longest)) > most * count:
            del spare, indices, order
            return Sorted(indptr, *_by_radix(place, width, rows, columns, is_compressed), longest, True)
        report = Report(gpu, stream)

    if values is not None and longest <= _FIRST_RUN:
        moved = xp.empty(count, values.dtype)
    cargo = [values, moved, 0 if moved is None else moved.dtype.itemsize]
    given = (None, columns, width) if is_compressed else (columns, None, 0)
    arrays, shares = [indices, order, spare], (indptr, height, count, span)
    launch(gpu, kernel("deal_entries", dtype), blocks, stream, rows, *given, count, span, ranks, indptr, arrays)
    launch(gpu, kernel("sort_runs", dtype), blocks, stream, *shares, arrays, cargo, report.fields())
    found = report.read()
    longest, duplicates = longest or found.longest, found.duplicates
    if longest > _FIRST_RUN:
        report, moved = Report(gpu, stream), None
        for run in _runs_to_merge(longest):
            launch(gpu, kernel("merge_runs", dtype), blocks, stream, *shares, run, arrays, report.fields())
        duplicates |= report.read().duplicates
    return Sorted(indptr, indices, order, longest, bool(duplicates), moved)


def _runs_to_merge(longest: int) -> list[int]:
    return [*takewhile(lambda run: run < longest, (_FIRST_RUN * _WAYS**each for each in range(64)))]


def _by_radix(place: Place, width: int, rows: Array, columns: Array, is_compressed: bool) -> tuple[Array, Array]:
    keys = rows if is_compressed else rows.astype(np.int64) * width + columns
    order = place.xp.argsort(keys, kind="stable").astype(rows.dtype, copy=False)
    indices = (expand_rows(place, columns, len(rows)) if is_compressed else columns)[order]
    place.wait()
    return indices, order


def without_duplicates(place: Place, entries: Sorted) -> tuple[Sorted, Array | None]:
    """Keeps one entry at each position. If that drops any, it also gives the `starts` of an `Assembly`."""
    gpu, stream, (indptr, indices, order, *_) = place.gpu, place.stream, entries
    assert gpu
    height, count, dtype = len(indptr) - 1, len(indices), indices.dtype
    before, span = gpu.xp.empty(count + 1, dtype), span_for(gpu, count)
    arguments = [indptr, indices], height, count, span, before
    launch(gpu, kernel("mark_firsts", dtype), blocks_for(count, span), stream, *arguments)
    running_sum(report := Report(gpu, stream), before)
    if (distinct := report.read().total) == count:
        return entries, None
    kept, starts = gpu.xp.empty(distinct, dtype), gpu.xp.empty(distinct + 1, dtype)
    name, blocks = kernel("keep_firsts", dtype), blocks_for(max(height, count) + 1)
    launch(gpu, name, blocks, stream, indptr, indices, height, count, before, kept, starts)
    return Sorted(indptr, kept, order, longest_row(gpu, stream, indptr), False), starts
