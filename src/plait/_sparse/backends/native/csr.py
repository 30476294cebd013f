"""The kernels that read CSR as it is: csr_tiles.cu and csr_scatter.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._runtime.arrays import Array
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

ITEMS = 4  # entries a thread
TILE = BLOCK * ITEMS
LONGEST_WHOLE_ROW = 4 * TILE


class CsrTiles(GpuKernel):
    description = "CSR in tiles of equal work"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self._csr = csr = OrientedCsr(problem, transpose=problem.transposed)
        pattern, rows = csr.pattern, csr.pattern.shape[0]
        # The room left over takes the end of a tile's last row, which otherwise costs a pass of its own.
        span = TILE - min(pattern.longest_row, TILE // 8)
        tiles = blocks_for(rows + pattern.nnz, span)
        self.exclusive = pattern.longest_row > LONGEST_WHOLE_ROW
        self._scratch = scratch = Scratch(problem, 2 * tiles * self.exclusive)
        self.workspace_bytes = csr.workspace_bytes + scratch.nbytes
        name = kernel("csr_tiles", pattern.indices.dtype, csr.values.dtype, problem.x_dtype, problem.y_dtype, ITEMS)
        matrix = pattern.indptr, pattern.indices, csr.values, rows, problem.conjugated
        self.run = bind(gpu, name, tiles, *matrix, span, LONGEST_WHOLE_ROW, scratch.sums, scratch.counters)

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return self._csr.stage(values, place)


class CsrScatter(GpuKernel):
    description = "the CSR arrays read as CSC, with atomic adds"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        pattern = problem.pattern
        self._arrays = pattern, problem.values
        name = kernel("csr_scatter", pattern.indices.dtype, problem.values.dtype, problem.x_dtype, problem.y_dtype)
        matrix = pattern.indptr, pattern.indices, problem.values, pattern.shape[0], problem.conjugated
        scatter = bind(gpu, name, blocks_for(pattern.nnz, TILE), *matrix, TILE, pattern.nnz)
        scale = bind_scale(gpu, problem.y_dtype, problem.shape[0])

        def run(x: int, x_stride: int, y: int, y_stride: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
            if beta != 1:
                scale(x, x_stride, y, y_stride, alpha, beta, stream)
            scatter(x, x_stride, y, y_stride, alpha, beta, stream)

        self.run = run

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return lambda: None
