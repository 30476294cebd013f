"""Passes a tensor through a packed copy in scratch memory, for libraries that cannot take it as it lies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from plait._backends.shared.contractions.copies import copy_step, if_beta, packed, scales_when_emptied
from plait._backends.shared.contractions.loops import loop_kernel
from plait._core.kernel import FunctionKernel, GpuKernel
from plait._core.program import Launch, Program, Slot
from plait._problems.step import Step, rounded_up
from plait._runtime.arrays import ALIGNMENT


def with_copies(step: Step, copies: Mapping[int, Sequence[int]], build: Callable[[Step], GpuKernel]) -> GpuKernel:
    """Builds a kernel on the step that `packed` gives, between the launches that fill and empty the copies."""
    if not copies:
        return build(step)
    on_copies, offsets, used = packed(step, copies), {}, 0
    for tensor in copies:
        offsets[tensor] = used
        used += rounded_up((on_copies.span_of(tensor) + 1) * step.dtype.itemsize)
    step.require_room(used)
    inner = build(replace(on_copies, room=step.room - used))

    def copier(tensor: int, fills: bool = True) -> GpuKernel:
        return loop_kernel(copy_step(step, on_copies, tensor, fills=fills))

    given, scratch = [*map(Slot, range(len(step.tensors)))], len(step.tensors)
    staged = [Slot(scratch, offsets[tensor]) if tensor in copies else slot for tensor, slot in enumerate(given)]
    launches = [Launch(copier(tensor), [given[tensor], staged[tensor]]) for tensor in copies if tensor < step.inputs]
    scales_last = step.inputs in copies and scales_when_emptied(step)
    if step.inputs in copies and not scales_last:
        filling = FunctionKernel(if_beta(copier(step.inputs).run))
        launches.append(Launch(filling, [given[-1], staged[-1]], is_scaled=True))
    launches.append(Launch(inner, staged, is_scaled=not scales_last, scratch=Slot(scratch, used)))
    if step.inputs in copies:
        launches.append(Launch(copier(step.inputs, fills=False), [staged[-1], given[-1]], is_scaled=scales_last))
    names = ", ".join("the output" if tensor == step.inputs else f"input {tensor}" for tensor in copies)
    return Program(step.gpu, launches, f"{inner.description}; copies {names}", used + inner.scratch_bytes)


def irregular_tensors(step: Step) -> dict[int, list[int]]:
    """Gives the copies that cuTENSOR and cuTensorNet need: strides must be positive, and elements apart.

    Every mode must belong to an input, so the first takes those that broadcasting has left to none. And cuTENSOR 2.9
    faults in a reduction of a tensor with less than full alignment, whatever its descriptor says.
    """
    copies = {}
    for tensor, kind in enumerate(step.tensors):
        orphans = [place for place, mode in enumerate(step.modes) if not tensor and not any(mode.strides[:-1])]
        reach, is_regular = 0, not orphans and kind.alignment >= ALIGNMENT
        for extent, strides in step.modes_of(tensor):
            is_regular &= strides[tensor] > reach
            reach += strides[tensor] * (extent - 1)
        if not is_regular:
            copies[tensor] = step.places_of(tensor) + orphans
    return copies
