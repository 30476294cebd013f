"""Gives each stage of a schedule a kernel, and each intermediate its place in the workspace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._backends.for_contractions import NETWORK_BACKENDS, STEP_BACKENDS
from plait._core.choice import Choice, choose
from plait._core.kernel import GpuKernel, Strides
from plait._core.program import Launch, Slot
from plait._einsum.dense.layouts import Layout, packed_layout
from plait._einsum.parse.request import Request
from plait._einsum.schedule.arena import Need, arrange
from plait._einsum.schedule.report import StageReport
from plait._einsum.schedule.sliced import SlicedSchedule, intermediates_arena
from plait._einsum.schedule.stages import Stage
from plait._errors import DeviceError
from plait._problems.step import Mode, Step, rounded_up
from plait._runtime.numbers.halves import is_half

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu
    from plait._runtime.cuda.graphs import Graph

# A program's buffers are the operands, then these two.
RESULT, WORKSPACE = -2, -1
_POOL_BLOCK = 512  # to which CuPy and PyTorch round an allocation; aligning one may take another
_SPARE_FOR_BRANCHES = 64 << 20
_MOST_STAGES_IN_BRANCHES = 2000  # placing them takes quadratic time


class Chosen(GpuKernel):
    """This holds a stage's kernel. A library may refuse a step only as it runs, so it can fall back on plait's own."""

    def __init__(self, step: Step, kernel: GpuKernel, choice: Choice, may_fall_back: bool) -> None:
        self.step, self._first, self._kernel, self._choice = step, kernel, kernel, choice
        self.scratch_bytes = kernel.scratch_bytes
        self._may_fall_back = may_fall_back and not kernel.has_nodes
        # cuTENSOR may round a product of halves before it adds the old output, and so overflow.
        self._cannot_add = choice.backend == "cutensor" and step.inputs == 2 and is_half(step.dtype)

    @property
    def to_launch(self) -> GpuKernel:
        return self if self._may_fall_back or self._cannot_add else self._first

    @cached_property
    def _own(self) -> tuple[GpuKernel, Choice]:
        return choose(replace(self.step, room=0), STEP_BACKENDS, "native")

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        if self._kernel is self._first and not (beta and self._cannot_add):
            try:
                return self._first.run(addresses, strides, alpha, beta, stream)
            except DeviceError as error:
                if not self._may_fall_back:
                    raise
                failure = f"{self._choice.backend} {self._choice.name}: failed when it ran: {error}"
            self._kernel, choice = self._own
            self._choice = replace(choice, notes=(failure, *choice.notes))
        self._own[0].run(addresses[: len(self.step.tensors)], strides, alpha, beta, stream)

    def add_to_graph(
        self, graph: Graph, after: Sequence[int], addresses: Sequence[int], strides: Sequence[Strides]
    ) -> None:
        self._first.add_to_graph(graph, after, addresses, strides)  # a failure here need not be one outside a graph

    @property
    def report(self) -> StageReport:
        return StageReport(self._choice.backend, self._kernel.description, self._choice.notes)


class Lowered(NamedTuple):
    passes: dict[tuple[int, ...], list[Launch]]  # for each shape of slice
    stages: list[Chosen]  # for the commonest shape
    workspace_bytes: int


class _Placing(NamedTuple):
    offsets: Sequence[int]  # of the intermediates
    scratch: Sequence[int]  # of each stage's scratch memory
    after: Sequence[Sequence[int] | None]  # as in `Launch`
    nbytes: int


SecondsOf = Callable[[GpuKernel], float]
Timer = Callable[[Step, Sequence[Slot]], SecondsOf | None]


def modes_of(labels: Sequence[int], layouts: Sequence[Layout], extents: Sequence[int]) -> tuple[Mode, ...]:
    strides = [dict(layout.strides) for layout in layouts]
    return tuple(
        Mode(extents[label], tuple(each.get(label, 0) for each in strides)) for label in labels if extents[label] != 1
    )


class Lowering:
    """This class turns a schedule into launches. `layouts` are those of the operands and the result."""

    def __init__(
        self, gpu: Gpu, sliced_schedule: SlicedSchedule, layouts: Sequence[Layout], request: Request, limit: int
    ) -> None:
        self._gpu, self._sliced, self._backend, self._devices = gpu, sliced_schedule, request.backend, request.devices
        self._limit = (limit // _POOL_BLOCK - 2) * _POOL_BLOCK
        self._schedule = schedule = sliced_schedule.schedule
        self._intermediates = schedule.intermediates()
        self._places = {value: place for place, value in enumerate(self._intermediates)}
        self.arena = intermediates_arena(schedule, sliced_schedule.slicing.extents)
        self._given = {**dict(enumerate(layouts[:-1])), len(schedule.values) - 1: layouts[-1]}
        self._chosen: dict[tuple[Step, str], Chosen] = {}

    def run(self, timer: Timer | None) -> Lowered:
        """Chooses each stage's kernel for each shape of slice. It times only the commonest shape."""
        stages, slicing = self._schedule.stages, self._sliced.slicing
        chosen = {
            extents: [self._kernel(stage, extents, timer if extents == slicing.extents else None) for stage in stages]
            for extents in slicing.shapes()
        }
        scratch = max(each.scratch_bytes for kernels in chosen.values() for each in kernels)
        nbytes = rounded_up(self.arena.nbytes) + scratch if scratch else self.arena.nbytes
        count, commonest = len(stages), chosen[slicing.extents]
        placing = _Placing(self.arena.offsets, [rounded_up(self.arena.nbytes)] * count, [None] * count, nbytes)
        if slicing.count == 1 and 2 < count <= _MOST_STAGES_IN_BRANCHES:
            placing = self._spread_branches(commonest, nbytes) or placing
        # Slices add up in the stage before one that finishes their sum, so that one takes scalars too.
        first_scaled = count - 1 - (self._schedule.finishes and slicing.count > 1)

        def launch(at: int, kernel: Chosen) -> Launch:
            slots, scratch = self._slots(stages[at], placing.offsets), Slot(WORKSPACE, placing.scratch[at])
            return Launch(
                kernel.to_launch, slots, is_scaled=at >= first_scaled, scratch=scratch, after=placing.after[at]
            )

        passes = {extents: [*map(launch, range(count), kernels)] for extents, kernels in chosen.items()}
        return Lowered(passes, commonest, placing.nbytes)

    def _kernel(self, stage: Stage, extents: tuple[int, ...], timer: Timer | None) -> Chosen:
        layouts = [self._layout(value) for value in (*stage.inputs, stage.result)]
        modes = modes_of(self._schedule.labels_of(stage), layouts, extents)
        order = self._sliced.order
        path = order.path if self._backend in NETWORK_BACKENDS and order.is_given else None
        room = max(self._limit - rounded_up(self.arena.nbytes, _POOL_BLOCK), 0)
        step = Step(self._gpu, modes, tuple(layout.tensor for layout in layouts), room, path, self._devices)
        if (key := (step, backend := self._backend_for(stage, step))) not in self._chosen:
            own_timer = partial(timer, step, self._slots(stage, self.arena.offsets)) if timer else None
            self._chosen[key] = Chosen(step, *self._choose(step, backend, own_timer), backend == "auto")
        return self._chosen[key]

    def _backend_for(self, stage: Stage, step: Step) -> str:
        """Gives a stage's back end. Whichever the user names, plait's own kernels convert and scale."""
        schedule = self._schedule
        only_converts = step.tensors[0].dtype != step.dtype or (schedule.finishes and stage is schedule.stages[-1])
        is_network = self._backend in NETWORK_BACKENDS
        return (
            "native"
            if only_converts or schedule.network.is_empty or (is_network and step.inputs == 1)
            else self._backend
        )

    def _choose(
        self, step: Step, backend: str, timer: Callable[[], SecondsOf | None] | None
    ) -> tuple[GpuKernel, Choice]:
        if backend in NETWORK_BACKENDS:
            return choose(step, NETWORK_BACKENDS, backend)
        if backend not in ("auto", "native") and not step.has_reuse:  # plait runs it if the library declines
            return choose(step, {name: STEP_BACKENDS[name] for name in (backend, "native")}, "auto")
        return choose(step, STEP_BACKENDS, backend, seconds_of=timer() if timer else None)

    def _layout(self, value: int) -> Layout:
        if value not in self._given:
            term, dtype, _ = self._schedule.values[value]
            return packed_layout(term, self._sliced.slicing.extents, dtype)
        strides, tensor = self._given[value]
        slicing = self._sliced.slicing
        jumps = [
            stride * slicing.extents[label] * tensor.dtype.itemsize
            for label, stride in strides
            if label in slicing.counts
        ]
        return Layout(strides, tensor._replace(alignment=math.gcd(tensor.alignment, *jumps)))

    def _slots(self, stage: Stage, offsets: Sequence[int]) -> list[Slot]:
        last = len(self._schedule.values) - 1
        return [
            Slot(WORKSPACE, offsets[self._places[value]])
            if value in self._places
            else Slot(RESULT if value == last else value, 0)
            for value in (*stage.inputs, stage.result)
        ]

    def _spread_branches(self, kernels: Sequence[Chosen], nbytes: int) -> _Placing | None:
        """Gives independent steps memory of their own, so that a graph runs them side by side, if that costs little."""
        stages, extents = self._schedule.stages, self._sliced.slicing.extents
        first_made = stages[0].result
        makers = [[value - first_made for value in stage.inputs if value >= first_made] for stage in stages]
        ancestors: list[int] = []
        for own in makers:
            ancestors.append(sum(ancestors[maker] | 1 << maker for maker in own))  # subtrees share nothing
        needs = [
            Need(each.nbytes(extents), value - first_made, each.last) for value, each in self._intermediates.items()
        ]
        scratch = [Need(kernel.scratch_bytes, number, number) for number, kernel in enumerate(kernels)]
        spread = arrange([*needs, *scratch], ancestors)
        if spread.nbytes > min(self._limit, 2 * nbytes + _SPARE_FOR_BRANCHES):
            return None
        return _Placing(spread.offsets, spread.offsets[len(needs) :], makers, spread.nbytes)
