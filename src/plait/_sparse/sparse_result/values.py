"""The values of a sum and of a product on a GPU, once a back end has found the pattern."""

from __future__ import annotations

import numpy as np

from plait._runtime.arrays import Array, DType
from plait._runtime.launch import BLOCK, WARP, blocks_for
from plait._sparse.kernels import kernel
from plait._sparse.launches import bind_pair
from plait._sparse.pattern import Pattern
from plait._sparse.sparse_result.problem import GpuKernel, ProductProblem, SumProblem


class SumValues(GpuKernel):
    def __init__(self, problem: SumProblem, pattern: Pattern, sources: Array | None, description: str) -> None:
        """`sources` has each entry's place in A and in B, or -1. None: all three have one pattern."""
        assert problem.place.gpu
        self.pattern, self._sources, self.description = pattern, sources, description
        name = kernel("sum_values", np.dtype(np.int32) if sources is None else sources.dtype, problem.dtype)
        self.run = bind_pair(problem.place.gpu, name, blocks_for(pattern.nnz), problem.dtype, sources, pattern.nnz)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self._sources is None else int(self._sources.nbytes)


def longest_span(dtype: DType) -> int:
    """The entries that a warp sums at once: a block's then take at most 32 kB of shared memory."""
    return 128 if dtype.itemsize > 8 else 256


def with_common_indices(problem: SumProblem | ProductProblem, *more: DType) -> tuple[Pattern, Pattern]:
    """Call while `working`."""
    dtype = np.result_type(problem.a.indices.dtype, problem.b.indices.dtype, *more)
    return problem.a.with_indices(dtype), problem.b.with_indices(dtype)


class ProductValues(GpuKernel):
    def __init__(self, problem: ProductProblem, a: Pattern, b: Pattern, pattern: Pattern, description: str) -> None:
        """`a` and `b` are the problem's, `with_common_indices`."""
        gpu, dtype = problem.place.gpu, problem.dtype
        assert gpu
        self.pattern, self._operands, self.description = pattern, (a, b), description
        self._bytes = sum(own.nbytes for own, given in ((a, problem.a), (b, problem.b)) if own is not given)
        # A small result is cut finer, so that every warp of the GPU gets some.
        span = min(max(pattern.nnz // (gpu.resident_threads // WARP), WARP), longest_span(dtype))
        name = kernel("product_values", a.indices.dtype, pattern.indices.dtype, dtype, longest_span(dtype))
        blocks = blocks_for(pattern.nnz, span * BLOCK // WARP)
        self.run = bind_pair(gpu, name, blocks, dtype, a.csr, b.csr, pattern.csr, pattern.shape[0], pattern.nnz, span)

    @property
    def workspace_bytes(self) -> int:
        return self._bytes
