"""An outline on a GPU. Each step is one product of cuBLAS with its copies, or one launch of strided.cu."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from itertools import accumulate
from operator import le
from typing import Any, NamedTuple, cast

from plait._backends.cublas.resizable import resizable_gemm
from plait._backends.shared.contractions.copies import copy_step, packed
from plait._backends.shared.contractions.strided import MOST_MODES, Strided, modes_for
from plait._core.cost_model import CALL_SECONDS, COPYING_SHARE, SHORTEST_LIBRARY_SECONDS
from plait._core.kernel import Run
from plait._einsum.dense.contraction import Route
from plait._einsum.dense.gpu.contraction import GpuContraction
from plait._einsum.dense.gpu.lowering import modes_of
from plait._einsum.dense.gpu.workspace import BYTE
from plait._einsum.dense.layouts import Layout, packed_layout
from plait._einsum.dense.single.outline import Outline
from plait._einsum.dense.single.shapes import Shapes
from plait._einsum.parse.progress import Progress
from plait._einsum.schedule.sliced import NO_LIMIT, for_gpu
from plait._problems.network import UNIT
from plait._problems.sizes import Picker, picker
from plait._problems.step import SCRATCH_ALIGNMENT, Step, rounded_up, volume
from plait._runtime.arrays import StreamFramework
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import Factor

# Up to these, one launch of strided.cu is quicker than cuBLAS with copies. Beyond the third, it is too slow to take.
_FEW_PRODUCTS, _FEW_TERMS, _MOST_TERMS = 1 << 21, 1 << 9, 1 << 13
_TILE = 32, 32, 8  # rows, columns and terms, to which cuBLAS pads a product
_SHARE_OF_MEMORY = 1 / 64  # for the workspace, in which no space is reused
_MOST_ELEMENTS = 2**31 - 2**20


class TooManyModes(Exception):
    """A tensor has more modes than strided.cu takes."""


class _Launch(NamedTuple):
    run: Run
    pick: Picker  # its addresses, from those of the operands, the result and the workspace's buffers
    is_scaled: bool


class _Stage(NamedTuple):
    small: list[_Launch]
    large: list[_Launch]  # empty if only a route of its own can take a large call
    pick: Picker  # the sizes that tell the two apart
    most: tuple[float, ...]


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
        self._losses: list[tuple[float, int]] = []

        open_layouts = [packed_layout(value.term, shapes.extents, value.dtype) for value in schedule.values]
        buffers = {value: value for value in range(len(values))} | {len(open_layouts) - 1: len(values)}
        for value, axes, strides, layout in zip(
            buffers, [*network.axes, network.output_axes], shapes.strides, layouts, strict=False
        ):
            pairs = [(label, stride) for label, stride in zip(axes, strides, strict=True) if label != UNIT]
            open_layouts[value] = Layout(tuple(pairs), layout.tensor)
        for value, (term, dtype, _) in enumerate(schedule.values):
            if value not in buffers:
                buffers[value] = self._new_buffer(dtype.itemsize, self._volume(term))

        self.stages = []
        for stage in schedule.stages:
            own = [open_layouts[value] for value in (*stage.inputs, stage.result)]
            modes = modes_of(schedule.labels_of(stage), own, shapes.extents)
            step = Step(gpu, modes, tuple(layout.tensor for layout in own), room=0)
            slots = [buffers[value] for value in (*stage.inputs, stage.result)]
            self.stages.append(self._stage(step, slots, stage is schedule.stages[-1]))

        sizes, (products, tensors) = shapes.sizes, self._products_and_elements(schedule)
        # Only the last stage writes to `out`, so only what that reads must not overlap it.
        late = [value for value in schedule.stages[-1].inputs if value < len(values)] + [len(values)]
        self.reaches = [
            (place, sizes.place_of(shapes.spans[place]), layouts[place].tensor.dtype.itemsize)
            for place in late
            if len(shapes.spans) > len(values)
        ]
        self.pick_shape = sizes.picker(1 if label == UNIT else shapes.extents[label] for label in network.output_axes)
        self._pick_largest = sizes.picker([*shapes.spans, *(count for _, count in [*tensors, *self._buffers])])
        self._itemsizes = [(itemsize, sizes.place_of(count)) for itemsize, count in self._buffers]
        rate = gpu.products_a_second(schedule.values[schedule.stages[0].result].dtype)
        self.seconds = self._weighted_sum(
            [*((1 / rate, each) for each in products), *((size / gpu.bytes_a_second, n) for size, n in tensors)]
        )
        self._lost_seconds = self._weighted_sum(self._losses)
        launches = sum(len(stage.large or stage.small) for stage in self.stages)
        self.host_seconds = CALL_SECONDS + launches * SHORTEST_LIBRARY_SECONDS

    def _new_buffer(self, itemsize: int, count: int) -> int:
        self._buffers.append((itemsize, count))
        return self._first_buffer + len(self._buffers) - 1

    def _strided(self, step: Step, slots: Sequence[int], is_scaled: bool) -> _Launch:
        if sum(map(len, modes_for(step))) > MOST_MODES:
            raise TooManyModes
        return _Launch(Strided(step, self.shapes.sizes).run, picker([slots[0], *slots[-2:]]), is_scaled)

    def _stage(self, step: Step, slots: list[int], is_scaled: bool) -> _Stage:
        sizes, gemm = self.shapes.sizes, resizable_gemm(step) if step.inputs == 2 and step.summed else None
        pick, products = sizes.picker([volume(step.modes), volume(step.summed)]), volume(step.modes)
        most_products = _FEW_PRODUCTS if step.has_reuse else math.inf
        if not gemm:
            return _Stage([self._strided(step, slots, is_scaled)], [], pick, (most_products, _MOST_TERMS))
        copies, build = gemm
        inner, staged, large = packed(step, copies), [*slots], []
        for tensor in copies:
            count = volume(inner.modes_of(tensor))
            staged[tensor] = self._new_buffer(step.dtype.itemsize, count)
            self._losses.append((step.dtype.itemsize / (COPYING_SHARE * self.gpu.bytes_a_second), count))
            if tensor < step.inputs:
                large.append(self._strided(copy_step(step, inner, tensor), [slots[tensor], staged[tensor]], False))
        large.append(_Launch(build(inner, sizes).run, picker(staged), is_scaled and step.inputs not in copies))
        if step.inputs in copies:
            large.append(self._strided(copy_step(step, inner, step.inputs), [staged[-1], slots[-1]], is_scaled))
        lengths = zip(map(volume, step.groups), _TILE, strict=False)
        padding = math.prod(rounded_up(length, tile) / length for length, tile in lengths if length > 1)
        self._losses.append(((padding - 1) / self.gpu.products_a_second(step.dtype), products))
        is_plain = step.has_reuse and not copies
        small = large if is_plain else [self._strided(step, slots, is_scaled)]
        return _Stage(small, large, pick, (most_products, _FEW_TERMS))

    def route_for(self, sizes: list[int]) -> Route | None:
        launches = []
        for small, large, pick, most in self.stages:
            if not (own := small if small is large or all(map(le, pick(sizes), most)) else large):
                return None
            launches += own
        offsets = []
        if self._itemsizes:
            nbytes = [
                itemsize * sizes[place] + -(itemsize * sizes[place]) % SCRATCH_ALIGNMENT
                for itemsize, place in self._itemsizes
            ]
            offsets = [*accumulate(nbytes, initial=0)]
            if offsets[-1] > _SHARE_OF_MEMORY * self.gpu.total_bytes:
                return None
        return (
            OutlinedRoute(self, sizes, launches, offsets) if max(self._pick_largest(sizes)) < _MOST_ELEMENTS else None
        )

    def saving(self, sizes: list[int], seconds: float) -> tuple[float, float]:
        lost = self._lost_seconds(sizes)
        seconds = max(seconds + lost, self.host_seconds)
        return seconds, max(lost, seconds / 4)


class OutlinedRoute(Route):
    """This route leaves a call to a prepared one if it is captured, overwrites what it reads, or lacks memory."""

    def __init__(self, outline: GpuOutline, sizes: list[int], launches: list[_Launch], offsets: list[int]) -> None:
        """`offsets` are those of the workspace's buffers and of its end."""
        self.request = outline.request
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
        outline, sizes = self._outline, cast(Any, self._sizes)  # the kernels take them as their strides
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
                _memory, start = framework.empty(gpu, (self._offsets[-1],), BYTE, own_stream)
                addresses = [*addresses, *[start + offset for offset in self._offsets]]
        except MemoryError:
            return NotImplemented
        with outline.lock:
            for run, pick, is_scaled in self._launches:
                if is_scaled:
                    run(pick(addresses), sizes, alpha, beta, own_stream)
                else:
                    run(pick(addresses), sizes, 1, 0, own_stream)
        return out

    def _may_overlap(self, addresses: list[int]) -> bool:
        *ranges, (start, end) = [
            (addresses[place], addresses[place] + self._sizes[span] * itemsize)
            for place, span, itemsize in self._outline.reaches
        ]
        return any(low < end and start < high for low, high in ranges)
