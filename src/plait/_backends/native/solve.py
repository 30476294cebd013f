"""The triangular solve of solve.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._backends.shared.matrices.launches import bind
from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import Strides
from plait._kernels import kernel
from plait._problems.dense_results import CsrKernel, SolveProblem
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, blocks_for, lanes_for, launch
from plait._runtime.numbers.scalars import Factor
from plait._runtime.numbers.sparse_types import sum_dtype


class Solve(CsrKernel):
    exclusive = True  # the tickets, and the buffer

    def __init__(self, problem: SolveProblem) -> None:
        gpu = problem.gpu
        self.csr = csr = problem.csr()
        place, layouts, pattern = problem.place, problem.layouts, csr.pattern
        rows, index = pattern.shape[0], pattern.indices.dtype

        def sweep(order: Array | None, width: int, lanes: int) -> tuple[int, list[Any]]:
            """Gives the number of blocks, and the fields of `Sweep` in solve.cu."""
            fields = [*pattern.csr, order, self._tickets, rows, width, lanes, problem.lower]
            return blocks_for(rows * width, BLOCK // lanes), fields

        # Where rows wait for each other, a lane for each entry shortens the wait.
        lanes = lanes_for(max(2 * (pattern.mean_row - 1), pattern.longest_row / 16))
        with place.allocating("ordering a triangle's rows") as xp:
            self._tickets, levels = xp.zeros(1, np.uint32), xp.full(rows, -1, index)
            blocks, fields = sweep(None, 1, lanes)
            launch(gpu, kernel("find_levels", index), blocks, place.stream, fields, levels)
            self._order = xp.argsort(levels, kind="stable").astype(index)
            level_count = int(levels.max()) + 1

        # Where a level fills the GPU, lanes that find no entry only take the room of other rows.
        room = gpu.resident_threads * level_count / (rows * layouts.width)
        lanes = min(lanes, lanes_for(max(room / 4, pattern.mean_row / (4 * layouts.width), pattern.longest_row / 256)))
        blocks, fields = sweep(self._order, layouts.width, lanes)
        # Later rows read the earlier ones, which must not have been rounded to a half.
        dtype = sum_dtype(layouts.y_dtype)
        self._unrounded: Staging | None = None
        if dtype != layouts.y_dtype:
            self._unrounded = Staging(place, problem.y_shape, layouts.y_dtype, dtype, None, is_result=True)
        name = kernel("solve_triangle", index, csr.values.dtype, layouts.x_dtype, dtype)
        self._solve = bind(gpu, name, blocks, fields, csr.values, problem.conjugated)
        self._start = bind(
            gpu, kernel("start_solve", dtype), blocks_for(rows * layouts.width), rows, layouts.width, self._tickets
        )
        self.description = f"{rows} rows in {level_count} levels, {lanes} lanes a row"

    @property
    def workspace_bytes(self) -> int:
        unrounded = self._unrounded.nbytes if self._unrounded else 0
        return int(self.csr.workspace_bytes + self._order.nbytes + self._tickets.nbytes + unrounded)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        unrounded, operands = self._unrounded, (addresses, strides)
        if unrounded:
            operands = (addresses[0], unrounded.buffer(stream)), (strides[0], unrounded.strides)
        self._start(*operands, 1.0, 0.0, stream)
        self._solve(*operands, alpha, 0.0, stream)
        if unrounded:
            unrounded.deliver(addresses[1], strides[1], 1.0, 0.0, stream)
