"""The steps of one contraction: a list for each shape of slice, all in the same memory."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from plait._core.progress import Progress, reporting
from plait._einsum.dense.gpu.workspace import Shortage
from plait._einsum.parse.request import pool_framework_of
from plait._einsum.schedule.slicing import Slicing
from plait._einsum.sparse.lowering.memory import Memory
from plait._einsum.sparse.lowering.nodes import Lowering
from plait._einsum.sparse.lowering.step_list import StepList
from plait._einsum.sparse.lowering.steps import Settings
from plait._einsum.sparse.order import order_for
from plait._einsum.sparse.request import SparseRequest
from plait._errors import OutOfMemoryError
from plait._execution.sparse_results.call import SparseResultCall
from plait._ops.on_pattern import Entrywise
from plait._problems.network import Term
from plait._runtime.arrays import Array, Dense
from plait._runtime.numbers.halves import is_half
from plait._runtime.numbers.sparse_types import sum_dtype

_MOST_SLICES = 2**20


class Slices:
    """Only labels that no sparse operand has are sliced, so every slice runs on the same matrices."""

    def __init__(
        self,
        request: SparseRequest,
        arrays: list[Any],
        model: Dense,
        settings: Settings,
        constants: Collection[int],
        progress: Progress,
    ) -> None:
        """`arrays` are examples of the result and the dense operands."""
        network, self._request, self._settings = request.network, request, settings
        self._axes = [
            network.output,
            *(axes for axes, a in zip(network.axes, request.matrices, strict=True) if a is None),
        ]
        self.order = order_for(request.question(constants), progress)
        self.slicing = Slicing(network, network.extents)
        pool_framework = pool_framework_of(model) if not settings.kept and model.device == request.device else None
        while True:
            free = partial(request.limit, True, pool_framework)
            self.memory = Memory(settings.place, model if pool_framework else None, request.memory_limit, free)
            try:
                self.step_lists = {extents: self._lower(arrays, extents) for extents in self.slicing.shapes()}
                break
            except Shortage as shortage:
                self.slicing = self._thinner(str(shortage))
        step_lists = self.step_lists.values()
        self.merges_operands = any(lowered.merges_operands for lowered in step_lists)
        self.merges_result = any(lowered.merges_result for lowered in step_lists)
        self.writes_in_parts = self.slicing.count > 1 or any(lowered.writes_in_parts for lowered in step_lists)

    def _lower(self, arrays: list[Any], extents: Term) -> StepList:
        request, is_whole = self._request, self.slicing.count == 1
        network = request.network if is_whole else replace(request.network, extents=extents)
        examples = [*arrays] if is_whole else self._cut(arrays, dict.fromkeys(self.slicing.counts, 0), extents)
        is_contiguous = request.is_sparse or arrays[0].flags.c_contiguous
        lowered = StepList(
            network, examples, sum_dtype(request.types.operands), self.memory, self._settings, is_contiguous
        )
        Lowering(lowered, network, request.matrices, request.dtype, request.is_sparse).run(self.order, folds=is_whole)
        return lowered

    def _thinner(self, reason: str) -> Slicing:
        request, memory, extents = self._request, self.memory, [*self.slicing.extents]
        network = request.network
        fixed = {
            label
            for axes, matrix in zip(network.axes, request.matrices, strict=True)
            if matrix is not None
            for label in axes
        }
        if is_half(request.dtype):  # it would be rounded after each slice
            fixed |= {*range(len(extents))} - {*network.output}
        if request.is_sparse:
            fixed |= {*network.output}
        labels = [label for label, extent in enumerate(extents) if extent > 1 and label not in fixed]
        label = max(labels, key=memory.bytes_by_label.__getitem__, default=None)
        if label is not None and memory.bytes_by_label[label]:
            extents[label] = math.ceil(extents[label] / 2)
            if (slicing := Slicing(network, tuple(extents))).count <= _MOST_SLICES:
                return slicing
        raise OutOfMemoryError(
            f"{request.title} does not fit {memory.limit}: {reason}, and the indices of a sparse operand are never "
            "sliced. Allow more memory, or pass a better order as optimize="
        )

    def _cut(self, arrays: list[Any], starts: dict[int, int], extents: Term) -> list[Any]:
        def cut(array: Array, axes: Term) -> Array:
            return array[(*(slice(starts.get(at, 0), starts.get(at, 0) + extents[at]) for at in axes), ...)]

        first = None if self._request.is_sparse else cut(arrays[0], self._axes[0])
        return [first, *map(cut, arrays[1:], self._axes[1:])]

    def prepare(self, alpha: Any, beta: Any) -> None:
        for lowered in self.step_lists.values():
            lowered.prepare(alpha, beta, len(self.step_lists))

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int, progress: Progress) -> Any:
        """Runs every slice, and gives the result if it is sparse."""
        slicing, total, gpu = self.slicing, None, self._settings.place.gpu
        if slicing.count == 1:
            return self.step_lists[slicing.extents].run(arrays, alpha, beta, stream)
        with reporting(progress, "contracting slices") as report:
            for done, part in enumerate(slicing):
                if progress and gpu and not gpu.is_capturing(stream):  # or it would report what is only queued
                    gpu.wait(stream)
                report(done, slicing.count)
                given, lowered = self._cut(arrays, part.starts, part.extents), self.step_lists[part.extents]
                if self._request.is_sparse:
                    total = lowered.run([total, *given[1:]], alpha, int(not part.is_first), stream)
                else:
                    lowered.run(given, alpha, beta if part.is_first else 1, stream)
            report(slicing.count, slicing.count)
        if total is not None and arrays[0] is not None:  # only now, since `out` may be an operand
            options = self._settings.sparse._replace(backend="auto", stream=stream)
            return SparseResultCall(Entrywise(), [total], arrays[0], 1, beta, options).run()
        return total
