"""The product on the panel layout (panels.cu)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._backends.native.layouts.panel_layout import GROUP, MOST_SLOTS, PanelLayout
from plait._backends.native.products.runs import InRuns, longest_run
from plait._backends.shared.matrices.launches import bind
from plait._core.kernel import Run
from plait._kernels import kernel
from plait._problems.dense_results import MultiplyProblem, OperandLayouts
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for, lanes_for, pack
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

MOST_SLOT_BYTES = 32
_THREADS = 1024  # as in panels_layout.cuh
_SHARE_OF_SHARED_MEMORY = 0.85  # the rest is the cache through which x comes
_SWAP_BYTES = 8


def slot_bytes(layouts: OperandLayouts) -> int:
    return lanes_for(layouts.width) * sum_dtype(layouts.y_dtype).itemsize


def most_slots(gpu: Gpu, layouts: OperandLayouts) -> int:
    return min(int(gpu.most_shared_bytes * _SHARE_OF_SHARED_MEMORY) // slot_bytes(layouts), MOST_SLOTS)


class Panels(InRuns):
    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        place, layouts, values = problem.place, problem.layouts, problem.values
        self._gpu, self._layouts, self._conjugated = gpu, layouts, problem.conjugated
        self._order = problem.orientation.order
        with place.allocating("building the panel layout") as xp:
            self._layout = layout = PanelLayout(
                gpu, place.stream, problem.orientation.pattern, most_slots(gpu, layouts)
            )
            self._stored = xp.empty(layout.group_count * GROUP, values.dtype)
            arguments = pack(gpu, [*layout.entries, layout.group_count, values, self._order, self._stored])
            blocks = blocks_for(layout.group_count, BLOCK // WARP)
            self._pack = gpu.launcher(kernel("pack_panel_values", values.dtype), blocks, arguments)
            self._pack(place.stream)
            place.wait()
        self._expect(
            layouts, longest_run(layouts.width, layouts.x_dtype, sum_dtype(layouts.y_dtype), most_bytes=_SWAP_BYTES)
        )
        self.description = f"{layout.panel_count} panels of rows, each in the order of its columns"

    @property
    def workspace_bytes(self) -> int:
        return sum(each.nbytes for each in (self._layout, self._stored, self._order) if each is not None)

    def refresh(self, stream: int) -> None:
        self._pack(stream)

    def _bind(self, run: int) -> Run:
        layout, layouts, run = self._layout, self._layouts, max(run, 1)
        name = kernel(
            "panels", self._stored.dtype, layouts.x_dtype, layouts.y_dtype, run, lanes_for(layouts.width / run)
        )
        arrays = layout.panels, layout.groups, layout.codes, self._stored, layout.slot_starts
        matrix = *arrays, self._conjugated, layouts.width
        shared_bytes = layout.most_slots * slot_bytes(layouts)
        return bind(self._gpu, name, layout.panel_count, *matrix, threads=_THREADS, shared_bytes=shared_bytes)
