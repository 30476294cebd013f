"""The values of a sum and of a product on a GPU, once a back end has found the pattern."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from plait._backends.shared.matrices.launches import after_scaling, bind, bind_scale
from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import MaskedProblem, ProductProblem, SparseGpuKernel, SumProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for, lanes_for

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

# In product_values.cu each warp walks whole rows of A, at about 20 entries a microsecond.
_LONGEST_ROW_OF_A_WARP = 2**15
# In product_rows.cu: the fewest blocks on a multiprocessor, and the steps that any row may take, and that the rows of
# a regular matrix may take, however few they are.
_BLOCKS_THAT_SHARE, _SHORT_WALK, _LONG_WALK = 3, 32, 256


class SumValues(SparseGpuKernel):
    def __init__(self, problem: SumProblem, pattern: Pattern, sources: Array | None, description: str) -> None:
        """`sources` has each entry's place in A and in B, or -1. It is None if all three have one pattern."""
        self.pattern, self._sources, self.description = pattern, sources, description
        name = kernel("sum_values", np.dtype(np.int32) if sources is None else sources.dtype, problem.dtype)
        self.run = bind(problem.gpu, name, blocks_for(pattern.nnz), sources, pattern.nnz, is_pair=True)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self._sources is None else int(self._sources.nbytes)


def longest_span(dtype: DType) -> int:
    """Gives the most entries that a warp sums at once, so that a block's take at most 32 kB of shared memory."""
    return 128 if dtype.itemsize > 8 else 256


def with_common_indices(problem: SumProblem | ProductProblem | MaskedProblem) -> tuple[Pattern, Pattern]:
    """Gives the patterns of A and B with indices of one type. Call while `allocating`."""
    dtype = np.result_type(problem.a.indices.dtype, problem.b.indices.dtype)
    return problem.a.with_indices(dtype), problem.b.with_indices(dtype)


def _lanes_a_row(gpu: Gpu, a: Pattern, b: Pattern, c: Pattern, dtype: DType) -> int:
    """Gives the size of a group in product_rows.cu, or 0 if the rows are too long or too unlike for that kernel."""
    row_bytes = (c.longest_row | 1) * (dtype.itemsize + a.indices.itemsize)
    fewest = BLOCK * row_bytes / (gpu.most_shared_bytes // _BLOCKS_THAT_SHARE)
    lanes = lanes_for(max(b.mean_row, fewest), fewest=4)
    longest_walk = a.longest_row * blocks_for(b.longest_row, lanes)
    allowed = min(max(6 * a.mean_row * math.ceil(b.mean_row / lanes), _SHORT_WALK), _LONG_WALK)
    is_even = longest_walk <= max(allowed, a.nnz * lanes / gpu.resident_threads)
    return lanes if fewest <= lanes <= 4 * max(b.mean_row, 1) and is_even else 0


class ProductValues(SparseGpuKernel):
    def __init__(self, problem: ProductProblem, a: Pattern, b: Pattern, pattern: Pattern, description: str) -> None:
        """`a` and `b` are the problem's patterns, as `with_common_indices` gives them."""
        gpu, dtype = problem.gpu, problem.dtype
        self.pattern, self._operands, self.description = pattern, (a, b), description
        self._bytes = sum(own.nbytes for own, given in ((a, problem.a), (b, problem.b)) if own is not given)
        arguments = a.csr, b.csr, pattern.csr, pattern.shape[0]
        types = a.indices.dtype, pattern.indices.dtype, dtype
        if a.longest_row > _LONGEST_ROW_OF_A_WARP and not problem.deterministic:
            scatter = bind(gpu, kernel("product_scatter", *types), blocks_for(a.nnz), *arguments, a.nnz, is_pair=True)
            self.run = after_scaling(bind_scale(gpu, dtype, (pattern.nnz, 1)), scatter)
            self.description += ", values by atomic adds"
            return
        if lanes := _lanes_a_row(gpu, a, b, pattern, dtype):
            room, groups = pattern.longest_row | 1, BLOCK // lanes  # odd, so that the groups start in different banks
            name, blocks = kernel("product_rows", *types), blocks_for(pattern.shape[0], groups)
            shared_bytes = groups * room * (dtype.itemsize + a.indices.itemsize)
            self.run = bind(gpu, name, blocks, *arguments, lanes, room, is_pair=True, shared_bytes=shared_bytes)
            self.description += f", values by {lanes} threads a row"
            return
        # A small result is cut finer, so that every warp of the GPU gets some.
        shortest = 1 if a.nnz * b.mean_row > WARP**2 * pattern.nnz else WARP
        span = min(max(pattern.nnz // (gpu.resident_threads // WARP), shortest), longest_span(dtype))
        name = kernel("product_values", *types, longest_span(dtype))
        blocks = blocks_for(pattern.nnz, span * BLOCK // WARP)
        self.run = bind(gpu, name, blocks, *arguments, pattern.nnz, span, is_pair=True)
        self.description += ", values in shared memory"

    @property
    def workspace_bytes(self) -> int:
        return self._bytes
