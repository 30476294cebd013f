"""Chooses each stage's kernel, and runs the slices: on the CPU in a loop, and on a GPU as programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from plait._backends.for_blocks import ON_GPU, ON_HOST
from plait._core.choice import Choice, choose
from plait._core.kernel import GpuKernel, Strides
from plait._core.program import Launch, Program, Slot, addresses_of
from plait._core.timing import batch_seconds
from plait._einsum.blocks.lowering import LIBRARIES, Stage
from plait._einsum.blocks.slices import Slice
from plait._einsum.dense.gpu.workspace import allocate
from plait._problems.block_step import BlockStep
from plait._problems.step import rounded_up
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Factor, Scalar, are_plain
from plait._runtime.places import Place

_BATCH_SECONDS, _MOST_CALLS = 5e-4, 10
_FEWEST_FOR_GRAPH = 4  # launches; with fewer, following new addresses costs what a graph saves


def kernel_for(step: BlockStep, backend: str, seconds_of: Callable[[Any], float] | None = None) -> tuple[Any, Choice]:
    """A library that is asked for takes the products. Copies and sums of one tensor stay with plait's own kernel."""
    asked = "native" if backend in LIBRARIES and len(step.inputs) == 1 else backend
    backends = ON_GPU if step.on_gpu else ON_HOST
    return choose(step, backends, asked, seconds_of=seconds_of, repeatable=step.deterministic)


def working(stages: Sequence[Stage]) -> Iterator[Stage]:
    return (stage for stage in stages if len(stage.step.factors[0]))


class HostSlice:
    def __init__(self, own: Slice, backend: str) -> None:
        self.nbytes, self._offsets = own.arena.nbytes, own.arena.offsets
        self.kernels, self.choices, self._stages = [], [], []
        for stage in working(own.stages):
            kernel, choice = kernel_for(stage.step, backend)
            self.kernels.append(kernel)
            self.choices.append(choice)
            self._stages.append((kernel, stage.buffers, [each.dtype for each in stage.step.tensors], stage.is_scaled))

    def run(self, arrays: Sequence[Array], workspace: Array, alpha: Scalar, beta: Scalar) -> None:
        """`arrays` has the operands and the result, flat."""

        def array_for(buffer: int, dtype: Any) -> Array:
            if buffer < len(arrays):
                return arrays[buffer]
            offset = self._offsets[buffer - len(arrays)]
            return np.frombuffer(workspace, dtype, (len(workspace) - offset) // dtype.itemsize, offset)

        for kernel, buffers, dtypes, is_scaled in self._stages:
            *inputs, output = map(array_for, buffers, dtypes)
            kernel.run(inputs, output, *((alpha, beta) if is_scaled else (1, 0)))


class GpuSlice:
    """The buffers of its program are the operands, the result and the workspace."""

    def __init__(self, own: Slice, backend: str, place: Place, count: int, timer: Timer | None, replays: bool) -> None:
        """`count` is that of the operands."""
        assert place.gpu
        self.kernels, self.choices, launches = [], [], []
        scratch = Slot(count + 1, rounded_up(own.arena.nbytes))
        for stage in working(own.stages):
            slots = [
                Slot(at) if at <= count else Slot(count + 1, own.arena.offsets[at - count - 1]) for at in stage.buffers
            ]
            seconds_of = partial(timer.seconds, slots) if timer and len(stage.step.inputs) == 2 else None
            kernel, choice = kernel_for(stage.step, backend, seconds_of)
            if stage.is_scaled and choice.backend in LIBRARIES:
                kernel = _ByScalars(kernel, kernel_for(replace(stage.step, room=0), "native")[0])
            self.kernels.append(kernel)
            self.choices.append(choice)
            launches.append(Launch(kernel, slots, is_scaled=stage.is_scaled, scratch=scratch))
        most_scratch = max((each.scratch_bytes for each in self.kernels), default=0)
        self.nbytes = scratch.offset + most_scratch if most_scratch else own.arena.nbytes
        unscaled = next((number for number, each in enumerate(launches) if each.is_scaled), 0)
        self.program = Program(place.gpu, launches, replayed=unscaled * (replays and unscaled >= _FEWEST_FOR_GRAPH))


class _ByScalars(GpuKernel):
    """A library takes no scalar from the GPU, and skips its product when alpha is 0. Then plait's own kernel runs."""

    def __init__(self, library: GpuKernel, own: GpuKernel) -> None:
        self._library, self._own = library, own
        self.description, self.scratch_bytes = library.description, library.scratch_bytes

    @property
    def workspace_bytes(self) -> int:
        return self._library.workspace_bytes + self._own.workspace_bytes

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        if are_plain(alpha, beta):
            self._library.run(addresses, strides, alpha, beta, stream)
        else:
            self._own.run(addresses[:3], strides, alpha, beta, stream)


class Timer:
    """This times candidates on the example operands. A stand-in takes the result."""

    def __init__(self, place: Place, operands: Sequence[int], result_bytes: int, workspace_bytes: int) -> None:
        self._place, own = place, replace(place, allocator=None)
        self._memory = allocate(own, result_bytes), allocate(own, workspace_bytes)
        self._buffers = [*operands, *(address for address, _ in self._memory)]

    def seconds(self, slots: Sequence[Slot], kernel: GpuKernel) -> float:
        scratch = allocate(self._place, kernel.scratch_bytes)
        addresses = addresses_of(slots, self._buffers) + [scratch[0]] * bool(kernel.scratch_bytes)
        timed = partial(batch_seconds, partial(kernel.run, addresses, (), 1, 0, self._place.stream), self._place.wait)
        timed(1)
        calls = min(round(_BATCH_SECONDS / (seconds := timed(1))), _MOST_CALLS)
        return timed(calls) if calls > 1 else seconds
