"""Works out where rows lie, by rows.cu."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from plait._kernels import kernel
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, ReusedLaunch, blocks_for, launch
from plait._runtime.cuda.reports import Report
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_TILE = 16 * BLOCK


def span_for(gpu: Gpu, entries: int) -> int:
    """Gives the entries in a block's `Share`. Few entries are cut finer, so that the whole GPU gets some."""
    return BLOCK * min(entries // gpu.resident_threads + 1, 8)


def blocks_to_stride(gpu: Gpu, entries: int) -> int:
    """Gives the blocks of a kernel whose threads stride through the entries."""
    return min(blocks_for(entries + 1, 4 * BLOCK), 4 * gpu.resident_threads // BLOCK)


def running_sum(report: Report, lengths: Array) -> None:
    """Turns all but the last of `lengths` into starts, and the last into the end. It reports that and the longest."""
    tiles = blocks_for(len(lengths), _TILE)
    arguments = report.gpu.address(lengths), len(lengths) - 1, *report.fields(tiles)
    _running_sum(report.gpu, lengths.dtype)(tiles, report.stream, *arguments)


@cache
def _running_sum(gpu: Gpu, dtype: DType) -> ReusedLaunch:
    return ReusedLaunch(gpu, kernel("running_sum", dtype), "q q 3q")


def longest_row(gpu: Gpu, stream: int, indptr: Array) -> int:
    name, report = kernel("measure_rows", indptr.dtype), Report(gpu, stream)
    launch(gpu, name, blocks_for(len(indptr), _TILE), stream, indptr, len(indptr) - 1, report.fields())
    return report.read().longest


def expand_rows(place: Place, indptr: Array, entries: int) -> Array:
    assert place.gpu
    rows, span = place.xp.empty(entries, indptr.dtype), span_for(place.gpu, entries)
    arguments = indptr, len(indptr) - 1, entries, span, rows
    launch(place.gpu, kernel("expand_rows", indptr.dtype), blocks_for(entries, span), place.stream, *arguments)
    return rows


def count_products(place: Place, named: Array, indptr: Array) -> int:
    """Gives the sum of the lengths of the rows that are named."""
    gpu = place.gpu
    assert gpu
    name, report = kernel("count_products", named.dtype, indptr.dtype), Report(gpu, place.stream)
    launch(gpu, name, blocks_to_stride(gpu, len(named)), place.stream, named, len(named), indptr, report.fields())
    return report.read().total
