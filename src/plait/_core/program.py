"""Kernels over numbered buffers, which run one by one or as a CUDA graph. A program is a kernel itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

from plait._core.kernel import GpuKernel, Strides
from plait._errors import DeviceError
from plait._runtime.cuda.launch import Node
from plait._runtime.numbers.scalars import Factor

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_FEWEST_FOR_GRAPH = 2
_RUNS_BEFORE_GRAPH = 2


class Slot(NamedTuple):
    """A slot is a place in one of the buffers that a run brings. With no buffer, its offset is an address."""

    buffer: int | None
    offset: int = 0


def addresses_of(slots: Sequence[Slot], buffers: Sequence[int]) -> list[int]:
    return [offset if buffer is None else buffers[buffer] + offset for buffer, offset in slots]


class Launch:
    """A launch runs a kernel on slots: those of its inputs, and then that of its output."""

    __slots__ = ("after", "is_scaled", "kernel", "slots", "strides")

    def __init__(
        self,
        kernel: GpuKernel,
        slots: Sequence[Slot],
        strides: Sequence[Strides] = (),
        *,
        is_scaled: bool = False,
        scratch: Slot | None = None,
        after: Sequence[int] | None = None,
    ) -> None:
        """Only a launch that `is_scaled` takes the run's alpha and beta. The others get 1 and 0.

        `after` numbers the launches that a graph must finish first, if that is not just the one before.
        """
        assert scratch or not kernel.scratch_bytes
        self.kernel, self.strides, self.is_scaled, self.after = kernel, strides, is_scaled, after
        self.slots = (*slots, scratch) if scratch and kernel.scratch_bytes else slots


class Program(GpuKernel):
    """The addresses of a program's run are those of its buffers."""

    def __init__(
        self, gpu: Gpu, launches: Sequence[Launch], description: str = "", scratch_bytes: int = 0, *, replayed: int = 0
    ) -> None:
        """The first `replayed` launches, which must not be scaled, may run as a graph."""
        self.description, self.scratch_bytes = description, scratch_bytes
        self.has_nodes = all(launch.kernel.has_nodes for launch in launches)
        self._gpu, self._replayed = gpu, launches[:replayed]
        self._others = _spliced(launches[replayed:])
        self._all = _spliced(self._replayed) + self._others
        self._may_replay = replayed >= _FEWEST_FOR_GRAPH
        self._replay: _Replay | None = None
        self._runs = 0

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        for launch in self._others if self._may_replay and self._has_replayed(addresses, stream) else self._all:
            # This repeats `addresses_of`, since a call would show in the time of a small launch.
            own = [offset if buffer is None else addresses[buffer] + offset for buffer, offset in launch.slots]
            if launch.is_scaled:
                launch.kernel.run(own, launch.strides, alpha, beta, stream)
            else:
                launch.kernel.run(own, launch.strides, 1, 0, stream)

    def nodes(self, addresses: Sequence[int], alpha: Factor, beta: Factor) -> Iterator[Node]:
        for launch in self._all:
            scalars = (alpha, beta) if launch.is_scaled else (1, 0)
            yield from launch.kernel.nodes(addresses_of(launch.slots, addresses), *scalars)

    @property
    def has_graph(self) -> bool:
        return self._replay is not None

    def make_graph(self, buffers: Sequence[int], stream: int) -> None:
        if self._may_replay:
            # A library that cannot be captured may still run.
            with self._gpu.allocating(stream, "making a graph"), suppress(DeviceError):
                self._replay = _Replay(self._gpu, self._replayed, buffers)

    def drop_graph(self) -> None:
        self._replay = None

    def _has_replayed(self, buffers: Sequence[int], stream: int) -> bool:
        if stream and self._gpu.is_capturing(stream):
            return False
        if not self._replay:
            self._runs += 1
            # A capture can break other threads' waits, so only the making of a plan does one.
            if self._runs == _RUNS_BEFORE_GRAPH + 1 and all(each.kernel.has_nodes for each in self._replayed):
                self.make_graph(buffers, stream)
        return bool(self._replay and self._replay.run(buffers, stream))


def _spliced(launches: Sequence[Launch]) -> list[Launch]:
    """Replaces each launch of a program by that program's own, so that nesting costs nothing in a run."""
    found = []
    for outer in launches:
        if not isinstance(outer.kernel, Program):
            found.append(outer)
            continue
        for inner in outer.kernel._all:
            found.append(launch := copy(inner))
            launch.slots = [_within(outer.slots, slot) for slot in inner.slots]
            launch.is_scaled &= outer.is_scaled
    return found


def _within(buffers: Sequence[Slot], slot: Slot) -> Slot:
    if slot.buffer is None:
        return slot
    return Slot(buffers[slot.buffer].buffer, buffers[slot.buffer].offset + slot.offset)


class _Replay:
    """This graph replays launches. Those that have nodes follow their buffers to new addresses."""

    def __init__(self, gpu: Gpu, launches: Sequence[Launch], buffers: Sequence[int]) -> None:
        from plait._runtime.cuda.graphs import Graph

        self._graph, self._launches, self._buffers = Graph(gpu), launches, [*buffers]
        self._users: list[set[int]] = [set() for _ in buffers]
        for number, launch in enumerate(launches):
            after = range(number)[-1:] if launch.after is None else launch.after
            launch.kernel.add_to_graph(self._graph, after, addresses_of(launch.slots, buffers), launch.strides)
            for buffer, _ in launch.slots:
                if buffer is not None:
                    self._users[buffer].add(number)
        self._unused = [buffer for buffer, users in enumerate(self._users) if not users]
        self._graph.finish()

    def run(self, buffers: Sequence[int], stream: int) -> bool:
        """Launches the graph on these buffers, or gives False if a captured launch would have to change."""
        for buffer in self._unused:
            self._buffers[buffer] = buffers[buffer]
        if buffers != self._buffers:
            pairs = zip(self._users, buffers, self._buffers, strict=True)
            changed = set[int]().union(*(users for users, new, old in pairs if new != old))
            if not all(self._launches[number].kernel.has_nodes for number in changed):
                return False
            self._buffers = [-1] * len(buffers)  # in case it is interrupted
            for number in changed:
                launch = self._launches[number]
                self._graph.update(number, launch.kernel.nodes(addresses_of(launch.slots, buffers), 1, 0))
            self._buffers = [*buffers]
        self._graph.launch(stream)
        return True
