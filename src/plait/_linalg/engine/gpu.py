"""Runs a recording on a GPU. The scalars stay there, and a batch of iterations is one launch of a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._kernels import kernel
from plait._linalg.engine.cuda_source import ONLY_COPIES_STATE, Launch, compiled
from plait._linalg.engine.machine import LONGEST_BATCH, Machine
from plait._linalg.engine.operator import Apply, Ranks
from plait._linalg.engine.passes import MOST_ARRAYS
from plait._linalg.engine.recording import Recording, Scalar, Status
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import WARP, blocks_for, pack
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.graphs import Graph

Queue = Callable[[Any], object]  # takes a stream or a `Chain`

_BLOCKS_A_MULTIPROCESSOR = 4  # as in passes.cu
_SLOT = 16  # bytes
_LAUNCH_SECONDS = 2e-6  # in a graph
_BODY_SECONDS = 4e-4  # of a loop: long beside the time of its test, and short enough to run once in vain
_MOST_UNROLLED = 6
_FEWEST_FOR_A_GRAPH = 3  # iterations


def sum_over_ranks(ranks: Ranks, sums: Array, stream: int) -> None:
    """Makes each row of partial sums add up to the total of all ranks."""
    own = sums.get()
    with np.errstate(all="ignore"):
        own[:, 0], own[:, 1:] = ranks.total(own.sum(axis=1)), 0
    sums.set(own)


class GpuMachine(Machine):
    def __init__(self, recording: Recording, place: Place, ranks: Ranks) -> None:
        assert place.gpu
        self._gpu, self._compiled = place.gpu, compiled(recording)
        super().__init__(recording, place, ranks)
        most_blocks = _BLOCKS_A_MULTIPROCESSOR * place.gpu.multiprocessors - 1
        self._workers = max(min(blocks_for(max(recording.lengths)), most_blocks), 1)
        wide = np.promote_types(recording.dtype, float)
        self._sums = place.xp.empty((2, max(self._compiled.most_dots, 1), self._workers), wide)
        # The two copies of the state, and then a batch's residuals.
        self._state_bytes = _SLOT * (1 + len(self._compiled.slots))
        self._memory = place.xp.empty(2 * self._state_bytes + 8 * (LONGEST_BATCH + 1), np.uint8)
        self._state = np.zeros(self._state_bytes, np.uint8)
        self._control, self._scalars = self._state[:_SLOT].view(np.int32), self._state[_SLOT:].view(np.complex128)
        self._mark: Hashable = None
        self._queues: dict[tuple[str, int], tuple[list[Queue], int]] = {}
        self._graphs: dict[str, tuple[Graph, int]] = {}
        self._fits_a_graph = False

    def _is_stored(self, vector: int) -> bool:
        return vector in self._compiled.stored

    def __getitem__(self, variable: Scalar) -> Any:
        value = complex(self._scalars[self._compiled.slots[variable.name]])
        return value if variable.is_complex else value.real

    def _set(self, name: str, value: complex) -> None:
        self._scalars[self._compiled.slots[name]] = value

    def _run(self, section: str, count: int, applies: list[Apply], mark: Hashable) -> tuple[Status, list[float]]:
        if mark != self._mark:
            self._bind(applies, mark)
        self._control[:3] = Status.RUNNING, 0, count
        self._memory[: self._state_bytes].set(self._state)
        stream, side = self.place.stream, 0
        try:
            if self._fits_a_graph and count >= _FEWEST_FOR_A_GRAPH:
                graph, iterations = self._graphs.get(section) or self._graphs.setdefault(section, self._graph(section))
                for _ in range(blocks_for(count, iterations)):
                    graph.launch(stream)
            else:
                side = self._queue(section, max(count, 1), stream)
        finally:
            memory = self._memory[: 2 * self._state_bytes + 8 * count].get()
        self._state[:] = memory[side * self._state_bytes :][: self._state_bytes]
        return Status(self._control[0]), memory[2 * self._state_bytes :].view(float)[: self._control[1]].tolist()

    def _bind(self, applies: list[Apply], mark: Hashable) -> None:
        self._queues, self._graphs, self._applies = {}, {}, applies
        sources = self.recording.sources
        for operator in self.recording.operators:
            if numbers := [number for number, source in enumerate(sources) if source is operator]:
                self._arrays[numbers[0] : numbers[-1] + 1] = operator.arrays()
        self._fits_a_graph = not self._ranks.are_several and all(each.fits_a_graph for each in self.recording.operators)
        self.stops_at_once, self._mark = self._fits_a_graph and _graphs().has_while_nodes(), mark

    def _queue(self, section: str, times: int, stream: Any) -> int:
        """Gives the copy of the state that is then the current one."""
        side = 0
        for _ in range(times):
            key = section, side
            queues, side = self._queues.get(key) or self._queues.setdefault(key, self._queues_of(*key))
            for queue in queues:
                queue(stream)
        return side

    def _queues_of(self, section: str, side: int) -> tuple[list[Queue], int]:
        queues: list[Queue] = []
        is_backwards = False
        for step in self._compiled.sections[section]:
            if isinstance(step, Launch):
                queues.append(self._pass(step, side, is_backwards))
                side, is_backwards = 1 - side, not is_backwards
                if step.dots and self._ranks.are_several:
                    queues.append(partial(sum_over_ranks, self._ranks, self._sums[side, : step.dots]))
            elif step.kind == "apply":
                x, y = self._arrays[step.vectors[0]], self._arrays[step.vector]
                queues.append(partial(self._applies[step.number], x, y))
                is_backwards = True
            else:
                assert self.recording.basis
                w, control, residuals = self._arrays[step.vectors[0]], self._address(side), self._address(2)
                queues += self.recording.basis.queues(w, control, residuals)
        return queues, side

    def _address(self, side: int) -> int:
        return self._gpu.address(self._memory) + side * self._state_bytes

    def _pass(self, step: Launch, side: int, is_backwards: bool) -> Queue:
        arrays = [self._arrays[number] for number in step.arrays]
        length = 0 if step.extent is None else self.recording.lengths[step.extent]
        sums = [self._gpu.address(self._sums) + each * self._sums.nbytes // 2 for each in (side, 1 - side)]
        state = self._address(side), self._address(1 - side), *sums, self._address(2), len(self._scalars)
        fields = [*state, self._workers, length, is_backwards, step.number, *arrays, *[0] * (MOST_ARRAYS - len(arrays))]
        return self._gpu.launcher(
            self._compiled.kernel, 1 + self._workers * bool(arrays), pack(self._gpu, [fields]), waits_itself=True
        )

    def _graph(self, section: str) -> tuple[Graph, int]:
        """Gives a graph, and the most iterations that one launch of it does."""
        graph, loops = _graphs().Graph(self._gpu), self.stops_at_once
        chain, condition = graph.while_loop() if loops else (graph.chain(), 0)
        vector_bytes = max(self.recording.lengths) * self.recording.dtype.itemsize
        more = sum(self.recording.operators[number].passes - 1 for number in self._calls[section])
        passes = len(self._compiled.sections[section]) + more
        seconds = passes * (_LAUNCH_SECONDS + 4 * vector_bytes / self._gpu.bytes_a_second)
        unrolled = min(max(int(_BODY_SECONDS / seconds), 1), _MOST_UNROLLED)
        if self._queue(section, unrolled, chain):
            self._pass(Launch(ONLY_COPIES_STATE, [], None, 0), 1, False)(chain)
        if loops:
            arguments = pack(self._gpu, [self._address(0), condition])
            self._gpu.launcher(kernel("end_loop_if_stopped"), 1, arguments, threads=WARP, waits_itself=True)(chain)
        graph.finish()
        return graph, LONGEST_BATCH if loops else unrolled


def _graphs() -> Any:
    from plait._runtime.cuda import graphs  # it imports CUDA's bindings

    return graphs
