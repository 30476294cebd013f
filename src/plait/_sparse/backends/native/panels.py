"""The product on the panel layout (panels.cu)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._runtime.launch import BLOCK, WARP, blocks_for, lanes_for, pack
from plait._sparse.backends.native.panel_layout import GROUP, MOST_SLOTS, PanelLayout
from plait._sparse.backends.native.runs import InRuns, longest_run
from plait._sparse.dense_result.problem import Form, Problem
from plait._sparse.dtypes import sum_dtype
from plait._sparse.kernels import kernel
from plait._sparse.launches import Run, bind

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

MOST_SLOT_BYTES = 32
_THREADS = 1024  # as in panels_layout.cuh
_SHARE_OF_SHARED_MEMORY = 0.85  # the rest is the cache through which x comes
_SWAP_BYTES = 8


def slot_bytes(form: Form) -> int:
    return lanes_for(form.width) * sum_dtype(form.y_dtype).itemsize


def most_slots(gpu: Gpu, form: Form) -> int:
    return min(int(gpu.most_shared_bytes * _SHARE_OF_SHARED_MEMORY) // slot_bytes(form), MOST_SLOTS)


class Panels(InRuns):
    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        place, form, values = problem.place, problem.form, problem.values
        self._gpu, self._form, self._conjugated = gpu, form, problem.conjugated
        self._order = problem.orientation.order
        with place.working("building the panel layout") as xp:
            self._layout = layout = PanelLayout(gpu, place.stream, problem.orientation.pattern, most_slots(gpu, form))
            self._stored = xp.empty(layout.group_count * GROUP, values.dtype)
            arguments = pack(gpu, [*layout.entries, layout.group_count, values, self._order, self._stored])
            blocks = blocks_for(layout.group_count, BLOCK // WARP)
            self._pack = gpu.launcher(kernel("pack_panel_values", values.dtype), blocks, arguments)
            self._pack(place.stream)
            place.wait()
        self._expect(form, longest_run(form.width, form.x_dtype, sum_dtype(form.y_dtype), most_bytes=_SWAP_BYTES))
        self.description = f"{layout.panel_count} panels of rows, each in the order of its columns"

    @property
    def workspace_bytes(self) -> int:
        return sum(each.nbytes for each in (self._layout, self._stored, self._order) if each is not None)

    def refresh(self, stream: int) -> None:
        self._pack(stream)

    def _bind(self, run: int) -> Run:
        layout, form = self._layout, self._form
        name = kernel("panels", self._stored.dtype, form.x_dtype, form.y_dtype, run, lanes_for(form.width / run))
        matrix = layout.panels, layout.groups, layout.codes, self._stored, layout.slot_starts, self._conjugated
        block = {"threads": _THREADS, "shared_bytes": layout.most_slots * slot_bytes(form)}
        return bind(self._gpu, name, layout.panel_count, *matrix, form.width, **block)
