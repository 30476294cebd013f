"""Runs a contraction's programs: one for each shape of slice, or just one if it is not sliced."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from plait._core.kernel import GpuKernel
from plait._core.program import Program
from plait._core.progress import Progress, reporting
from plait._einsum.dense.gpu.lowering import Lowered
from plait._einsum.dense.layouts import Layout
from plait._einsum.schedule.report import StageReport
from plait._einsum.schedule.sliced import SlicedSchedule
from plait._runtime.numbers.scalars import Factor

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_LONG_SECONDS = 1.0  # a longer run waits between its slices, or Ctrl-C would leave most of them queued
_SECONDS_BETWEEN_WAITS = 0.05


class GpuSlices:
    """The programs' buffers are the operands, the result and the workspace."""

    def __init__(self, gpu: Gpu, sliced_schedule: SlicedSchedule, layouts: Sequence[Layout], lowered: Lowered) -> None:
        self.sliced_schedule, self.layouts, self.workspace_bytes = sliced_schedule, layouts, lowered.workspace_bytes
        self._gpu, self._stages, self._is_sliced = gpu, lowered.stages, sliced_schedule.slicing.count > 1
        self.lock = threading.RLock()  # a launch rewrites its kernel's arguments
        launches, finishes = lowered.passes[sliced_schedule.slicing.extents], sliced_schedule.schedule.finishes
        # The scalars and the result's address change with each call, so the steps that take them stay out of a graph.
        self.whole = Program(gpu, launches, replayed=0 if self._is_sliced else len(launches) - 1 - finishes)
        # If a last stage finishes the sum of the slices, it is a program of its own.
        self._passes = {
            extents: (Program(gpu, own[:-1]), Program(gpu, own[-1:])) if finishes else (Program(gpu, own), None)
            for extents, own in lowered.passes.items()
            if self._is_sliced
        }
        # Calling such a kernel itself spares some Python, which sets the time of a small contraction.
        self.lone_kernel: GpuKernel | None = None
        is_alone = len(launches) == 1 and not (self.workspace_bytes or self._is_sliced) and self.whole.has_nodes
        takes_all = [slot.buffer for slot in launches[0].slots[:-1]] == [*range(len(layouts) - 1)]
        if is_alone and takes_all and not sliced_schedule.schedule.network.is_empty:
            self.lone_kernel = launches[0].kernel

    @property
    def reports(self) -> list[StageReport]:
        return [stage.report for stage in self._stages]

    @property
    def least_seconds(self) -> list[float]:
        """Gives the least time of each stage, on one slice."""
        return [stage.step.least_seconds for stage in self._stages]

    def run(
        self, buffers: list[int], alpha: Factor, beta: Factor, stream: int, capturing: bool, progress: Progress
    ) -> None:
        with self.lock:
            if self._is_sliced:
                self._run_slices(buffers, alpha, beta, stream, capturing, progress)
            else:
                self.whole.run(buffers, (), alpha, beta, stream)

    def _run_slices(
        self, buffers: list[int], alpha: Factor, beta: Factor, stream: int, capturing: bool, progress: Progress
    ) -> None:
        slicing = self.sliced_schedule.slicing
        jumps = [
            (place, label, stride * layout.tensor.dtype.itemsize)
            for place, layout in enumerate(self.layouts)
            for label, stride in layout.strides
            if label in slicing.counts
        ]
        waits = not capturing and (bool(progress) or self.sliced_schedule.seconds > _LONG_SECONDS)
        between_waits, start = 1, time.perf_counter()
        with reporting(progress, "contracting slices") as report:
            for done, piece in enumerate(slicing, 1):
                moved, (terms, finish) = [*buffers], self._passes[piece.extents]
                for place, label, jump in jumps:
                    moved[place] += piece.starts[label] * jump
                if not finish:
                    terms.run(moved, (), alpha, beta if piece.is_first else 1, stream)
                else:
                    terms.run(moved, (), 1, int(not piece.is_first), stream)
                    if piece.is_last:
                        finish.run(moved, (), alpha, beta, stream)
                if waits and (done % between_waits == 0 or done == slicing.count):
                    self._gpu.wait(stream)
                    between_waits = max(int(_SECONDS_BETWEEN_WAITS * done / (time.perf_counter() - start)), 1)
                    report(done, slicing.count)
