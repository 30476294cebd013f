"""The values of a sum and of a product on a GPU, once a back end has found the pattern."""

from __future__ import annotations

import numpy as np

from plait._backends.shared.matrices.launches import after_scaling, bind, bind_scale
from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import MaskedProblem, ProductProblem, SparseGpuKernel, SumProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for

# In product_values.cu each warp walks whole rows of A, at about 20 entries a microsecond.
_LONGEST_ROW_OF_A_WARP = 2**15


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


def with_common_indices(problem: SumProblem | ProductProblem | MaskedProblem, *more: DType) -> tuple[Pattern, Pattern]:
    """Gives the patterns of A and B with indices of one type. Call while `allocating`."""
    dtype = np.result_type(problem.a.indices.dtype, problem.b.indices.dtype, *more)
    return problem.a.with_indices(dtype), problem.b.with_indices(dtype)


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
