"""Sorts entries into canonical order, by sort.cu."""

from typing import NamedTuple

from plait._kernels import kernel
from plait._matrix.on_gpu.rows import measure_rows, running_sum, span_for
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, blocks_for, launch
from plait._runtime.cuda.reports import Report
from plait._runtime.places import Place

_COUNTED_BY_A_BLOCK, _FIRST_RUN, _WAYS = 8 * BLOCK, 64, 8


class Sorted(NamedTuple):
    indptr: Array
    indices: Array
    order: Array  # where each entry stood in the input
    longest_row: int
    has_duplicates: bool


def sort_entries(place: Place, height: int, rows: Array, columns: Array, is_compressed: bool = False) -> Sorted:
    """Sorts checked entries by row and column, and keeps duplicates in their order. It waits for the result.

    If they come column by column, `columns` may be compressed to where each starts.
    """
    gpu, stream, count, dtype = place.gpu, place.stream, len(rows), rows.dtype
    assert gpu
    xp, span = gpu.xp, span_for(gpu, count)
    indptr, scratch, blocks = xp.zeros(height + 1, dtype), xp.empty(3 * count, dtype), blocks_for(count, span)
    ranks = gpu.address(scratch) + 2 * count * dtype.itemsize
    launch(
        gpu, kernel("count_entries", dtype), blocks_for(count, _COUNTED_BY_A_BLOCK), stream, rows, count, indptr, ranks
    )
    indices, order = xp.empty(count, dtype), xp.empty(count, dtype)
    running_sum(report := Report(gpu, stream), indptr)
    arrays, given = (
        [indices, order, scratch],
        (None, columns, len(columns) - 1) if is_compressed else (columns, None, 0),
    )
    launch(gpu, kernel("deal_entries", dtype), blocks, stream, rows, *given, count, span, ranks, indptr, arrays)

    def merge(run: int, report: Report) -> None:
        launch(
            gpu, kernel("merge_runs", dtype), blocks, stream, indptr, height, count, span, run, arrays, report.fields()
        )

    merge(1, report)
    found = report.read()
    duplicates = found.duplicates
    if found.longest > (run := _FIRST_RUN):
        report = Report(gpu, stream)
        while run < found.longest:
            merge(run, report)
            run *= _WAYS
        duplicates |= report.read().duplicates
    return Sorted(indptr, indices, order, found.longest, bool(duplicates))


def without_duplicates(place: Place, entries: Sorted) -> tuple[Sorted, Array]:
    """Keeps one entry at each position. Also gives where each one's duplicates start in `order`, and the end."""
    gpu, stream, (indptr, indices, order, *_) = place.gpu, place.stream, entries
    assert gpu
    height, count, dtype = len(indptr) - 1, len(indices), indices.dtype
    before, span = gpu.xp.empty(count + 1, dtype), span_for(gpu, count)
    launch(
        gpu,
        kernel("mark_firsts", dtype),
        blocks_for(count, span),
        stream,
        [indptr, indices],
        height,
        count,
        span,
        before,
    )
    running_sum(report := Report(gpu, stream), before)
    kept = gpu.xp.empty(report.read().total, dtype)
    starts, blocks = gpu.xp.empty(len(kept) + 1, dtype), blocks_for(max(height, count) + 1)
    launch(gpu, kernel("keep_firsts", dtype), blocks, stream, indptr, indices, height, count, before, kept, starts)
    return Sorted(indptr, kept, order, measure_rows(Report(gpu, stream), indptr).longest, False), starts
