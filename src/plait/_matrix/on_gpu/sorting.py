"""Sorts entries into canonical order, by sort.cu."""

from __future__ import annotations

from functools import cache, cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from plait._kernels import kernel
from plait._matrix.on_gpu.rows import expand_rows, longest_row, running_sum, span_for
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, ReusedLaunch, blocks_for, launch
from plait._runtime.cuda.reports import Report
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_COUNTED_BY_A_BLOCK, _FIRST_RUN, _WAYS = 8 * BLOCK, 64, 8
# Many entries in long rows take many passes. CuPy's radix sort is faster from so many further passes an entry on,
# when it sorts by rows alone and by both indices. With fewer entries, all passes take less than its Python.
_MOST_PASSES_BY_ROWS, _MOST_PASSES_BY_BOTH, FEWEST_FOR_RADIX = 0.5, 3, 2**20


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
    gpu, (height, width), count = place.gpu, shape, len(rows)
    assert gpu
    counted = Counted(report := Report(gpu, place.stream), height, gpu.address(rows), count, rows.dtype)
    longest = None
    if count >= FEWEST_FOR_RADIX and (is_compressed or height * width < 2**63):
        found = report.read()
        longest, most = found.longest, _MOST_PASSES_BY_ROWS if is_compressed else _MOST_PASSES_BY_BOTH
        if found.in_long_rows * len(_runs_to_merge(longest)) > most * count:
            indptr = counted.indptr
            del counted
            return Sorted(indptr, *_by_radix(place, width, rows, columns, is_compressed), longest, True)
    given = (0, gpu.address(columns), width) if is_compressed else (gpu.address(columns), 0, 0)
    return counted.sorted(given, longest, values)


class _Launches:
    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        self.count = ReusedLaunch(gpu, kernel("count_entries", dtype), "q q q q")
        self.deal = ReusedLaunch(gpu, kernel("deal_entries", dtype), "q q q q q q q q 3q")
        self.sort = ReusedLaunch(gpu, kernel("sort_runs", dtype), "q q q q 3q 3q 3q")
        self._gpu, self._dtype = gpu, dtype

    @cached_property
    def merge(self) -> ReusedLaunch:
        return ReusedLaunch(self._gpu, kernel("merge_runs", self._dtype), "q q q q q 3q 3q")


_launches = cache(_Launches)


class Counted:
    """These are entries whose rows are being counted. The report will have the longest row."""

    def __init__(self, report: Report, height: int, rows: int, count: int, dtype: DType) -> None:
        """`rows` is the address of each entry's row."""
        gpu, self._report, self._rows, self._count = report.gpu, report, rows, count
        self.indptr, self._spare = gpu.xp.zeros(height + 1, dtype), gpu.xp.empty(3 * count, dtype)
        self._launches, self._ranks = _launches(gpu, dtype), gpu.address(self._spare) + 2 * count * dtype.itemsize
        if blocks := blocks_for(count, _COUNTED_BY_A_BLOCK):
            self._launches.count(blocks, report.stream, rows, count, gpu.address(self.indptr), self._ranks)
        running_sum(report, self.indptr)

    def sorted(self, columns: tuple[int, int, int], longest: int | None, values: Array | None = None) -> Sorted:
        """`columns` are as `deal_entries` takes them. `longest` is None unless the report has been read."""
        gpu, stream, count, launches = self._report.gpu, self._report.stream, self._count, self._launches
        report = self._report if longest is None else Report(gpu, stream)
        indices, order = gpu.xp.empty(count, self.indptr.dtype), gpu.xp.empty(count, self.indptr.dtype)
        if not count:
            return Sorted(self.indptr, indices, order, report.read().longest, False)
        moved, cargo = None, (0, 0, 0)
        if values is not None and (longest or 0) <= _FIRST_RUN:
            moved = gpu.xp.empty(count, values.dtype)
            cargo = gpu.address(values), gpu.address(moved), values.dtype.itemsize
        starts, *arrays = map(gpu.address, (self.indptr, indices, order, self._spare))
        blocks, shares = blocks_for(count, span := span_for(gpu, count)), (starts, len(self.indptr) - 1, count, span)
        launches.deal(blocks, stream, self._rows, *columns, count, span, self._ranks, starts, *arrays)
        launches.sort(blocks, stream, *shares, *arrays, *cargo, *report.fields())
        duplicates = 0
        if longest is None:
            longest, duplicates = (found := report.read()).longest, found.duplicates
            if longest <= _FIRST_RUN:
                return Sorted(self.indptr, indices, order, longest, bool(duplicates), moved)
            report, moved = Report(gpu, stream), None
        for run in _runs_to_merge(longest):
            launches.merge(blocks, stream, *shares, run, *arrays, *report.fields())
        return Sorted(self.indptr, indices, order, longest, bool(duplicates | report.read().duplicates), moved)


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
