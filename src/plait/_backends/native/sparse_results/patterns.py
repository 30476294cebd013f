"""The patterns of a sum (sum.cu) and of a product (product_pattern.cu)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from plait._backends.shared.matrices.values import ProductValues, SumValues, with_common_indices
from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems.room import Room
from plait._problems.sparse_results import ProductProblem, SumProblem
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, WARP, KernelName, blocks_for, lanes_for, launch
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_SUM_SPAN = 4 * BLOCK
_MOST_COLUMNS_TO_MARK = 2**24  # 64 windows
# A batch of rows between two looks at the running total. It is large, so that the waits cost little.
_TERMS_A_BATCH, _FEWEST_ROWS_A_BATCH = 2**33, 2**14


def _running_sum(gpu: Gpu, stream: int, lengths: Array) -> Array:
    """Gives `Summary` of running_sum.cu, which starts with the total and the greatest length."""
    summary, count = gpu.xp.zeros(3 + BLOCK, np.int64), len(lengths) - 1
    span = max(blocks_for(count, BLOCK), _SUM_SPAN)
    launch(
        gpu, kernel("running_sum", lengths.dtype), blocks_for(count, span) or 1, stream, lengths, count, span, summary
    )
    return summary


def _pattern_for(place: Place, shape: tuple[int, int], lengths: Array) -> Pattern:
    """Gives a pattern whose indptr is made from `lengths`, which has room for one more. Its indices are unwritten."""
    assert place.gpu
    nnz, longest_row = place.gpu.to_host(_running_sum(place.gpu, place.stream, lengths))[:2].tolist()
    dtype = index_dtype(*shape, nnz)
    with place.gpu.making_results():
        return Pattern(shape, lengths.astype(dtype, copy=False), place.xp.empty(nnz, dtype), longest_row)


def merged_sum(problem: SumProblem) -> SumValues:
    gpu = problem.gpu
    place, shape = problem.place, problem.a.shape
    if problem.a is problem.b:
        return SumValues(problem, problem.a.for_a_result(place), None, "both have one pattern")
    with place.allocating("finding the pattern of a sum") as xp:
        a, b = with_common_indices(problem, index_dtype(problem.a.nnz + problem.b.nnz))
        dtype = a.indices.dtype

        def over_entries(name: KernelName, own: Pattern, other: Pattern, *arguments: object) -> None:
            share = own.csr, other.csr, shape[0], own.nnz, _SUM_SPAN
            launch(gpu, name, blocks_for(own.nnz, _SUM_SPAN), place.stream, *share, *arguments)

        new_before, lengths = xp.empty(b.nnz + 1, dtype), place.result(shape[0] + 1, dtype)
        over_entries(kernel("mark_new_entries", dtype), b, a, new_before)
        _running_sum(gpu, place.stream, new_before)
        rows = a.csr, b.csr, shape[0], new_before, lengths
        launch(gpu, kernel("count_sum_rows", dtype), blocks_for(shape[0]), place.stream, *rows)
        pattern = _pattern_for(place, shape, lengths)
        sources, name = xp.empty(2 * pattern.nnz, dtype), kernel("place_entries", dtype, pattern.indices.dtype)
        over_entries(name, a, b, False, new_before, pattern.indices, sources)
        over_entries(name, b, a, True, new_before, pattern.indices, sources)
        values = SumValues(problem, pattern, sources, "each entry's place by a search")
        place.wait()
    return values


def spans_many_windows(problem: ProductProblem) -> bool:
    return problem.shape[1] > _MOST_COLUMNS_TO_MARK and problem.a.longest_row > WARP


def _rows_a_batch(problem: ProductProblem) -> int:
    rows = problem.shape[0]
    if rows <= _FEWEST_ROWS_A_BATCH or problem.a.nnz * problem.b.longest_row <= _TERMS_A_BATCH:
        return max(rows, 1)
    return max(blocks_for(rows, problem.most_terms // _TERMS_A_BATCH + 1), _FEWEST_ROWS_A_BATCH)


def sparse_product(problem: ProductProblem) -> ProductValues:
    gpu = problem.gpu
    place, shape = problem.place, problem.shape
    with place.allocating("finding the pattern of a product"):
        a, b = with_common_indices(problem)
        lanes = lanes_for(min(a.longest_row, 2.5 * a.mean_row), fewest=2)

        def over_rows(start: int, end: int, indptr: Array, indices: Array | None) -> None:
            name, rows = kernel("product_pattern", a.indices.dtype, indptr.dtype), end - start
            a_ends, ends = (gpu.address(each) + start * each.itemsize for each in (a.indptr, indptr))
            arguments = [a_ends, a.indices], b.csr, rows, lanes, ends, indices
            launch(gpu, name, blocks_for(rows, BLOCK // lanes), place.stream, *arguments)

        lengths = place.result(shape[0] + 1, index_dtype(*shape, min(shape[0] * shape[1], a.nnz * b.longest_row)))
        room, step, counted = Room(problem), _rows_a_batch(problem), 0
        for start in range(0, shape[0], step):
            over_rows(start, end := min(start + step, shape[0]), lengths, None)
            if end < shape[0]:
                counted += int(gpu.to_host(lengths[start:end]).sum(dtype=np.int64))
                room.require(counted)
        pattern = _pattern_for(place, shape, lengths)
        if pattern.nnz:
            over_rows(0, shape[0], *pattern.csr)
        values = ProductValues(problem, a, b, pattern, "the pattern by merging or marking")
        place.wait()
    return values
