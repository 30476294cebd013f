"""A computation on a GPU: orders streams, writes `out` in place where it can, and keeps what a graph has captured."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from plait._core.kernel import FunctionKernel, GpuKernel, Strides
from plait._core.options import Options
from plait._core.prepared import closed_plan
from plait._core.program import Launch, Program, Slot
from plait._core.stream_order import StreamOrder
from plait._errors import InvalidValueError
from plait._execution.sparse_results.computation import Computation, locked
from plait._matrix.derived.csr import DerivedCsr
from plait._matrix.matrix import SparseMatrix
from plait._matrix.storage import Storage
from plait._problems.layouts import can_be_read, strides_of
from plait._problems.sparse_results import SparseGpuKernel
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.numbers.scalars import Factor, on_device
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.sparse_results.call import SparseResultCall


class GpuComputation(Computation):
    kernel: SparseGpuKernel | None

    def __init__(self, call: SparseResultCall, options: Options, *, planned: bool = False, tune: bool = False) -> None:
        place = call.place
        assert place.gpu
        self._gpu = gpu = place.gpu
        self._captured_outs: set[Storage] = set()
        self._written_by_graphs: list[object] = []  # the memory of other plans, which may be closed first
        with gpu.made_current():
            super().__init__(call, options, planned=planned, tune=tune)
            assert self.kernel
            self._strides = self.dtype.itemsize, 0  # of the result's values
            self._program: GpuKernel | None = self._with_matrices(self.kernel)
            usage, reads = gpu.new_usage(), [storage.usage for storage in self._storages]
            held = self.kernel, self._csrs
            exclusive = self.kernel.exclusive or (planned and any(csr.is_a_copy for csr in self._csrs))
            self._order = StreamOrder(self, place, held, usage, reads, exclusive=exclusive)
            usage.leave(place.stream)
        # The patterns of views and results may have other owners, and other streams.
        has_views = any(view.parts or view.transposed for view in call.views)
        self._shares_patterns = (
            planned or has_views or any(self.kernel.pattern is each.pattern for each in self._storages)
        )
        for each in [usage, *reads] if self._shares_patterns else []:
            each.share()

    def _with_matrices(self, kernel: GpuKernel) -> GpuKernel:
        """Gives the kernel as a program that brings the matrices' values itself, so that a run names only the rest."""
        if not self._csrs:
            return kernel
        slots = [*(Slot(None, self._gpu.address(csr.values)) for csr in self._csrs), Slot(0)]
        strides = [*((csr.values.itemsize, 0) for csr in self._csrs), self._strides]
        copies = [Launch(_refreshing(csr), ()) for csr in self._csrs if csr.is_a_copy]
        return Program(self._gpu, [*copies, Launch(kernel, slots, strides, is_scaled=True)])

    def _run(
        self, dense: list[Dense], out: SparseMatrix | None, alpha: Factor, beta: Factor, stream: int | None
    ) -> SparseMatrix:
        gpu, target = self._gpu, out._view.storage if out is not None else None
        with gpu.made_current(), locked([*self._origins, *([target] if target else [])]):
            if not self.kernel:
                raise closed_plan()
            if stream is None:
                external_values = (storage.external_values for storage in self._storages)
                place = Place.on(gpu.index, *dense, *on_device(alpha=alpha, beta=beta).values(), *external_values)
                stream = place.stream
                if place.other_streams:
                    with place.in_order():
                        return self._run(dense, out, alpha, beta, stream)
            place, pattern = Place(gpu, stream, self._allocator), self.kernel.pattern
            if gpu.pending_frees:
                gpu.release_pending()
            self._catch_up(stream)
            if out is not None and target:
                self._check_pattern(target, pattern, place)
                if all(map(can_be_read, dense)) and self._can_overwrite(out, place):
                    self._queue(*self._operands(dense, target.values), alpha, beta, stream, target)
                    return out

            with place.allocating("a call without out=, or on operands that must be copied or are out itself,") as xp:
                if target and beta and self._beta_scales_out:
                    values = self._old_values(target, place)
                else:
                    values = (
                        xp.empty(pattern.nnz, self.dtype) if out is not None else place.result(pattern.nnz, self.dtype)
                    )
                self._queue_into(values, dense, alpha, beta, place)
                if out is None:
                    return self._matrix(
                        Storage(Place(gpu, stream), pattern, values, queued=True, shared_pattern=self._shares_patterns)
                    )
                out.set_values(values, stream=stream if out._view.storage.device == gpu.index else None)
                return out

    def write_values(self, dense: list[Dense], values: Array, stream: int) -> None:
        gpu = self._gpu
        with gpu.made_current(), locked(self._origins), ExitStack() as copies:
            self._catch_up(stream)
            place = Place(gpu, stream, self._allocator)
            if not all(map(can_be_read, dense)):
                copies.enter_context(place.allocating("a call on operands that must be copied"))
            self._queue_into(values, dense, 1.0, 0.0, place)

    def as_kernel(self) -> GpuKernel:
        """Gives the computation for a program, with its dense operands as inputs. It keeps its own order."""

        def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
            with locked(self._origins):
                self._catch_up(stream)
                self._queue(addresses, strides, alpha, beta, stream, None)

        return FunctionKernel(run)

    def _catch_up(self, stream: int) -> None:
        for origin, storage in zip(self._origins, self._storages, strict=True) if self._csrs else []:
            if origin.changes_externally:
                origin.catch_up(storage, stream)

    def expect_out(self, out: SparseMatrix, place: Place) -> None:
        """Does now what would keep a first call with this `out` from being captured."""
        assert self.kernel
        self._check_pattern(out._view.storage, self.kernel.pattern, place)
        out._make_writable(place)

    def _operands(self, dense: list[Dense], values: Array) -> tuple[list[int], list[Strides]]:
        return [*[each.address for each in dense], self._gpu.address(values)], [*map(strides_of, dense), self._strides]

    def _queue_into(self, values: Array, dense: list[Dense], alpha: Factor, beta: Factor, place: Place) -> None:
        """Call while `allocating`, unless kernels can read all of `dense`."""
        readable = [
            each if can_be_read(each) else describe(place.xp.ascontiguousarray(place.fetch(each)), "a copy")
            for each in dense
        ]
        self._queue(*self._operands(readable, values), alpha, beta, place.stream, None)
        for each in dense:
            place.finish_reading(each)

    def _can_overwrite(self, out: SparseMatrix, place: Place) -> bool:
        target = out._view.storage
        if target.device != place.device or (self._csrs and target in self._storages):
            return False
        if target.borrowed:
            out._make_writable(place)
        out._plans.before_new_values(in_place=True)
        if target.can_be_overwritten:
            return True
        if self._gpu.is_capturing(place.stream):
            raise InvalidValueError(
                "this call cannot be captured in a CUDA graph, because a plan that reads out could not follow a "
                "replay. Close that plan, or make it on this GPU with mutable=True."
            )
        return False

    def _queue(
        self,
        addresses: Sequence[int],
        strides: Sequence[Strides],
        alpha: Factor,
        beta: Factor,
        stream: int,
        target: Storage | None,
    ) -> None:
        """Runs the program, in order with other uses of the matrices and the kernel. `target` owns the output."""
        gpu, kernel, order = self._gpu, self.kernel, self._order
        assert kernel and self._program
        if not kernel.pattern.nnz:
            return
        capturing = gpu.is_capturing(stream)
        if capturing:
            order.keep_for_graph(self)
            if target:
                order.note_graph(target.usage)
                self._captured_outs.add(target)
        order.enter(stream, capturing)
        try:
            write = partial(self._program.run, addresses, strides, alpha, beta, stream)
            if target:
                target.overwrite(write, stream, capturing, self._written_by_graphs)
            else:
                write()
        finally:
            order.leave(stream, capturing)

    def close(self) -> None:
        with locked([*self._origins, *self._captured_outs]):
            if not self.kernel:
                return
            self._order.close((self.kernel, self._csrs))
            self._program = None
            self._written_by_graphs.clear()
            self._captured_outs.clear()
            super().close()
            self._gpu.release_pending()


def _refreshing(csr: DerivedCsr) -> GpuKernel:
    return FunctionKernel(lambda addresses, strides, alpha, beta, stream: csr.refresh(stream))
