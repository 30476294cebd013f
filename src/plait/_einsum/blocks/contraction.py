"""A contraction of block tensors with its kernels, and how a call brings its arrays to them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from plait._core.cost_model import machine_for
from plait._core.progress import Progress, reporting
from plait._einsum.blocks.order import Order, order_for
from plait._einsum.blocks.request import Request
from plait._einsum.blocks.slices import Schedule, schedule_for
from plait._einsum.blocks.steps import GpuSlice, HostSlice, Timer, working
from plait._einsum.blocks.views import blocks_of
from plait._einsum.dense.gpu.workspace import HeldWorkspace, Shortage, with_borrowed
from plait._einsum.parse.request import limit_for, pool_framework_of
from plait._einsum.schedule.report import summary
from plait._errors import OutOfMemoryError
from plait._problems.block_step import Blocks
from plait._runtime.arrays import Array, Dense, StreamFramework
from plait._runtime.memory import fits_on_host, format_bytes
from plait._runtime.numbers.scalars import Factor, on_device
from plait._runtime.places import Place

UNPLANNED = "a contraction of block tensors with no plan"
_COPYING = "a contraction of block tensors without out=, or on arrays that overlap, have gaps or lie elsewhere,"


def leaves_of(request: Request) -> list[Blocks]:
    formula, units = request.formula, request.formula.units
    kinds = zip(formula.operands, request.dtypes, request.conjugates, strict=True)
    return [blocks_of(formula, factor, units, dtype, conjugate) for factor, dtype, conjugate in kinds]


def order_of(request: Request, leaves: Sequence[Blocks], constants: Any = (), progress: Progress = False) -> Order:
    machine = machine_for(request.device, request.types.operands)
    return order_for(request.formula, leaves, machine, request.optimize, constants, progress, request.deterministic)


class Contraction:
    """A plan's contraction holds its workspace. One that serves single calls borrows it, and enters no graph."""

    def __init__(
        self,
        request: Request,
        place: Place,
        model: Dense,
        order: Order | None = None,
        progress: Progress = False,
        *,
        is_planned: bool = False,
        workspace: HeldWorkspace | None = None,
        examples: Sequence[Array] = (),
    ) -> None:
        """A plan on a GPU passes its `workspace`, and to tune, contiguous `examples`. It then waits for the tables."""
        leaves, self._is_planned = leaves_of(request), is_planned
        order = order or order_of(request, leaves, progress=progress)
        self.request, self._source, self._dtype = request, order.source, request.types.result
        pool = None if self._is_planned else pool_framework_of(model)
        free = partial(limit_for, request.device, request.deterministic, pool)
        schedule = schedule_for(request, place, leaves, order.path, lambda beside: free(beside).nbytes)
        self.layout, self.shape, self._labels = schedule.layout, schedule.shape, schedule.labels
        self.result_bytes = math.prod(self.shape) * self._dtype.itemsize
        self._slices: Sequence[Any] = self._slices_for(schedule, place, examples)
        self.nbytes: int = max((each.nbytes for each in self._slices), default=0)
        self.table_bytes: int = sum(kernel.workspace_bytes for each in self._slices for kernel in each.kernels)
        self._workspace = HeldWorkspace(place, [self._slices]) if place.gpu and not workspace else workspace
        if workspace:
            workspace.hold(self._slices)
            workspace.run(self.nbytes, place.stream, False, lambda _: None)  # so that no later call allocates
        if is_planned:
            self.backend, self.explanation = self._report(schedule)

    def _slices_for(self, schedule: Schedule, place: Place, examples: Sequence[Array]) -> Sequence[Any]:
        backend, count, slices = self.request.backend, len(self.request.dtypes), schedule.slices
        if not place.gpu:
            return [HostSlice(each, backend) for each in slices]
        timer = None
        if examples and len(slices) == 1:
            with suppress(OutOfMemoryError):  # with no room for a second result, the rules choose
                timer = Timer(place, [*map(place.gpu.address, examples)], self.result_bytes, slices[0].arena.nbytes)
        return [GpuSlice(each, backend, place, count, timer, self._is_planned and len(slices) == 1) for each in slices]

    def _report(self, schedule: Schedule) -> tuple[str, list[str]]:
        """Gives the back end with the most flops, and what `explain` says of the steps, as the first slice has them."""
        network, flops, lines = self.request.formula.network, defaultdict[str, float](float), []
        for stages, own in zip((each.stages for each in schedule.slices), self._slices, strict=True):
            steps = zip((stage.step for stage in working(stages)), own.kernels, own.choices, strict=True)
            for number, (step, kernel, choice) in enumerate(steps, 1):
                flops[choice.backend] += step.flops
                if own is self._slices[0]:
                    is_scaling = not step.terms.any()
                    text = (
                        "beta * out"
                        if is_scaling
                        else network.formula([x.labels for x in step.inputs], step.output.labels)
                    )
                    work = f"{len(step.factors[0])} products for {len(step.outputs)} blocks; {step.flops:.3g} flops"
                    lines.append(f"  {number}. {text}: {choice.backend} {kernel.description}; {work}")
                    lines += (f"       {note}" for note in choice.notes)
        names = ", ".join(network.names[label] for label in self._labels)
        slices = f"{len(self._slices)}, along {names}" if names else "none"
        main = max(flops, key=flops.__getitem__, default="native" if self._workspace else "numpy")
        return main, [*summary(self._source, sum(flops.values()), self.nbytes, slices), *lines]

    def run(
        self,
        operands: Sequence[Dense],
        out: Dense | None,
        model: Dense,
        alpha: Factor,
        beta: Factor,
        stream: int | None,
        allocator: Any = None,
        progress: Progress = False,
    ) -> Any:
        """Gives the result's array: that of `out`, or a new one of the kind of `model`."""
        scalars = [*on_device(alpha=alpha, beta=beta).values()]
        place = Place.on(self.request.device, model, *operands, out, *scalars, stream=stream, allocator=allocator)
        if out:
            out.framework.prepare_to_write(out)
        if not place.gpu or not _are_direct(place, operands, out, model, scalars):
            with place.allocating(_COPYING if place.gpu else self.request.formula.title):
                return self._run_on_copies(place, operands, out, model, alpha, beta, progress)
        framework = (out or model).framework
        assert isinstance(framework, StreamFramework)
        with place.gpu.made_current(), place.in_order():
            result, address = (out.source, out.address) if out else self._new_result(place, framework)
            self._queue(place, [*(each.address for each in operands), address], framework, alpha, beta, progress)
        return result

    def _new_result(self, place: Place, framework: StreamFramework) -> tuple[Any, int]:
        assert place.gpu
        if place.stream:
            place.gpu.refuse_capture(place.stream, _COPYING)
        try:
            return framework.empty(place.gpu, self.shape, self._dtype, place.stream)
        except MemoryError as error:
            raise place.gpu.out_of_memory(f"the result of {self.request.formula.title}", error) from None

    def _run_on_copies(
        self,
        place: Place,
        operands: Sequence[Dense],
        out: Dense | None,
        model: Dense,
        alpha: Any,
        beta: Any,
        progress: Progress,
    ) -> Any:
        """Copies whichever arrays the kernels cannot use where they lie."""
        arrays = [place.xp.ascontiguousarray(place.fetch(each)) for each in operands]
        own = None if place.gpu or not out or out.framework.reads_a_copy(out) else place.fetch(out)
        if own is not None and own.flags.c_contiguous and not any(np.may_share_memory(own, each) for each in arrays):
            result = own
        else:
            place.require_memory(self.result_bytes, f"the result of {self.request.formula.title}")
            result = place.result(self.shape, self._dtype)
            if out and beta:
                result[...] = place.fetch(out)
        if place.gpu:
            self._queue(place, [*map(place.gpu.address, (*arrays, result))], None, alpha, beta, progress)
        else:
            if not fits_on_host(self.nbytes):
                raise Shortage(f"{self.request.formula.title} has no room for {format_bytes(self.nbytes)} of workspace")
            flat, workspace = [each.reshape(-1) for each in (*arrays, result)], np.empty(self.nbytes, np.uint8)
            for each in self._each_slice(place, progress):
                each.run(flat, workspace, alpha, beta)
        for dense in operands:
            place.finish_reading(dense)
        return out.source if out and result is own else place.deliver(result, model, out)

    def _queue(
        self,
        place: Place,
        addresses: list[int],
        framework: StreamFramework | None,
        alpha: Factor,
        beta: Factor,
        progress: Progress,
    ) -> None:
        gpu, stream = place.gpu, place.stream
        assert gpu and self._workspace
        capturing = bool(stream) and gpu.is_capturing(stream)

        def queue(workspace: int) -> None:
            for each in self._each_slice(place, not capturing and progress):
                each.program.run([*addresses, workspace], (), alpha, beta, stream)

        if self._is_planned:
            return self._workspace.run(self.nbytes, stream, capturing, queue)
        if capturing:
            gpu.refuse_capture(stream, UNPLANNED)
        self._workspace.run(0, stream, False, lambda _: with_borrowed(place, framework, self.nbytes, queue))

    def _each_slice(self, place: Place, progress: Progress) -> Iterator[Any]:
        if not progress or len(self._slices) < 2:
            yield from self._slices
            return
        with reporting(progress, "contracting slices") as report:
            for done, each in enumerate(self._slices, 1):
                yield each
                place.wait()
                report(done, len(self._slices))


def _are_direct(
    place: Place, operands: Sequence[Dense], out: Dense | None, model: Dense, scalars: Sequence[Dense]
) -> bool:
    """Says whether the GPU's kernels can use all the arrays where they lie."""
    device = place.device
    if not out and not (model.device == device and model.is_stream_ordered):
        return False
    ends = []
    for dense in (*operands, *scalars, *([out] if out else ())):
        nbytes = dense.dtype.itemsize
        if not (dense.address and dense.device == device and dense.is_stream_ordered):
            return False
        for extent, stride in zip(dense.shape[::-1], dense.strides[::-1], strict=True):
            if stride != nbytes and extent != 1:
                return False
            nbytes *= extent
        ends.append(dense.address + nbytes)
    others = zip((*operands, *scalars), ends, strict=False)
    return not out or all(end <= out.address or ends[-1] <= dense.address for dense, end in others)
