"""The patterns of a sum (sum.cu) and of a product (product_pattern.cu)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._runtime.launch import BLOCK, WARP, blocks_for, lanes_for, launch
from plait._sparse.dtypes import index_dtype
from plait._sparse.kernels import kernel
from plait._sparse.pattern import Pattern
from plait._sparse.sparse_result.problem import ProductProblem, SumProblem
from plait._sparse.sparse_result.values import ProductValues, SumValues, with_common_indices

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_SUM_SPAN = 4 * BLOCK
_MOST_COLUMNS_TO_MARK = 2**24  # 64 windows


def merged_sum(gpu: Gpu, problem: SumProblem) -> SumValues:
    place, shape = problem.place, problem.a.shape
    with place.working("finding the pattern of a sum") as xp:
        a, b = with_common_indices(problem, index_dtype(problem.a.nnz + problem.b.nnz))
        dtype = a.indices.dtype

        def over_entries(function: str, own: Pattern, other: Pattern, *arguments: object) -> None:
            share = own.csr, other.csr, shape[0], own.nnz, _SUM_SPAN
            launch(gpu, kernel(function, dtype), blocks_for(own.nnz, _SUM_SPAN), place.stream, *share, *arguments)

        new_before = xp.zeros(b.nnz + 1, dtype)
        over_entries("mark_new_entries", b, a, new_before[1:])
        new_before = xp.cumsum(new_before, dtype=dtype)
        nnz = a.nnz + int(new_before[-1])
        indptr, indices, sources = place.result(shape[0] + 1, dtype), place.result(nnz, dtype), xp.empty(2 * nnz, dtype)
        xp.add(a.indptr, new_before[b.indptr], out=indptr)
        over_entries("place_entries", a, b, False, new_before, indices, sources)
        over_entries("place_entries", b, a, True, new_before, indices, sources)
        with gpu.making_results():
            pattern = Pattern.of(shape, indptr, indices).with_indices(index_dtype(*shape, nnz))
        place.wait()
    return SumValues(problem, pattern, sources, "each entry's place by a search")


def spans_many_windows(problem: ProductProblem) -> bool:
    return problem.shape[1] > _MOST_COLUMNS_TO_MARK and problem.a.longest_row > WARP


def sparse_product(gpu: Gpu, problem: ProductProblem) -> ProductValues:
    place, shape = problem.place, problem.shape
    with place.working("finding the pattern of a product") as xp:
        a, b = with_common_indices(problem)
        lanes = lanes_for(min(a.longest_row, 2.5 * a.mean_row), fewest=2)

        def over_rows(indptr: object, indices: object) -> None:
            name, blocks = kernel("product_pattern", a.indices.dtype, dtype), blocks_for(shape[0], BLOCK // lanes)
            launch(gpu, name, blocks, place.stream, a.csr, b.csr, shape[0], lanes, indptr, indices)

        # The counts become the result's indptr where they stand, so nothing here is a workspace.
        with gpu.making_results():
            dtype = index_dtype(*shape, min(shape[0] * shape[1], a.nnz * b.longest_row))
            indptr = xp.zeros(shape[0] + 1, dtype)
            over_rows(indptr, None)
            longest_row = indptr.max()
            xp.cumsum(indptr, dtype=dtype, out=indptr)
            nnz = int(indptr[-1])
            dtype = index_dtype(*shape, nnz)
            pattern = Pattern(shape, indptr.astype(dtype, copy=False), xp.empty(nnz, dtype), int(longest_row))
        if nnz:
            over_rows(*pattern.csr)
        place.wait()
    return ProductValues(problem, a, b, pattern, "rows by merging or marking, values in shared memory")
