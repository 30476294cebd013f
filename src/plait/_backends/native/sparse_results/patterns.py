"""The pattern of a product, by product_pattern.cu."""

from __future__ import annotations

import numpy as np

from plait._backends.shared.matrices.values import ProductValues, with_common_indices
from plait._kernels import kernel
from plait._matrix.on_gpu.rows import running_sum
from plait._matrix.pattern import Pattern
from plait._problems.room import Room
from plait._problems.sparse_results import ProductProblem
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for, lanes_for, launch
from plait._runtime.cuda.reports import Report
from plait._runtime.numbers.sparse_types import index_dtype

_MOST_COLUMNS_TO_MARK = 2**24  # 64 windows
# A batch of rows between two looks at the running total. It is large, so that the waits cost little.
_TERMS_A_BATCH, _FEWEST_ROWS_A_BATCH = 2**33, 2**14


def spans_many_windows(problem: ProductProblem) -> bool:
    return problem.shape[1] > _MOST_COLUMNS_TO_MARK and problem.a.longest_row > WARP


def _rows_a_batch(problem: ProductProblem) -> int:
    rows = problem.shape[0]
    if rows <= _FEWEST_ROWS_A_BATCH or problem.a.nnz * problem.b.longest_row <= _TERMS_A_BATCH:
        return max(rows, 1)
    return max(blocks_for(rows, problem.most_terms // _TERMS_A_BATCH + 1), _FEWEST_ROWS_A_BATCH)


def product_pattern(problem: ProductProblem, a: Pattern, b: Pattern) -> Pattern:
    """`a` and `b` are as `with_common_indices` gives them, but A's rows need not be sorted. Call while `allocating`."""
    gpu, place, shape = problem.gpu, problem.place, problem.shape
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
    running_sum(report := Report(gpu, place.stream), lengths)
    found = report.read()
    dtype = index_dtype(*shape, found.total)
    with gpu.making_results():
        pattern = Pattern(shape, lengths.astype(dtype, copy=False), gpu.xp.empty(found.total, dtype), found.longest)
    if pattern.nnz:
        over_rows(0, shape[0], *pattern.csr)
    return pattern


def sparse_product(problem: ProductProblem) -> ProductValues:
    with problem.place.allocating("finding the pattern of a product"):
        a, b = with_common_indices(problem)
        pattern = product_pattern(problem, a, b)
        values = ProductValues(problem, a, b, pattern, "the pattern by merging, hashing or marking")
        problem.place.wait()
    return values
