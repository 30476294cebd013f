"""One call on a batch, and its plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait._core.options import Options
from plait._core.prepared import OneKernel, Prepared, as_planned
from plait._errors import InvalidTypeError
from plait._execution.batches.gpu_work import GpuWork
from plait._execution.batches.sparse_out import checked_sparse_out, run_into
from plait._execution.batches.task import BatchOperation
from plait._execution.batches.work import BatchWork, HostWork
from plait._execution.call import Call, checked_out_shape
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Dense, tensor_kind
from plait._runtime.numbers.scalars import missing_out, on_device, planned_factor
from plait._runtime.places import Place


class BatchCall(Call):
    takes_batches = True

    def __init__(
        self,
        operation: BatchOperation,
        operands: Sequence[SparseMatrix | Dense],
        out: Any,
        alpha: Any,
        beta: Any,
        options: Options,
        work_type: type[BatchWork] | None = None,
    ) -> None:
        super().__init__(operation, operands, out, alpha, beta, options)
        self.task, self.tensor_kind, self._work_type = operation.task(operands), None, work_type
        operation.check_result_type(self.dtype)
        self.scalars = alpha, beta  # as they were given
        if self.is_sparse:  # a sampled operation's values are of its dense operands' kind
            kinds = self.dense.values() or [self.task.entries.storage.tensor_kind]
            self.tensor_kind = tensor_kind(self.device, *kinds)

    def _checked_out(self, out: Any) -> Any:
        return checked_sparse_out(out, self.shape) if self.is_sparse else checked_out_shape(out, self.shape)

    def _work(self, place: Place, planned: bool) -> BatchWork:
        return (self._work_type or (GpuWork if place.gpu else HostWork))(self, place, planned)

    def run(self) -> Any:
        if self.beta and self.out is None:
            raise missing_out(self.beta)
        place = self.options.place(self.device, *self._arrays.values(), *self._external_values, self.tensor_kind)
        return _run(self._work(place, False), [*self.dense.values()], self.out, self.alpha, self.beta, place)

    def prepare(self, tune: bool, mutable: bool) -> Prepared:
        place = self.place_for(self.options)
        with replace(place, allocator=None).allocating("making a plan"):
            for matrix in self.matrices:
                if matrix.ndim == 2:
                    matrix._make_writable(place)
        return _PreparedBatch(self._work(place, True), self)


def _run(work: BatchWork, dense: list[Dense], out: Any, alpha: Any, beta: Any, place: Place) -> Any:
    if out is None or type(out) is Dense:
        return work.run(dense, out, alpha, beta, place)
    run_into(out, work, dense, alpha, beta, place)
    return out


class _PreparedBatch(OneKernel[BatchWork]):
    def __init__(self, work: BatchWork, call: BatchCall) -> None:
        super().__init__(work, call.dense)
        self.claims = [each._claims() for each in call.matrices]
        self._device, self._allocator, self._scales = call.device, call.options.allocator, call.operation.has_scalars
        self._others = *call._external_values, call.tensor_kind  # whose streams count
        like = call.out if type(call.out) is Dense else next(reversed(call.dense.values()), None)
        self._out_kind = call.shape, call.dtype, like.device if like else call.device

    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        work, dense = self.chosen, self.as_planned(operands)
        if not self._scales and (type(alpha) is not float or alpha != 1):
            raise InvalidTypeError("this operation has no alpha")
        alpha = planned_factor(alpha, "alpha", work.dtype, self._device)
        beta = planned_factor(beta, "beta", work.dtype, self._device)
        if out is None and beta:
            raise missing_out(beta)
        if out is not None:
            out = checked_sparse_out(out, work.shape) if work.is_sparse else as_planned(out, "out", self._out_kind)
            if out.dtype != work.dtype:
                raise InvalidTypeError(f"the plan gives {work.dtype}, but out is {out.dtype}; make another plan")
        arrays = *dense, out if type(out) is Dense else None, *on_device(alpha=alpha, beta=beta).values(), *self._others
        place = Place.on(self._device, *arrays, stream=stream, allocator=self._allocator)
        return _run(work, dense, out, alpha, beta, place)
