"""A Krylov basis on a GPU, by the kernels of basis.cu."""

from __future__ import annotations

from functools import partial
from typing import Any

from plait._kernels import kernel
from plait._linalg.engine.basis import Basis
from plait._linalg.engine.gpu import Queue, sum_over_ranks
from plait._linalg.engine.operator import Ranks
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, blocks_for, launch, pack
from plait._runtime.places import Place

_GROUP, _BLOCKS_A_MULTIPROCESSOR = 8, 2  # as in basis.cu


class GpuBasis(Basis):
    def __init__(self, place: Place, ranks: Ranks, length: int, steps: int, dtype: DType) -> None:
        super().__init__(place, ranks, length, steps, dtype)
        assert place.gpu
        self._gpu, groups = place.gpu, blocks_for(steps + 1, _GROUP)
        useful = min(groups * blocks_for(length, 2 * BLOCK), _BLOCKS_A_MULTIPROCESSOR * place.gpu.multiprocessors)
        self._blocks = blocks_for(max(useful, groups), 2) * 2  # so that rows of sums are aligned as a state must be
        self._sums = place.xp.zeros((2 * steps + 3, self._blocks), self._table.dtype)
        self._table_there = place.xp.empty(self._table.shape, self._table.dtype)
        arrays = self._padded, self.newest, self._table_there, self._sums
        self._fields = [*arrays, length, self._padded.shape[1], self.width, self._blocks]
        # The newest vector as a basis of its own, whose table and state are zeros.
        self._of_newest = place.xp.zeros((5, self._blocks), self._table.dtype)
        alone = [self.newest, self.newest, self._of_newest[3], self._of_newest, *self._fields[4:]]
        arguments = pack(self._gpu, [alone, self._of_newest[4], self.newest])
        self._project_newest = self._gpu.launcher(kernel("project", dtype), self._blocks, arguments)

    def _launcher(self, function: str, blocks: int, *arguments: Any) -> Queue:
        packed = pack(self._gpu, [self._fields, *arguments])
        return self._gpu.launcher(kernel(function, self.dtype), max(blocks, 1), packed, waits_itself=True)

    def queues(self, w: Array, control: int, residuals: int) -> list[Queue]:
        return [
            self._launcher("project", self._blocks, control, w),
            *[partial(sum_over_ranks, self._ranks, self._sums)] * self._ranks.are_several,
            self._launcher("orthogonalize", 1, control, residuals, self._smallest),
            self._launcher("subtract_projection", blocks_for(self.length), w),
        ]

    def _send_table(self) -> None:
        self._table_there.set(self._table)

    def _fetch_table(self) -> None:
        self._table[...] = self._table_there.get()

    def _square_of_newest(self) -> float:
        self._project_newest(self.place.stream)
        return float(self._of_newest[0].get().real.sum())

    def _combine(self, factors: Array, out: Array) -> None:
        outputs, count = factors.shape
        (there := self.place.xp.empty(factors.shape, factors.dtype)).set(factors)
        arguments = self._fields, there, count, outputs, out, out.strides[0] // out.itemsize
        launch(self._gpu, kernel("combine_basis", self.dtype), blocks_for(self.length), self.place.stream, *arguments)
