"""Times the candidates for each step on the example operands. It never writes to the user's `out`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from plait._core.cost_model import LIBRARY_PENALTY_SECONDS
from plait._core.kernel import GpuKernel
from plait._core.program import Slot, addresses_of
from plait._core.timing import batch_seconds
from plait._einsum.dense.gpu.lowering import RESULT
from plait._einsum.dense.gpu.workspace import allocate
from plait._errors import DeviceError, OutOfMemoryError
from plait._problems.step import OUTPUT, Step
from plait._runtime.arrays import StreamFramework
from plait._runtime.places import Place

_SHORT_SECONDS = 2e-4  # below this, the host's time would hide the GPU's, so a graph of several runs is timed
_LONG_SECONDS = 5e-3
_BATCH_SECONDS = 2e-3  # so that the start of a batch, which takes longer for a library, counts for little
_RUNS_IN_GRAPH = 10
_HOPELESS = 3  # times the best so far. A library can take hundreds of times as long, so that is not timed again.
_RUNS_OF_ALL, _BUILDING_SECONDS = 80, 0.01  # of a step's candidates; the former in runs of the fastest


def tuning_seconds(least_seconds: Sequence[float]) -> float:
    """Estimates the time of tuning steps that each take at least so long, once their kernels are compiled."""
    timed = (max(min(_RUNS_IN_GRAPH * seconds, _BATCH_SECONDS / 2), seconds) for seconds in least_seconds)
    return sum(_BUILDING_SECONDS + _RUNS_OF_ALL * seconds for seconds in timed)


class Tuner:
    def __init__(
        self, place: Place, operands: Sequence[int], workspace_bytes: int, framework: StreamFramework | None
    ) -> None:
        """A loop of single calls passes the `framework` that gives its memory. Unlike a plan, it captures nothing."""
        self._place, self._operands, self._framework = place, operands, framework
        self._workspace, self._workspace_memory = allocate(place, workspace_bytes, framework)
        self._scratch, self._scratch_memory, self._scratch_bytes = 0, None, 0
        self._best_seconds = math.inf  # of one run with its wait, among the candidates for the latest step

    def timer(self, step: Step, slots: Sequence[Slot]) -> Callable[[GpuKernel], float] | None:
        """Gives a function that times a kernel, or None, to choose by rule, if no stand-in result can be made."""
        result, memory = 0, None
        if slots[OUTPUT].buffer == RESULT:
            nbytes = (step.span_of(OUTPUT) + 1) * step.dtype.itemsize
            if nbytes > step.room or any(mode.strides[OUTPUT] < 0 for mode in step.modes):
                return None
            try:
                result, memory = allocate(replace(self._place, allocator=None), nbytes, self._framework)
            except OutOfMemoryError:
                return None
        self._best_seconds = math.inf
        return partial(self._seconds, addresses_of(slots, [*self._operands, result, self._workspace]), memory)

    def _seconds(self, addresses: Sequence[int], result_memory: Any, kernel: GpuKernel) -> float:
        """Measures the seconds of one run of `kernel`. `result_memory` is passed only to keep it alive."""
        from plait._runtime.cuda.graphs import Graph

        place = self._place
        assert place.gpu
        if kernel.scratch_bytes > self._scratch_bytes:
            self._scratch_memory, self._scratch_bytes = None, 0
            self._scratch, self._scratch_memory = allocate(place, kernel.scratch_bytes, self._framework)
            self._scratch_bytes = kernel.scratch_bytes
        addresses = [*addresses, self._scratch] if kernel.scratch_bytes else addresses
        call, runs = partial(kernel.run, addresses, (), 1, 0, place.stream), 1
        batch_seconds(call, place.wait, 1)
        seconds = batch_seconds(call, place.wait, 1)
        self._best_seconds = min(self._best_seconds, seconds)
        if seconds > max(_HOPELESS * self._best_seconds, _SHORT_SECONDS):
            return seconds
        calls = min(max(round(_BATCH_SECONDS / seconds), 2), 2 * _RUNS_IN_GRAPH)
        if seconds < _SHORT_SECONDS and (kernel.has_nodes or not self._framework):
            graph = Graph(place.gpu)
            with suppress(DeviceError):  # a library's call that allocates enters no graph, and is timed as it is
                for run in range(_RUNS_IN_GRAPH):
                    kernel.add_to_graph(graph, [run - 1] if run else [], addresses, ())
                graph.finish()
                call, calls, runs, seconds = partial(graph.launch, place.stream), 2, _RUNS_IN_GRAPH, math.inf
        for _ in range(1 if _LONG_SECONDS < seconds < math.inf else 3):
            seconds = min(seconds, batch_seconds(call, place.wait, calls) / runs)
        return seconds + LIBRARY_PENALTY_SECONDS * (not kernel.has_nodes)
