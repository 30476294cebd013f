"""The kernels that read CSR as it is: csr_tiles.cu and csr_scatter.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._runtime.arrays import Array, DType
from plait._runtime.launch import BLOCK, blocks_for
from plait._runtime.places import Place
from plait._sparse.backends.native.scratch import Scratch
from plait._sparse.dtypes import Scalar
from plait._sparse.kernels import kernel
from plait._sparse.spmv.oriented import OrientedCsr
from plait._sparse.spmv.problem import GpuKernel, Problem
from plait._sparse.spmv.vector_kernels import bind, bind_scale
from plait._sparse.storage import Commit

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_LONGEST_WHOLE_ROW = 4096
_SCATTER_SPAN = 4 * BLOCK


def items_a_thread(y_dtype: DType) -> int:
    """As many as keep a tile's products within 16 kB of shared memory, and leave the rest to the cache."""
    return min(64 // y_dtype.itemsize, 8)


class CsrTiles(GpuKernel):
    description = "CSR in tiles of equal work"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self._csr = csr = OrientedCsr(problem, transpose=problem.transposed)
        pattern, rows = csr.pattern, csr.pattern.shape[0]
        items = items_a_thread(problem.y_dtype)
        # The room left over takes the end of a tile's last row, which otherwise costs a pass of its own.
        span = BLOCK * items - min(pattern.longest_row, BLOCK * items // 8)
        tiles = blocks_for(rows + pattern.nnz, span)
        self.exclusive = pattern.longest_row > _LONGEST_WHOLE_ROW
        self._scratch = scratch = Scratch(problem, 2 * tiles * self.exclusive)
        self.workspace_bytes = csr.workspace_bytes + scratch.nbytes
        name = kernel("csr_tiles", pattern.indices.dtype, csr.values.dtype, problem.x_dtype, problem.y_dtype, items)
        matrix = pattern.indptr, pattern.indices, csr.values, rows, problem.conjugated
        self.run = bind(gpu, name, tiles, *matrix, span, _LONGEST_WHOLE_ROW, scratch.sums, scratch.counters)

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return self._csr.stage(values, place)


class CsrScatter(GpuKernel):
    description = "the CSR arrays read as CSC, with atomic adds"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        pattern = problem.pattern
        self._arrays = pattern, problem.values
        name = kernel("csr_scatter", pattern.indices.dtype, problem.values.dtype, problem.x_dtype, problem.y_dtype)
        matrix = pattern.indptr, pattern.indices, problem.values, pattern.shape[0], problem.conjugated
        scatter = bind(gpu, name, blocks_for(pattern.nnz, _SCATTER_SPAN), *matrix, _SCATTER_SPAN, pattern.nnz)
        scale = bind_scale(gpu, problem.y_dtype, problem.shape[0])

        def run(x: int, x_stride: int, y: int, y_stride: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
            if beta != 1:
                scale(x, x_stride, y, y_stride, alpha, beta, stream)
            scatter(x, x_stride, y, y_stride, alpha, beta, stream)

        self.run = run

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return lambda: None
