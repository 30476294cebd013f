"""The product in sweeps over X (sweeps.cu), one stripe of its columns after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._backends.native.layouts.padded_rows import PaddedRows
from plait._backends.native.layouts.sweep_layout import SLOT_BYTES, THREADS, SweepLayout
from plait._backends.shared.matrices.launches import bind
from plait._core.kernel import GpuKernel, Run, Strides
from plait._kernels import kernel
from plait._problems.dense_results import MultiplyProblem, OperandLayouts
from plait._problems.layouts import LONGEST_STRIDE
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.cuda.launch import WARP, blocks_for, lanes_for, pack
from plait._runtime.numbers.scalars import Factor
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_MOST_LANES = 8


def lanes_of(layouts: OperandLayouts) -> int:
    return lanes_for(min(layouts.width * sum_dtype(layouts.y_dtype).itemsize / ALIGNMENT, _MOST_LANES))


class Sweeps(GpuKernel):
    exclusive = True  # the sums of pieces, and the copy of a stripe

    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        """X must be of the result's type."""
        place, layouts, values, pattern = problem.place, problem.layouts, problem.values, problem.orientation.pattern
        self._gpu, self._problem, self._lanes = gpu, problem, lanes_of(layouts)
        self._run = ALIGNMENT // sum_dtype(layouts.y_dtype).itemsize
        self._stripe = self._lanes * self._run
        with place.allocating("building the layout for sweeps") as xp:
            self._layout = layout = SweepLayout(gpu, pattern, self._lanes)
            self._stored = xp.empty(len(layout.codes), values.dtype)
            self._sums = xp.empty(layout.sum_count * self._lanes * ALIGNMENT, np.uint8)
            source = pattern.indices, values, problem.orientation.order
            arguments = pack(gpu, [layout.fields, layout.groups_a_block, *source, self._stored])
            self._pack = gpu.launcher(kernel("pack_sweeps", values.dtype), blocks_for(layout.groups), arguments)
            self._pack(place.stream)
            self._copy: PaddedRows | None = None
            self._launches = {width: self._bind(width) for width in {*map(self._width_from, self._firsts)}}
            if not self._can_read(0, layouts.x_layout):
                self._make_copy()
            place.wait()
        self.description = f"{layout.sweeps} sweeps over each stripe of {self._stripe} columns of X"
        self.description += ", on a copy" * bool(self._copy)

    @property
    def workspace_bytes(self) -> int:
        held = self._layout, self._stored, self._sums, self._copy, self._problem.orientation
        return sum(each.nbytes for each in held if each is not None)

    def refresh(self, stream: int) -> None:
        self._pack(stream)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        (x, y), (x_strides, y_strides) = addresses, strides
        copy = None if self._can_read(x, x_strides) else self._copy_for(stream)
        for first in self._firsts:
            width, source = self._width_from(first), x + first * x_strides[1]
            if copy:
                self._fillings[width].run((source, copy.address), (x_strides, copy.strides), 1.0, 0.0, stream)
            operands = copy.address if copy else source, y + first * y_strides[1]
            for launch in self._launches[width]:
                launch(operands, (copy.strides if copy else x_strides, y_strides), alpha, beta, stream)

    @property
    def _firsts(self) -> range:
        return range(0, self._problem.layouts.width, self._stripe)

    def _width_from(self, first: int) -> int:
        return min(self._problem.layouts.width - first, self._stripe)

    def _can_read(self, address: int, strides: Strides | None) -> bool:
        """A stripe that straddles cache lines would cost more than its copy does."""
        layouts, (down, across) = self._problem.layouts, strides or (0, 0)
        is_aligned = not address % ALIGNMENT and not down % (self._stripe * across or 1) and abs(down) < LONGEST_STRIDE
        return across == layouts.x_dtype.itemsize and is_aligned and not layouts.width % self._run

    def _copy_for(self, stream: int) -> PaddedRows | None:
        if not self._copy:
            doing = "a call whose operands are not of the planned kind"
            with self._gpu.allocating(stream, doing, self._problem.place.allocator):
                self._make_copy()
        return self._copy

    def _make_copy(self) -> None:
        row_bytes = max(self._stripe * self._problem.layouts.x_dtype.itemsize, ALIGNMENT)
        copy = PaddedRows(self._gpu, self._problem, row_bytes)
        self._fillings = {width: copy.filling(width) for width in self._launches}
        self._copy = copy

    def _bind(self, width: int) -> list[Run]:
        gpu, layout, dtype, blocks = self._gpu, self._layout, self._problem.layouts.y_dtype, self._gpu.multiprocessors
        name = kernel("sweep", self._stored.dtype, dtype, self._lanes)
        matrix = layout.fields, self._stored, self._problem.conjugated
        block: dict[str, Any] = {"threads": THREADS, "shared_bytes": layout.slots * SLOT_BYTES}
        launches = [
            bind(gpu, name, blocks, *matrix, sweep * blocks, width, self._sums, **block)
            for sweep in range(layout.sweeps)
        ]
        if count := len(layout.other_rows):
            split = len(layout.first_sums) - 1
            name, threads = kernel("finish_sweeps", dtype, self._lanes), split * WARP + (count - split) * self._lanes
            rows = layout.other_rows, count, split, layout.first_sums
            launches.append(bind(gpu, name, blocks_for(threads), *rows, width, self._sums))
        return launches
