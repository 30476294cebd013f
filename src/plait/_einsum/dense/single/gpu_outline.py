"""An outline on a GPU. Each step is one product of cuBLAS with its copies, or one launch of strided.cu."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from plait._backends.cublas.resizable import lost_seconds, resizable_gemm
from plait._backends.shared.contractions.copies import copy_step, if_beta, packed, scales_when_emptied
from plait._backends.shared.contractions.strided import MOST_MODES, Strided, modes_for
from plait._core.cost_model import CALL_SECONDS, COPYING_SHARE, SHORTEST_LIBRARY_SECONDS
from plait._core.progress import Progress
from plait._einsum.dense.contraction import Route
from plait._einsum.dense.gpu.contraction import GpuContraction
from plait._einsum.dense.gpu.lowering import modes_of
from plait._einsum.dense.gpu.workspace import BYTE
from plait._einsum.dense.layouts import Layout, packed_layout
from plait._einsum.dense.single.outline import Outline
from plait._einsum.dense.single.shapes import Shapes
from plait._einsum.schedule.sliced import NO_LIMIT, for_gpu
from plait._einsum.schedule.stages import Schedule
from plait._errors import DeviceError
from plait._problems.network import UNIT
from plait._problems.sizes import Picker, picker
from plait._problems.step import SCRATCH_ALIGNMENT, Step, volume
from plait._runtime.arrays import StreamFramework
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import Factor

# Up to these, one launch of strided.cu is quicker than cuBLAS with copies. Beyond the third, it is too slow to take.
_FEW_PRODUCTS, _FEW_TERMS, _MOST_TERMS = 1 << 21, 1 << 9, 1 << 13
_MOST_LOST, _LEAST_SAVED = 0.3, 0.25  # shares of a call's time
_SHARE_OF_MEMORY = 1 / 64  # for the workspace, in which no space is reused
_MOST_ELEMENTS = 2**31 - 2**20


class TooManyModes(Exception):
    """A tensor has more modes than strided.cu takes."""


class _Launch(NamedTuple):
    run: Callable[..., None]  # as a kernel's, with the call's sizes for its strides
    pick: Picker  # its addresses, from those of the operands, the result and the workspace's buffers
    is_scaled: bool


class _Stage(NamedTuple):
    small: list[_Launch]
    large: list[_Launch]  # empty if only a route of its own can take a large call
    products: int  # its place among the sizes
    most_products: float  # of a small call
    terms: int
    most_terms: int


class GpuOutline(Outline):
    def __init__(
        self, contraction: GpuContraction, shapes: Shapes, layouts: Sequence[Layout], framework: StreamFramework
    ) -> None:
        """`layouts` are those of the operands and the result in one call."""
        super().__init__(contraction, shapes)
        request, network, gpu = self.request, self.request.network, contraction.gpu
        self.gpu, self.framework, self.current_stream = gpu, framework, framework.stream_reader(gpu)
        self.lock = threading.RLock()  # a launch rewrites its kernel's arguments
        values = [layout.value for layout in layouts[:-1]]
        schedule = for_gpu(network, contraction.order, values, request.types, "cublas", NO_LIMIT).schedule
        self._first_buffer, self._buffers = len(layouts), list[tuple[int, int]]()  # element sizes and counts
        self._losses: list[tuple[float, int]] = []  # seconds beyond the least, as weights and sizes
        self._stages = [*self._lower(schedule, layouts)]

        sizes, (products, tensors) = shapes.sizes, self._products_and_elements(schedule)
        # Only the last stage writes to `out`, so only what that reads must not overlap it.
        late = [value for value in schedule.stages[-1].inputs if value < len(values)] + [len(values)]
        self.reaches = [
            (place, sizes.place_of(shapes.spans[place]), layouts[place].tensor.dtype.itemsize)
            for place in late
            if len(shapes.spans) > len(values)
        ]
        self.pick_shape = sizes.picker(1 if label == UNIT else shapes.extents[label] for label in network.output_axes)
        self._pick_largest = sizes.picker([*shapes.spans, *(count for _, count in tensors + self._buffers)])
        self._itemsizes = [(itemsize, sizes.place_of(count)) for itemsize, count in self._buffers]
        self._most_bytes = _SHARE_OF_MEMORY * gpu.total_bytes

        rate = gpu.products_a_second(schedule.values[schedule.stages[0].result].dtype)
        work = [*((1 / rate, each) for each in products), *((size / gpu.bytes_a_second, n) for size, n in tensors)]
        self.seconds = self._weighted_sum(work + self._losses)
        launches = sum(len(stage.large or stage.small) for stage in self._stages)
        self.host_seconds = CALL_SECONDS + launches * SHORTEST_LIBRARY_SECONDS
        least, lost = (sum(weight * size for weight, size in terms) for terms in (work, self._losses))
        self.is_poor = lost > max(2 * self.host_seconds, _MOST_LOST * least)  # for the call that it was made for
        self.saved_share = max(lost / max(least + lost, self.host_seconds), _LEAST_SAVED)

    def _lower(self, schedule: Schedule, given: Sequence[Layout]) -> Iterator[_Stage]:
        network, shapes, result = schedule.network, self.shapes, len(schedule.values) - 1
        places = {value: value for value in range(len(network.axes))} | {result: len(network.axes)}
        layouts = [packed_layout(value.term, shapes.extents, value.dtype) for value in schedule.values]
        # With no `out` there are no strides for the result, which stays packed.
        for value, axes, strides, layout in zip(
            places, [*network.axes, network.output_axes], shapes.strides, given, strict=False
        ):
            pairs = [(label, stride) for label, stride in zip(axes, strides, strict=True) if label != UNIT]
            layouts[value] = Layout(tuple(pairs), layout.tensor)
        for value, (term, dtype, _) in enumerate(schedule.values):
            if value not in places:
                places[value] = self._new_buffer(dtype.itemsize, self._volume(term))
        for stage in schedule.stages:
            values = (*stage.inputs, stage.result)
            modes = modes_of(schedule.labels_of(stage), [layouts[value] for value in values], shapes.extents)
            step = Step(self.gpu, modes, tuple(layouts[value].tensor for value in values), room=0)
            yield self._stage(step, [places[value] for value in values], is_scaled=stage.result == result)

    def _new_buffer(self, itemsize: int, count: int) -> int:
        self._buffers.append((itemsize, count))
        return self._first_buffer + len(self._buffers) - 1

    def _strided(self, step: Step, slots: Sequence[int], is_scaled: bool) -> _Launch:
        if sum(map(len, modes_for(step))) > MOST_MODES:
            raise TooManyModes
        return _Launch(Strided(step, self.shapes.sizes).run, picker([slots[0], *slots[-2:]]), is_scaled)

    def _stage(self, step: Step, slots: list[int], is_scaled: bool) -> _Stage:
        sizes, gemm = self.shapes.sizes, resizable_gemm(step) if step.inputs == 2 and step.summed else None
        products, terms = sizes.place_of(volume(step.modes)), sizes.place_of(volume(step.summed))
        most_products = _FEW_PRODUCTS if step.has_reuse else math.inf
        if not gemm:
            return _Stage([self._strided(step, slots, is_scaled)], [], products, most_products, terms, _MOST_TERMS)
        copies, build = gemm
        inner, staged, large = packed(step, copies), [*slots], []
        for tensor in copies:
            count = volume(inner.modes_of(tensor))
            staged[tensor] = self._new_buffer(step.dtype.itemsize, count)
            self._losses.append((step.dtype.itemsize / (COPYING_SHARE * self.gpu.bytes_a_second), count))
            if tensor < step.inputs:
                large.append(self._strided(copy_step(step, inner, tensor), [slots[tensor], staged[tensor]], False))
        scales_last = step.inputs in copies and scales_when_emptied(step)
        if step.inputs in copies and is_scaled and not scales_last:
            filling = self._strided(copy_step(step, inner, step.inputs), [slots[-1], staged[-1]], True)
            large.append(filling._replace(run=if_beta(filling.run)))
        large.append(_Launch(build(inner, sizes).run, picker(staged), is_scaled and not scales_last))
        if step.inputs in copies:
            emptying = copy_step(step, inner, step.inputs, fills=False)
            large.append(self._strided(emptying, [staged[-1], slots[-1]], is_scaled and scales_last))
        self._losses += lost_seconds(step)
        is_plain = step.has_reuse and not copies
        small = large if is_plain else [self._strided(step, slots, is_scaled)]
        return _Stage(small, large, products, most_products, terms, _FEW_TERMS)

    def route_for(self, sizes: list[int]) -> Route | None:
        if max(self._pick_largest(sizes)) > _MOST_ELEMENTS:
            return None
        launches = []
        for small, large, products, most_products, terms, most_terms in self._stages:
            if not (own := small if sizes[products] <= most_products and sizes[terms] <= most_terms else large):
                return None
            launches += own
        offsets, end = [], 0
        for itemsize, count in self._itemsizes:
            offsets.append(end)
            end += (itemsize * sizes[count] + SCRATCH_ALIGNMENT - 1) & -SCRATCH_ALIGNMENT
        if end > self._most_bytes:
            return None
        return OutlinedRoute(self, sizes, launches, offsets, end)


class OutlinedRoute(Route):
    """This route leaves a call to a prepared one if it is captured, overwrites what it reads, or lacks memory."""

    def __init__(
        self, outline: GpuOutline, sizes: list[int], launches: list[_Launch], offsets: list[int], nbytes: int
    ) -> None:
        """`offsets` are those of the buffers in a workspace of `nbytes`."""
        self.request, self._nbytes = outline.request, nbytes
        self._outline, self._sizes, self._launches, self._offsets = outline, sizes, launches, offsets

    def __call__(
        self,
        operands: Sequence[Any],
        addresses: list[int],
        out: Any,
        alpha: Factor,
        beta: Factor,
        stream: int | None,
        allocator: Allocator | None,
        progress: Progress,
    ) -> Any:
        outline, sizes = self._outline, self._sizes
        gpu, framework = outline.gpu, outline.framework
        if not gpu.is_current():
            with gpu.made_current():
                return self(operands, addresses, out, alpha, beta, stream, allocator, progress)
        if gpu.pending_frees:
            gpu.release_pending()
        own_stream = outline.current_stream() if stream is None else stream
        if (
            allocator
            or (own_stream and gpu.is_capturing(own_stream))
            or (out is not None and self._may_overlap(addresses))
        ):
            return NotImplemented
        try:
            if out is None:
                out, address = framework.empty(gpu, outline.pick_shape(sizes), self.request.dtype, own_stream)
                addresses = [*addresses, address]
            else:
                framework.note_write(out)
            if self._offsets:
                _memory, start = framework.empty(gpu, (self._nbytes,), BYTE, own_stream)
                addresses = [*addresses, *[start + offset for offset in self._offsets]]
        except MemoryError:
            return NotImplemented
        try:
            with outline.lock:
                for run, pick, is_scaled in self._launches:
                    if is_scaled:
                        run(pick(addresses), sizes, alpha, beta, own_stream)
                    else:
                        run(pick(addresses), sizes, 1, 0, own_stream)
        except DeviceError:  # cuBLAS may lack memory of its own. Only the last launch writes to `out`.
            return NotImplemented
        return out

    def _may_overlap(self, addresses: list[int]) -> bool:
        *ranges, (start, end) = [
            (addresses[place], addresses[place] + self._sizes[span] * itemsize)
            for place, span, itemsize in self._outline.reaches
        ]
        return any(low < end and start < high for low, high in ranges)
