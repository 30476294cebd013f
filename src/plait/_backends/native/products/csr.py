"""The products with a vector that read CSR as it is: csr_tiles.cu and csr_scatter.cu."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from plait._backends.native.products.scratch import Scratch
from plait._backends.shared.matrices.launches import after_scaling, bind, bind_scale
from plait._errors import OutOfMemoryError
from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems.dense_results import CsrKernel, MultiplyProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for, launch
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_LONGEST_WHOLE_ROW = 4096
_SCATTER_SPAN = 4 * BLOCK


def items_a_thread(y_dtype: DType) -> int:
    """Gives as many items as keep a tile's products within 16 kB of shared memory, leaving the rest to the cache."""
    return min(64 // sum_dtype(y_dtype).itemsize, 8)


class CsrTiles(CsrKernel):
    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        self.csr = csr = problem.csr()
        pattern, rows, layouts = csr.pattern, csr.pattern.shape[0], problem.layouts
        items = items_a_thread(layouts.y_dtype)
        # The room left over takes the end of a tile's last row, which otherwise costs a pass of its own.
        span = BLOCK * items - min(pattern.longest_row, BLOCK * items // 8)
        tiles = blocks_for(rows + pattern.nnz, span)
        self.exclusive = pattern.longest_row > _LONGEST_WHOLE_ROW
        self._scratch = scratch = Scratch(problem, 2 * tiles * self.exclusive, tiles)
        self._tables: list[Array] = []
        if problem.planned and tiles > 1 and pattern.indices.dtype == np.int32:
            with suppress(OutOfMemoryError):  # it gives the same bits without them
                self._tables = _describe_tiles(gpu, problem.place, pattern, tiles, span, items)
        self.is_refined = bool(self._tables)
        self.description = "CSR in tiles of equal work" + ", with 16-bit columns where they fit" * self.is_refined
        types = pattern.indices.dtype, csr.values.dtype, layouts.x_dtype, layouts.y_dtype
        name = kernel("csr_tiles", *types, items, int(self.is_refined))
        matrix = pattern.csr, csr.values, rows, problem.conjugated, span, self._tables or [None] * 4
        self.run = bind(gpu, name, tiles, *matrix, _LONGEST_WHOLE_ROW, scratch.sums, scratch.counters)

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + sum(each.nbytes for each in (self._scratch, *self._tables))


def _describe_tiles(gpu: Gpu, place: Place, pattern: Pattern, tiles: int, span: int, items: int) -> list[Array]:
    """Builds the arrays of `TileTables` in csr_tiles.cuh."""
    rows = pattern.shape[0]
    with place.allocating("cutting a matrix into tiles") as xp:
        starts, windows = (xp.zeros((tiles + 1, fields), np.int32) for fields in (4, WARP))
        tables = [starts, windows, xp.empty(pattern.nnz, np.uint16), xp.empty(rows, np.uint16)]
        launch(gpu, kernel("describe_tiles", items), tiles + 1, place.stream, pattern.csr, rows, span, tables)
        place.wait()
    return tables


class CsrScatter(CsrKernel):
    description = "the CSR arrays read as CSC, with atomic adds"

    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        self.csr = csr = problem.csr(transpose=False)
        pattern, layouts = csr.pattern, problem.layouts
        name = kernel("csr_scatter", pattern.indices.dtype, csr.values.dtype, layouts.x_dtype, layouts.y_dtype)
        matrix = pattern.csr, csr.values, pattern.shape[0], problem.conjugated
        scatter = bind(gpu, name, blocks_for(pattern.nnz, _SCATTER_SPAN), *matrix, _SCATTER_SPAN, pattern.nnz)
        self.run = after_scaling(bind_scale(gpu, layouts.y_dtype, problem.y_shape), scatter)
