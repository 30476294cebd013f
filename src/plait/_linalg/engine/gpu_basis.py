"""A Krylov basis on a GPU, by the kernels of basis.cu."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from plait._kernels import kernel
from plait._linalg.engine.basis import Basis
from plait._linalg.engine.gpu import Queue, sum_over_ranks
from plait._linalg.engine.operator import Ranks
from plait._linalg.engine.recording import Status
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
        self._blocks = max(useful, groups)
        self._sums = place.xp.zeros((2 * steps + 3, self._blocks), self._table.dtype)
        self._table_there = place.xp.empty(self._table.shape, self._table.dtype)
        arrays = self._padded, self.newest, self._table_there, self._sums
        self._fields = [*arrays, length, self._padded.shape[1], self.width, self._blocks]
        self._own_state = place.xp.empty(4, np.float64)  # a `Control` and a residual, for `measure`
        self._measuring: list[Queue] = []

    def _launcher(self, function: str, blocks: int, *arguments: Any) -> Queue:
        packed = pack(self._gpu, [self._fields, *arguments])
        return self._gpu.launcher(kernel(function, self.dtype), max(blocks, 1), packed)

    def _first_half(self, w: Array, control: int, residuals: int, only_measures: bool) -> list[Queue]:
        return [
            self._launcher("project", self._blocks, control, w),
            *[partial(sum_over_ranks, self._ranks, self._sums)] * self._ranks.are_several,
            self._launcher("orthogonalize", 1, control, residuals, self._smallest, only_measures),
        ]

    def queues(self, w: Array, control: int, residuals: int) -> list[Queue]:
        subtract = self._launcher("subtract_projection", blocks_for(self.length), w)
        return [*self._first_half(w, control, residuals, False), subtract]

    def _send_table(self) -> None:
        self._table_there.set(self._table)

    def _measure(self) -> tuple[Status, float]:
        if not self._measuring:
            address = self._gpu.address(self._own_state)
            self._measuring = self._first_half(self.newest, address, address + 16, True)
        with self._ranks.batch():
            self._own_state.fill(0)
            for queue in self._measuring:
                queue(self.place.stream)
        self._table[...], state = self._table_there.get(), self._own_state.get()
        return Status(state.view(np.int32)[0]), float(state[2])

    def _combine(self, factors: Array, out: Array) -> None:
        outputs, count = factors.shape
        arguments = self._fields, self.place.bring(factors), count, outputs, out, out.strides[0] // out.itemsize
        launch(self._gpu, kernel("combine_basis", self.dtype), blocks_for(self.length), self.place.stream, *arguments)
