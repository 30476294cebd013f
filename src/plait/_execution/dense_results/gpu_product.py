"""A product on a GPU: orders streams, copies what a kernel cannot read, and keeps what a graph has captured."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

from plait._core.kernel import FunctionKernel, GpuKernel, Strides
from plait._core.prepared import closed_plan
from plait._core.stream_order import StreamOrder
from plait._execution.dense_results.operation import DenseResultOperation
from plait._execution.dense_results.product import Product
from plait._matrix.storage import Storage
from plait._matrix.view import View
from plait._problems.dense_results import OperandLayouts
from plait._problems.layouts import can_be_read, is_column_major, packed, shape_of, strides_of
from plait._runtime.arrays import Dense, StreamFramework
from plait._runtime.arrays.overlap import overlap
from plait._runtime.devices import CPU
from plait._runtime.numbers.scalars import Factor, Scalar, missing_out, on_device
from plait._runtime.places import Place

Launch: TypeAlias = Callable[[Sequence[int], Sequence[Strides], Factor, int], None]


class GpuProduct(Product):
    kernel: GpuKernel | None

    def __init__(
        self,
        operation: DenseResultOperation,
        view: View,
        storage: Storage,
        place: Place,
        layouts: OperandLayouts,
        backend: str,
        tune: bool,
        **traits: Any,
    ) -> None:
        assert place.gpu
        self._gpu = gpu = place.gpu
        self._usage = storage.usage
        self._has_work = bool(view.shape[0] and layouts.width)
        # In a capture, only a kernel that needs no preparation can be built, and that reads nothing.
        capturing = gpu.is_capturing(place.stream)
        with gpu.made_current(), nullcontext() if capturing else storage.reading(place, "preparing a product"):
            super().__init__(operation, view, storage, place, layouts, backend, tune, **traits)
            assert self.kernel
            self.in_use: list[object] = [self.kernel, self._parts]  # kept until the queued work is done
            rewrites_copies = storage.changes_externally and self.workspace_bytes > 0  # at each run
            takes_turns = self.kernel.exclusive or rewrites_copies
            self._order = StreamOrder(self, place, self.in_use, self._usage, exclusive=takes_turns)
            self._only_launches = self._has_work and not takes_turns  # on the default stream, which keeps the order
            if takes_turns:  # the first run must wait for the filling of the kernel's memory
                self._order.leave(place.stream, capturing)

    def run(self, x: Dense, y: Dense | None, alpha: Factor, beta: Factor, stream: int | None, *read: Dense) -> Any:
        """`read` has any further arrays that the kernel reads, and `y` may overlap."""
        gpu, storage = self._gpu, self._storage
        if not gpu.is_current():
            with gpu.made_current():
                return self.run(x, y, alpha, beta, stream, *read)
        if not storage:
            raise closed_plan()
        if gpu.pending_frees:
            gpu.release_pending()
        if y:
            y.framework.prepare_to_write(y)
        elif beta:
            raise missing_out(beta)
        also_read = [*on_device(alpha=alpha, beta=beta).values(), *read]
        if storage.external_values and storage.external_values.address:  # JAX's has none, and cannot be written
            also_read.append(storage.external_values)
        if stream is None:
            place = Place.on(gpu.index, x, y, *also_read)
            stream = place.stream
            if place.other_streams:
                with place.in_order():
                    return self.run(x, y, alpha, beta, stream, *read)
        self.catch_up(stream)

        if can_be_read(x):
            if y and (y.address or not self._has_work) and not any(overlap(each, y) for each in (x, *also_read)):
                if self._has_work:
                    self.queue((x.address, y.address), (strides_of(x), strides_of(y)), alpha, beta, stream)
                return y.source
            if not y and isinstance(x.framework, StreamFramework) and not gpu.is_capturing(stream):
                return self._run_into_new(x, x.address, strides_of(x), alpha, stream)
        return self._run_on_copies(x, y, alpha, beta, Place(gpu, stream, self._allocator))

    def as_kernel(self, scale: Scalar) -> GpuKernel:
        """Gives the product of a view with that scale, for a program. It keeps its own order with the matrix."""

        def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
            if self.must_catch_up:
                self.catch_up(stream)
            self.queue(
                addresses, strides, alpha if scale == 1 else self.operation.with_scale(alpha, scale), beta, stream
            )

        return FunctionKernel(run)

    def launcher(self, stream: int, owner: object) -> Launch:
        """Gives the quickest way to queue it on one stream, for an owner that outlasts the work and holds this.

        If it can, it marks no run with an event. It then counts as a graph, for which new values wait. Call the
        function with the storage's lock held, and only until the values change.
        """

        def in_order(addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, values: int) -> None:
            if self.must_catch_up and not self.is_shared:
                self.catch_up(stream)
            self.queue(addresses, strides, alpha, 0.0, stream)

        lock, kernel, storage = self._lock, self.kernel, self._storage
        assert kernel and storage
        # A graph would keep borrowed values from being replaced.
        needs_more = self.must_catch_up or storage.changes_externally or storage.borrowed
        if not self._only_launches or (needs_more and not self.is_shared):
            return in_order

        def unmarked(addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, values: int) -> None:
            kernel.run(addresses, strides, alpha, 0.0, stream)

        if not self.is_shared:  # whose memory no one writes
            with lock:
                self._usage.count_as_graph(owner)
        return unmarked

    @contextmanager
    def lent(self, stream: int) -> Iterator[GpuKernel]:
        """Gives the kernel for any number of runs on `stream`. Its matrix's values must not change externally."""
        with self._lock:
            self.catch_up(stream)
            assert self.kernel
            self._order.enter(stream, False)
            try:
                yield self.kernel
            finally:
                self._order.leave(stream, False)

    def catch_up(self, stream: int) -> None:
        origin, storage = self.origin, self._storage
        if not origin or not storage:
            raise closed_plan()
        if origin.changes_externally:
            origin.catch_up(storage, stream)
        if self._diagonal:
            self._check_diagonal(storage, stream)

    def _check_diagonal(self, storage: Storage, stream: int) -> None:
        """Values that a kernel wrote are checked at the next solve, which must wait for that. A graph cannot."""
        if storage.changes_externally or not self._diagonal_is_checked:
            if self._gpu.is_capturing(stream):
                return
            place = Place(self._gpu, stream, self._allocator)
            with storage.reading(place, "checking a triangle's diagonal"):
                if self._parts and self._diagonal:
                    self._order.enter(stream, False)  # runs on other streams may be reading the triangle's copy
                    try:
                        self._parts.refresh(stream)
                        self._note_diagonal(self._diagonal.first_zero(self._parts.values))
                    finally:
                        self._order.leave(stream, False)
        self._refuse_singular()

    def _run_into_new(self, x: Dense, address: int, strides: Strides, alpha: Factor, stream: int) -> Any:
        assert isinstance(x.framework, StreamFramework)
        shape, dtype = (self.rows, *x.shape[1:]), self.layouts.y_dtype
        by_columns = is_column_major(self.layouts.y_layout)
        try:
            result, target = x.framework.empty(self._gpu, shape[::-1] if by_columns else shape, dtype, stream)
        except MemoryError as error:
            raise self._gpu.out_of_memory("making the result of a product", error) from None
        target_strides = packed((self.rows, self.layouts.width), dtype, by_columns)
        self.queue((address, target), (strides, target_strides), alpha, 0.0, stream)
        return result.T if by_columns else result

    def _run_on_copies(self, x: Dense, y: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        layouts, shape = self.layouts, (self.rows, *x.shape[1:])
        with place.allocating("a product without out=, or on operands that overlap or must be copied,") as xp:
            source = xp.ascontiguousarray(place.fetch(x))
            operand = source.data.ptr, packed(shape_of(x), layouts.x_dtype)
            if not y and x.is_stream_ordered:
                return self._run_into_new(x, *operand, alpha, place.stream)
            if y and beta:
                target = place.fetch(y).copy()
            else:
                target = (
                    xp.empty(shape, layouts.y_dtype) if y or x.device == CPU else place.result(shape, layouts.y_dtype)
                )
            strides = operand[1], packed((self.rows, layouts.width), layouts.y_dtype)
            self.queue((operand[0], target.data.ptr), strides, alpha, beta, place.stream)
            place.finish_reading(x)
            return place.deliver(target, x, y)

    def queue(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        """Calls `GpuKernel.run`, in order with all other uses of the matrix and the kernel."""
        with self._lock:
            kernel, storage = self.kernel, self._storage
            if kernel is None or storage is None:
                raise closed_plan()
            is_in_order = not stream and self._only_launches and self._usage.default_stream_used
            if is_in_order and (not storage.changes_externally or self.is_shared):  # it has no copy to refresh
                return kernel.run(addresses, strides, alpha, beta, 0)
            if not self._has_work:
                return
            capturing = self._gpu.is_capturing(stream)
            if capturing:
                self.captured = True
                if self.outlives_its_owner:
                    self._order.keep_for_graph(self)
            self._order.enter(stream, capturing)
            try:
                if storage.changes_externally:
                    self.refresh(stream)
                kernel.run(addresses, strides, alpha, beta, stream)
            finally:
                self._order.leave(stream, capturing)

    def close(self) -> None:
        with self._lock:
            if not self.kernel:
                return
            self._order.close(self.in_use)
            self.in_use = []
            super().close()
            self._gpu.release_pending()
