"""The products that read CSR as it is: csr_tiles.cu, csr_scatter.cu and csr_columns.cu."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from plait._runtime.arrays import ALIGNMENT, DType
from plait._runtime.launch import BLOCK, WARP, blocks_for, lanes_for
from plait._runtime.scalars import Factor
from plait._sparse.backends.native.scratch import Scratch
from plait._sparse.dense_result.problem import CsrKernel, Problem
from plait._sparse.kernels import kernel
from plait._sparse.launches import Run, bind, bind_scale
from plait._sparse.layouts import Strides, is_column_major

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_LONGEST_WHOLE_ROW = 4096
_LONGEST_ROW_OF_A_GROUP = 128
_SCATTER_SPAN = 4 * BLOCK


def items_a_thread(y_dtype: DType) -> int:
    """As many as keep a tile's products within 16 kB of shared memory, and leave the rest to the cache."""
    return min(64 // y_dtype.itemsize, 8)


class CsrTiles(CsrKernel):
    description = "CSR in tiles of equal work"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.csr = csr = problem.csr()
        pattern, rows, form = csr.pattern, csr.pattern.shape[0], problem.form
        items = items_a_thread(form.y_dtype)
        # The room left over takes the end of a tile's last row, which otherwise costs a pass of its own.
        span = BLOCK * items - min(pattern.longest_row, BLOCK * items // 8)
        tiles = blocks_for(rows + pattern.nnz, span)
        self.exclusive = pattern.longest_row > _LONGEST_WHOLE_ROW
        self._scratch = scratch = Scratch(problem, 2 * tiles * self.exclusive)
        name = kernel("csr_tiles", pattern.indices.dtype, csr.values.dtype, form.x_dtype, form.y_dtype, items)
        matrix = pattern.indptr, pattern.indices, csr.values, rows, problem.conjugated
        self.run = bind(gpu, name, tiles, *matrix, span, _LONGEST_WHOLE_ROW, scratch.sums, scratch.counters)

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + self._scratch.nbytes


class CsrScatter(CsrKernel):
    description = "the CSR arrays read as CSC, with atomic adds"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.csr = csr = problem.csr(transpose=False)
        pattern, form = csr.pattern, problem.form
        name = kernel("csr_scatter", pattern.indices.dtype, csr.values.dtype, form.x_dtype, form.y_dtype)
        matrix = pattern.csr, csr.values, pattern.shape[0], problem.conjugated
        self._scatter = bind(gpu, name, blocks_for(pattern.nnz, _SCATTER_SPAN), *matrix, _SCATTER_SPAN, pattern.nnz)
        self._scale = bind_scale(gpu, form.y_dtype, problem.y_shape)

    def run(
        self, x: int, x_strides: Strides, y: int, y_strides: Strides, alpha: Factor, beta: Factor, stream: int
    ) -> None:
        if beta != 1:
            self._scale(x, x_strides, y, y_strides, alpha, beta, stream)
        self._scatter(x, x_strides, y, y_strides, alpha, beta, stream)


class CsrColumns(CsrKernel):
    description = "CSR, a group of threads a row"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.csr = problem.csr()
        self._gpu, self._form, self._conjugated = gpu, problem.form, problem.conjugated
        widest = max(problem.form.x_dtype.itemsize, problem.form.y_dtype.itemsize)
        self._longest_run = math.gcd(problem.form.width, ALIGNMENT // widest)
        expected = self._run_for(0, problem.form.x_layout or (0, 0))
        self._runs = {expected: self._bind(expected)}

    def _run_for(self, x: int, strides: Strides) -> int:
        size = self._form.x_dtype.itemsize
        return 1 if strides[1] != size or (x | strides[0]) % (self._longest_run * size) else self._longest_run

    def run(
        self, x: int, x_strides: Strides, y: int, y_strides: Strides, alpha: Factor, beta: Factor, stream: int
    ) -> None:
        if (run := self._run_for(x, x_strides)) not in self._runs:
            self._runs[run] = self._bind(run)
        self._runs[run](x, x_strides, y, y_strides, alpha, beta, stream)

    def _bind(self, run: int) -> Run:
        pattern, values, form = self.csr.pattern, self.csr.values, self._form
        # In a column-major X, it is the loads for neighbouring rows that coalesce.
        lanes = lanes_for(min(form.width / run, 4 if is_column_major(form.x_layout) else WARP))
        # Where most rows are shared by a whole block, one after another, a block gets fewer.
        rows_a_block = max(int(BLOCK // lanes / max(pattern.mean_row / _LONGEST_ROW_OF_A_GROUP, 1) ** 2), 1)
        blocks_a_panel, panels = blocks_for(pattern.shape[0], rows_a_block), blocks_for(form.width, lanes * run)
        name = kernel("csr_columns", pattern.indices.dtype, values.dtype, form.x_dtype, form.y_dtype, run)
        matrix = pattern.csr, values, pattern.shape[0], self._conjugated
        sharing = _LONGEST_ROW_OF_A_GROUP, pattern.longest_row > _LONGEST_ROW_OF_A_GROUP
        return bind(
            self._gpu, name, blocks_a_panel * panels, *matrix, form.width, lanes, rows_a_block, blocks_a_panel, *sharing
        )
