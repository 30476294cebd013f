"""A call on a batch on a GPU: reads and writes in place where it can, and keeps what a graph has captured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait._core.stream_order import StreamOrder
from plait._execution.batches.task import stack_strides
from plait._execution.batches.work import BatchWork
from plait._matrix.storage import Storage
from plait._problems.step import row_major_byte_strides
from plait._runtime.arrays import Array, Dense, StreamFramework, describe
from plait._runtime.arrays.overlap import overlap
from plait._runtime.numbers.scalars import Factor, on_device
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.batches.call import BatchCall


class GpuWork(BatchWork):
    _scratch: Array = None  # a plan's
    _order: StreamOrder | None = None

    def _prepare(self, call: BatchCall, place: Place, planned: bool) -> None:
        super()._prepare(call, place, planned)
        if planned:
            with place.allocating("making a plan") as xp:
                self._scratch = xp.empty(self.kernel.scratch_bytes, "uint8") if self.kernel.scratch_bytes else None
            usage, reads = self._problem.gpu.new_usage(), [storage.usage for storage in self.storages]
            usage.leave(place.stream)
            self._held: list[object] = [self._scratch, self.pattern, self.order]  # until its runs are done
            self._order = StreamOrder(self, place, self._held, usage, reads, exclusive=self._scratch is not None)

    @property
    def workspace_bytes(self) -> int:
        return super().workspace_bytes + (0 if self._scratch is None else int(self._scratch.nbytes))

    def written_by_graph(self, target: Storage) -> list[object]:
        if not self._order:
            return []
        self._order.note_graph(target.usage)
        self._held.append(target)
        return self._held

    def _run(self, dense: Sequence[Dense], out: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        gpu = place.gpu
        assert gpu
        if not self._order or not out or self._steps or not gpu.is_capturing(place.stream):
            return super()._run(dense, out, alpha, beta, place)
        with gpu.made_current():
            is_here = self._holder is self.task.entries.storage
            read = [each for each, _ in self.inputs(dense, place)] if is_here else []
            is_in_place = is_here and all(_is_here(each, place) for each in read)
            if not is_in_place or not _can_write(out, read, alpha, beta, place):
                gpu.refuse_capture(place.stream, self.doing)
            self._order.keep_for_graph(self)
            return self._compute(dense, out, alpha, beta, place)

    def _compute(self, dense: Sequence[Dense], out: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        read, strides, rank, gpu = [], [], len(self.batch), place.gpu
        assert gpu
        for each, axes in self.inputs(dense, place):
            read.append(each := each if _is_here(each, place) else describe(place.fetch(each), "a copy"))
            strides.append(stack_strides(each.shape, each.strides, axes, rank))
        if out and _can_write(out, read, alpha, beta, place):
            self._queue(read, strides, out.address, out.strides, alpha, beta, place)
            return out.source

        shape, permutation = self._layout(strides)
        kind = dense[-1] if not self.is_sparse else self._tensor_kind if self.batch else None
        if out or not kind or kind.device != gpu.index or not isinstance(kind.framework, StreamFramework):
            result = (gpu.xp.empty if out else place.result)(shape, self.dtype)
            result = result.transpose(permutation) if permutation else result
            if out and beta:
                result[...] = place.fetch(out)
            self._queue(read, strides, result.data.ptr, result.strides, alpha, beta, place)
            return self._delivered(result, dense, out, place)
        with gpu.making_results():
            result, address = kind.framework.empty(gpu, shape, self.dtype, place.stream)
        steps = row_major_byte_strides(shape, self.dtype)
        if permutation:
            result, steps = kind.framework.permuted(result, permutation), tuple([steps[axis] for axis in permutation])
        self._queue(read, strides, address, steps, alpha, beta, place)
        return self._matrix(result, place) if self.is_sparse else result

    def _queue(
        self,
        read: list[Dense],
        strides: list[list[int]],
        target: int,
        steps: tuple[int, ...],
        alpha: Factor,
        beta: Factor,
        place: Place,
    ) -> None:
        shape, kernel, order, stream = self._result_shape, self.kernel, self._order, place.stream
        if 0 in shape:
            return
        addresses = [*[each.address for each in read], target]
        strides = [*strides, stack_strides(shape, steps, self.task.result, len(self.batch))]
        if kernel.scratch_bytes:
            scratch = self._scratch if order else place.xp.empty(kernel.scratch_bytes, "uint8")
            addresses.append(scratch.data.ptr)
        if not order:
            return kernel.run(addresses, strides, alpha, beta, stream)
        order.enter(stream, capturing := self._problem.gpu.is_capturing(stream))
        try:
            kernel.run(addresses, strides, alpha, beta, stream)
        finally:
            order.leave(stream, capturing)

    def close(self) -> None:
        with self._locked():
            if self.kernel and self._order:
                self._order.close(self._held)
                self._problem.gpu.release_pending()
            self._scratch, self._held = None, []
            super().close()


def _is_here(dense: Dense, place: Place) -> bool:
    """Says whether a kernel can use the array's memory as it is."""
    return dense.device == place.device and bool(dense.address or (dense.strides and 0 in dense.shape))


def _can_write(out: Dense, read: list[Dense], alpha: Factor, beta: Factor, place: Place) -> bool:
    scalars = on_device(alpha=alpha, beta=beta).values()
    return _is_here(out, place) and not any(overlap(each, out) for each in (*read, *scalars))
