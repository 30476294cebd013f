"""A chosen kernel, run on users' arrays: orders streams, stages what a kernel cannot read, follows the values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from plait._errors import InvalidValueError, OutOfMemoryError
from plait._planning.choice import choose
from plait._planning.timing import quick_seconds
from plait._runtime.arrays import Array, Dense, DType, StreamFramework
from plait._runtime.devices import CPU
from plait._runtime.launch import C_TYPES
from plait._runtime.places import Place, operands_stream
from plait._sparse.backends import SPMV_BACKENDS
from plait._sparse.dtypes import Scalar
from plait._sparse.spmv.operands import overlap
from plait._sparse.spmv.problem import LONGEST_X_STRIDE, GpuKernel, HostKernel, Problem
from plait._sparse.storage import Commit, Storage
from plait._sparse.view import View

_kept_for_graphs: set[Product] = set()


def prepare(
    view: View, place: Place, x_dtype: DType, y_dtype: DType, backend: str, *, tune: bool = False, **traits: bool
) -> Product:
    """`traits` are the flags of `Problem`."""
    place.require_memory(view.shape[0] * y_dtype.itemsize, f"a result of {view.shape[0]} elements")
    with view.storage.lock:  # the values must not change between the kernel's reading and its following them
        storage = view.storage.on(place)
        kernel_x_dtype = x_dtype if x_dtype in C_TYPES else np.dtype(np.float32)
        problem = Problem(
            place, storage.pattern, storage.values, view.transposed, view.conjugated, kernel_x_dtype, y_dtype, **traits
        )
        product = (GpuProduct if place.gpu else HostProduct)(storage, problem, backend, tune)
        storage.followers.add(product)
        return product


def _missing_out(beta: Scalar) -> InvalidValueError:
    return InvalidValueError(f"beta={beta} scales the old contents of out, but there is no out; pass out=, or beta=0")


def _closed() -> InvalidValueError:
    return InvalidValueError("the plan is closed; make a new one with plait.plan")


class Product(ABC):
    kernel: Any = None  # None once closed

    def __init__(self, storage: Storage, problem: Problem, backend: str, tune: bool) -> None:
        self._storage: Storage | None = storage  # until closed: it may be a copy that nothing else holds
        self._lock = storage.lock
        self.gpu = storage.gpu
        self.rows = problem.shape[0]
        self.x_dtype, self.y_dtype = problem.x_dtype, problem.y_dtype
        self.title = str(problem)
        self.captured = False
        self.outlives_its_owner = False  # once captured, until it is closed
        self._allocator = problem.place.allocator
        self.kernel, self.choice = choose(
            problem,
            SPMV_BACKENDS,
            backend,
            seconds_of=self._timer(problem) if tune and self.rows else None,
            repeatable=problem.deterministic,
        )

    def _timer(self, problem: Problem) -> Any:
        return None

    @abstractmethod
    def run(self, x: Dense, y: Dense | None, alpha: Scalar, beta: Scalar, stream: int | None) -> Any:
        """The result in kind. The operands have been checked against the problem."""

    def stage(self, values: Array, place: Place) -> Commit:
        place = replace(place, allocator=self._allocator)
        with place.working("changing a matrix's values"):
            staged: Commit = self.kernel.stage(values, place, self.captured)

        def commit() -> None:
            staged()
            if place.gpu and place.allocator:
                place.gpu.hold_until_done(staged, place.stream)

        return commit

    def close(self) -> None:
        with self._lock:
            if self._storage:
                self._storage.followers.discard(self)
            self.kernel = self._storage = None


class HostProduct(Product):
    kernel: HostKernel | None

    def run(self, x: Dense, y: Dense | None, alpha: Scalar, beta: Scalar, stream: int | None) -> Any:
        if not (kernel := self.kernel):
            raise _closed()
        if y:
            y.framework.prepare_to_write(y)
        elif beta:
            raise _missing_out(beta)
        try:
            result = kernel.multiply(x.framework.read(x)).astype(self.y_dtype, copy=False)
            if alpha != 1:
                _scale(result, alpha)
            if y and beta:
                old = y.framework.read(y)
                result += old if beta == 1 else _scale(old.copy(), beta)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.title}, ran out of memory: {error}") from None
        if not y:
            return x.framework.adopt(result, x)
        y.framework.write(y, result)
        return y.source


def _scale(vector: Array, factor: Scalar) -> Array:
    # As on the GPU, a real factor scales each part alone: its zero imaginary part would make NaN of an infinity.
    parts = vector if factor.imag else vector.view(vector.real.dtype)
    parts *= factor if factor.imag else factor.real
    return vector


class GpuProduct(Product):
    kernel: GpuKernel | None

    def __init__(self, storage: Storage, problem: Problem, backend: str, tune: bool) -> None:
        place = problem.place
        assert place.gpu
        self._gpu = gpu = place.gpu
        self._usage = storage.usage
        # In a capture, only a kernel that needs no preparation can be built, and that reads nothing.
        capturing = gpu.is_capturing(place.stream)
        with gpu.made_current(), nullcontext() if capturing else storage.reading(place, "preparing a product"):
            super().__init__(storage, problem, backend, tune)
            assert self.kernel
            self._turn = gpu.Event() if self.kernel.exclusive else None
            if self._turn:
                self._turn.record(place.stream)
        self._cancel_retirement = self._usage.retire_after(self, self.kernel, pooled=not place.allocator)

    def _timer(self, problem: Problem) -> Any:
        place, (rows, columns) = problem.place, problem.shape
        spread = 1 if problem.packed_operands else 2
        try:
            with place.working("timing the candidates") as xp:
                x, y = xp.ones(columns * spread, self.x_dtype), xp.empty(rows * spread, self.y_dtype)
        except OutOfMemoryError:
            return None  # choose by rule

        def seconds_of(kernel: GpuKernel) -> float:
            operands = x.data.ptr, x.itemsize * spread, y.data.ptr, y.itemsize * spread
            return quick_seconds(lambda: kernel.run(*operands, 1.0, 0.0, place.stream), place.wait)

        return seconds_of

    def run(self, x: Dense, y: Dense | None, alpha: Scalar, beta: Scalar, stream: int | None) -> Any:
        gpu = self._gpu
        if gpu.current_context() != gpu.context_address:
            with gpu.made_current():
                return self.run(x, y, alpha, beta, stream)
        if gpu.retired:
            gpu.release_retired()
        if stream is None:
            stream = operands_stream(gpu, x, y)
        x_is_ready = (x.address or not x.shape[0]) and x.dtype == self.x_dtype and abs(x.stride) < LONGEST_X_STRIDE
        if y:
            y.framework.prepare_to_write(y)
            if x_is_ready and (y.address or not self.rows) and not overlap(x, y):
                self.queue(x.address, x.stride, y.address, y.stride, alpha, beta, stream)
                return y.source
        elif beta:
            raise _missing_out(beta)
        elif x_is_ready and isinstance(x.framework, StreamFramework) and x.address and not gpu.is_capturing(stream):
            result, address = self._new_result(x.framework, stream)
            self.queue(x.address, x.stride, address, self.y_dtype.itemsize, alpha, 0.0, stream)
            return result
        return self._run_on_copies(x, y, alpha, beta, Place(gpu, stream, self._allocator))

    def _new_result(self, framework: StreamFramework, stream: int) -> tuple[Any, int]:
        try:
            return framework.empty(self._gpu, self.rows, self.y_dtype, stream)
        except MemoryError as error:
            raise self._gpu.out_of_memory("making the result of a product", error) from None

    def _run_on_copies(self, x: Dense, y: Dense | None, alpha: Scalar, beta: Scalar, place: Place) -> Any:
        with place.working("a product without out=, or on operands that overlap or must be copied,") as xp:
            source = xp.ascontiguousarray(place.fetch(x).astype(self.x_dtype, copy=False))

            def multiply_into(address: int) -> None:
                self.queue(source.data.ptr, source.itemsize, address, self.y_dtype.itemsize, alpha, beta, place.stream)
                place.finish_reading(x)

            if not y and x.device != CPU:  # a result is no workspace, so it does not come from the allocator
                if isinstance(x.framework, StreamFramework):
                    result, address = self._new_result(x.framework, place.stream)
                    multiply_into(address)
                    return result
                with xp.cuda.using_allocator(xp.get_default_memory_pool().malloc):
                    target = xp.empty(self.rows, self.y_dtype)
            else:
                target = place.fetch(y).copy() if y and beta else xp.empty(self.rows, self.y_dtype)
            multiply_into(target.data.ptr)
            values = target.get() if (y or x).device == CPU else target
            if not y:
                return x.framework.adopt(values, x)
            y.framework.write(y, values)
            return y.source

    def queue(self, x: int, x_stride: int, y: int, y_stride: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
        """`GpuKernel.run`, in order with all other uses of the matrix and the kernel."""
        self._lock.acquire()  # quicker than `with`
        try:
            kernel, usage, turn = self.kernel, self._usage, self._turn
            if not kernel:
                raise _closed()
            if not self.rows:
                return
            if not stream and not turn and usage.default_stream_used:  # the stream itself keeps the order
                return kernel.run(x, x_stride, y, y_stride, alpha, beta, 0)
            capturing = self._gpu.is_capturing(stream)
            if capturing:
                self._note_capture()
            else:
                usage.enter(stream)
            if turn:
                turn.hold_back(stream, capturing)
            kernel.run(x, x_stride, y, y_stride, alpha, beta, stream)
            if turn:
                turn.record(stream, capturing)
            if not capturing:
                usage.leave(stream)
        finally:
            self._lock.release()

    def _note_capture(self) -> None:
        if not self.captured:
            self._usage.enter_graph()
            self.captured = True
            if self.outlives_its_owner:
                _kept_for_graphs.add(self)

    def close(self) -> None:
        with self._lock:
            if not self.kernel:
                return
            if self.captured:
                self._gpu.wait_for_all_streams()
                self._usage.graphs -= 1
                _kept_for_graphs.discard(self)
            self._cancel_retirement()
            self._usage.retire(self.kernel, wait=True)
            super().close()
            self._gpu.release_retired()
