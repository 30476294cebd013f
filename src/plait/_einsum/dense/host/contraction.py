"""A contraction on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._core.progress import Progress
from plait._einsum.dense.contraction import Contraction, Route
from plait._einsum.dense.host.slices import HostSlices
from plait._einsum.dense.layouts import strides_by_label
from plait._einsum.schedule.sliced import NO_LIMIT, for_host
from plait._einsum.schedule.stages import Value
from plait._errors import OutOfMemoryError, PlaitError
from plait._runtime.arrays import NUMPY, Dense, describe
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import Factor


class HostContraction(Contraction):
    def route(self, operands: Sequence[Dense], out: Dense | None, plain_scalars: bool, stream: int | None) -> HostRoute:
        request, network = self.request, self.request.network
        values = []
        for dense, axes in zip(operands, network.axes, strict=True):
            array, is_conjugate = dense.framework.stored_on_host(dense)
            values.append(
                Value(tuple(label for label, _ in strides_by_label(axes, array.strides)), array.dtype, is_conjugate)
            )
        limit = NO_LIMIT if network.is_empty else request.limit(has_out=bool(out))
        sliced_schedule = for_host(network, self.order, values, request.types, bool(out), limit)
        route = HostRoute(self, HostSlices(sliced_schedule, request.dtype), operands)
        route.is_provisional = sliced_schedule.slicing.count > 1 and not limit.is_given
        return route


class HostRoute(Route):
    def __init__(self, contraction: HostContraction, slices: HostSlices, operands: Sequence[Dense]) -> None:
        super().__init__(contraction.request)
        self._contraction, self.slices = contraction, slices
        self._model = contraction.model_place(operands)
        self._are_numpy = all(dense.framework is NUMPY for dense in operands)
        self._gives_numpy = contraction.model_at(self._model, [each.source for each in operands]).framework is NUMPY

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
        arrays = [*map(np.asarray if self._are_numpy else _read, operands)]
        try:
            if out is not None:
                self._write(arrays, describe(out, "out"), alpha, beta, progress)
                return out
            result = self.slices.run(arrays, None, alpha, beta, progress)
        except MemoryError as error:
            if isinstance(error, PlaitError):
                raise
            raise OutOfMemoryError(f"{self.request.title} ran out of memory: {error}") from None
        if self._gives_numpy:
            return result if result.ndim else result[()]
        model = self._contraction.model_at(self._model, operands)
        return model.framework.adopt(result, model)

    def _write(self, arrays: list[Any], out: Dense, alpha: Factor, beta: Factor, progress: Progress) -> None:
        out.framework.prepare_to_write(out)
        target = out.framework.read(out)
        self.slices.run(arrays, target, alpha, beta, progress)
        if out.framework.reads_a_copy(out):
            out.framework.write(out, target)


def _read(operand: Any) -> Any:
    dense = describe(operand, "an operand")
    return dense.framework.stored_on_host(dense)[0]
