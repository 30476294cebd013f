"""Contractions, reductions and permutations by cuTENSOR."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from plait._backends.cutensor.library import ADD, CONJUGATE, IDENTITY, Library, open_library
from plait._backends.shared.contractions.staging import irregular_tensors, with_copies
from plait._core.choice import Candidate, Declined
from plait._core.kernel import GpuKernel, Strides
from plait._problems.step import OUTPUT, Offers, Step, by_stride, merged, rounded_up
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars, accumulator_dtype
from plait._runtime.numbers.halves import is_half


def offers(step: Step) -> Offers:
    if step.dtype.name not in LIBRARY_CODES:
        return [Declined(f"cuTENSOR has no {step.dtype}")]
    if step.inputs > 2:
        return [Declined("it takes one or two tensors")]
    if step.inputs == 1 and step.summed and is_half(step.dtype):
        return [Declined("its reductions round their partial sums to half precision")]
    if isinstance(library := open_library(step.gpu), str):
        return [Declined(library)]
    return [Candidate(_name_of(step), partial(with_copies, step, irregular_tensors(step), partial(Operation, library)))]


def _name_of(step: Step) -> str:
    return "contraction" if step.inputs == 2 else "reduction" if step.summed else "permutation"


class Operation(GpuKernel):
    """This plans a step in cuTENSOR. The step must have no `irregular_tensors`."""

    def __init__(self, library: Library, step: Step) -> None:
        self._library, self._scalars = library, HostScalars(accumulator_dtype(step.dtype))
        modes = [*merged(by_stride(step.kept, OUTPUT)), *merged(by_stride(step.summed, 0))]
        self._step = step = replace(step, modes=tuple(modes))
        self.description, precision = _name_of(step), library.precision(self._scalars.is_double)
        with library.calling() as api, ExitStack() as descriptors:
            *inputs, output = (self._describe(tensor, descriptors) for tensor in range(len(step.tensors)))
            read = [part for tensor in (*inputs, output) for part in tensor]
            if step.inputs == 2:
                self._plan = self._make_plan(api.create_contraction, *read, *output[:2], precision)
            elif step.summed:
                self._plan = self._make_plan(api.create_reduction, *read, *output[:2], ADD, precision)
            else:
                self._plan = self._make_plan(api.create_permutation, *inputs[0], *output[:2], precision)
                self._adding = self._make_plan(api.create_elementwise_binary, *read, *output[:2], ADD, precision)

    def _describe(self, tensor: int, descriptors: ExitStack) -> tuple[int, list[int], int]:
        api, kind = self._library.api, self._step.tensors[tensor]
        own = sorted((mode.strides[tensor], mode.extent, at) for at, mode in enumerate(self._step.modes))
        strides, extents, labels = ([each[field] for each in own if each[0]] for field in range(3))
        code = LIBRARY_CODES[kind.dtype.name]
        descriptor = api.create_tensor_descriptor(
            self._library.handle, len(labels), extents, strides, code, kind.alignment
        )
        descriptors.callback(api.destroy_tensor_descriptor, descriptor)
        return descriptor, labels, CONJUGATE if kind.conjugated else IDENTITY

    def _make_plan(self, create: Any, *arguments: Any) -> int:
        api = self._library.api
        with ExitStack() as cleanup:
            operation = create(self._library.handle, *arguments)
            cleanup.callback(api.destroy_operation_descriptor, operation)
            plan, needed = self._library.plan(operation, self._step.whole_room)
        self._step.gpu.finalize(self, partial(api.destroy_plan, plan))
        self._step.require_room(needed)
        self.scratch_bytes = max(self.scratch_bytes, rounded_up(needed))
        return plan

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        handle, scalars = self._library.handle, self._scalars
        *inputs, output, scratch = addresses if self.scratch_bytes else (*addresses, 0)
        with self._library.calling() as api:
            scalars.set(alpha, beta)
            operands = scalars.alpha, *inputs, scalars.beta, output, output
            if self.description != "permutation":
                execute = api.contract if self.description == "contraction" else api.reduce
                execute(handle, self._plan, *operands, scratch, self.scratch_bytes, stream)
            elif beta:
                api.elementwise_binary_execute(handle, self._adding, *operands, stream)
            else:  # the element-wise call may read the output even when its scalar is zero
                api.permute(handle, self._plan, scalars.alpha, *inputs, output, stream)
