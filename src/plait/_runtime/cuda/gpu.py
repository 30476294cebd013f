"""One GPU: its memory, its kernels and their launches. Reach it through `devices.open_gpu`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cuda

from plait._errors import DeviceError, InvalidValueError, OutOfMemoryError, PlaitError
from plait._runtime.cuda import compiler, ordering
from plait._runtime.cuda.attributes import Attributes
from plait._runtime.cuda.driver import (
    Context,
    attribute,
    beside_captures,
    check,
    is_capturing,
    restoring_context,
    uuid_of,
)
from plait._runtime.cuda.launch import BLOCK, Arguments, KernelName, Node
from plait._runtime.memory import Allocator, allocate_aligned, format_bytes

_STATIC_SHARED_BYTES = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_MOST_SHARED_BYTES = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_usual_allocator: ContextVar[Allocator | None] = ContextVar("usual_allocator", default=None)  # while a user's stands in
_NOTHING_TO_DO = nullcontext()


def current_index() -> int:
    return int(cupy.cuda.runtime.getDevice())


def _launch_failed(kernel: KernelName, stream: int, error: Exception) -> DeviceError:
    return DeviceError(f"launching {kernel.function} on stream {stream:#x} failed: {error}")


class _ForeignStream:
    """This wraps a stream's raw handle in the form that CuPy adopts."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _Allocating(beside_captures):
    """This is `Gpu.allocating` once CuPy's work goes to the right place. A generator would take thrice as long."""

    __slots__ = ("_doing", "_gpu", "_stream")

    def __init__(self, gpu: Gpu, stream: int, doing: str) -> None:
        self._gpu, self._stream, self._doing = gpu, stream, doing

    def __enter__(self) -> Any:
        if self._stream:
            self._gpu.refuse_capture(self._stream, self._doing)
        if ordering.pending_frees:
            ordering.release_pending()
        beside_captures.__enter__(self)
        return cupy

    def __exit__(self, kind: object, error: object, traceback: object) -> None:  # type: ignore[override]
        beside_captures.__exit__(self)
        if isinstance(error, MemoryError) and not isinstance(error, PlaitError):
            ordering.release_pending(wait=True)
            raise self._gpu.out_of_memory(self._doing, error) from None


class Gpu(Attributes):
    xp: Any = cupy
    address: Callable[[Any], int] = staticmethod(attrgetter("data.ptr"))  # of an array
    Event = ordering.Event
    is_capturing = staticmethod(is_capturing)
    current_context = staticmethod(cupy.cuda.driver.ctxGetCurrent)  # the quicker binding; it raises in a forked child
    pending_frees = ordering.pending_frees
    beside_captures = beside_captures
    restoring_context = staticmethod(restoring_context)
    release_pending = staticmethod(ordering.release_pending)

    def __init__(self, index: int) -> None:
        count = check(cuda.cuDeviceGetCount())
        if index >= count:
            raise DeviceError(f"cuda:{index} was asked for, but the GPUs here are cuda:0 to cuda:{count - 1}")
        device = check(cuda.cuDeviceGet(index))
        self.index = index
        self.name: str = check(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self.uuid = uuid_of(device)
        self.total_bytes: int = check(cuda.cuDeviceTotalMem(device))
        super().__init__(partial(attribute, device))
        self._context = Context(device, is_default=index == 0)
        self.made_current, self.context_address = self._context.made_current, self._context.address
        self._functions: dict[KernelName, Any] = {}
        self._compiling = threading.Lock()

    def is_current(self) -> bool:
        try:
            return bool(self.current_context() == self.context_address)
        except RuntimeError:
            return False  # `made_current` says why

    def current_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def allocating(self, stream: int, doing: str, allocator: Allocator | None = None) -> AbstractContextManager[Any]:
        """Sends CuPy's work to this GPU and `stream`, and its allocations to `allocator`.

        Whatever allocates or waits runs in here, and so is refused during a capture.
        """
        if allocator or not self.is_current() or stream != self.current_stream():
            return self._allocating_elsewhere(stream, doing, allocator)
        return _Allocating(self, stream, doing)

    @contextmanager
    def _allocating_elsewhere(self, stream: int, doing: str, allocator: Allocator | None) -> Iterator[Any]:
        with self.made_current(), beside_captures():
            self.refuse_capture(stream, doing)
            source = self._allocating_from(allocator, stream) if allocator else _NOTHING_TO_DO
            with self.on_stream(stream), source, _Allocating(self, stream, doing):
                yield cupy

    @contextmanager
    def _allocating_from(self, allocator: Allocator, stream: int) -> Iterator[None]:
        blocks: list[object] = []
        token = _usual_allocator.set(_usual_allocator.get() or cupy.cuda.get_allocator())
        try:
            with cupy.cuda.using_allocator(partial(self._from_allocator, allocator, blocks)):
                yield
        finally:
            _usual_allocator.reset(token)
            self.hold_until_done(blocks, stream)

    def making_results(self) -> AbstractContextManager[None]:
        """Suspends the user's allocator within `allocating`, since a result is not workspace."""
        usual = _usual_allocator.get()
        return cupy.cuda.using_allocator(usual) if usual else _NOTHING_TO_DO

    def refuse_capture(self, stream: int, doing: str) -> None:
        if is_capturing(stream):
            raise InvalidValueError(
                f"{doing} cannot be captured in a CUDA graph, because it allocates or waits. Make a plan before the "
                "capture, and call it with out= and GPU operands that are laid out as planned and do not overlap."
            )

    def out_of_memory(self, doing: str, error: Exception) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{doing} ran out of memory on cuda:{self.index}, which has {format_bytes(self.free_bytes())} free "
            f"({str(error).rstrip('.')}). Free some GPU memory, or use a smaller dtype or device='cpu'."
        )

    def on_stream(self, stream: int) -> AbstractContextManager[None]:
        """Sends CuPy's work to `stream`."""
        return _NOTHING_TO_DO if stream == self.current_stream() else self._cupy_stream(stream)

    @contextmanager
    def _cupy_stream(self, stream: int) -> Iterator[None]:
        # Leaving a `with stream:` block would forget a stream that the user set by `use()`.
        previous = cupy.cuda.get_current_stream()
        (cupy.cuda.Stream.from_external(_ForeignStream(stream)) if stream else cupy.cuda.Stream.null).use()
        try:
            yield
        finally:
            previous.use()

    def _from_allocator(self, allocator: Allocator, blocks: list[object], size: int) -> Any:
        if not size:
            return cupy.cuda.MemoryPointer(cupy.cuda.Memory(0), 0)
        address, block = allocate_aligned(allocator, size)
        blocks.append(block)  # CuPy lets go of a temporary while the work on it is still queued
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, block, self.index), 0)

    def hold_until_done(self, held: object, stream: int) -> None:
        usage = self.new_usage()
        usage.enter(stream)
        usage.leave(stream)
        usage.free_when_done(held)

    def finalize(self, owner: object, destroy: Callable[[], object]) -> None:
        """Calls `destroy` when `owner` is gone, which may be on any thread and during a capture."""

        def guarded() -> None:
            with self.made_current(), beside_captures():
                destroy()

        weakref.finalize(owner, guarded).atexit = False

    def new_usage(self) -> ordering.Usage:
        return ordering.Usage(self._context)

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        with self.made_current():
            free = self.unclaimed_bytes() + pool.free_bytes()
            return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    def unclaimed_bytes(self) -> int:
        """Gives the GPU's free bytes, not counting those that a framework's pool holds."""
        with self.made_current(), beside_captures():
            return int(cupy.cuda.runtime.memGetInfo()[0])

    def borrow(self, nbytes: int, stream: int) -> Any:
        """Gives memory with a `ptr`, from CuPy's pool whatever the allocator. Work on `stream` may outlast it."""
        with self.allocating(stream, "a contraction on several GPUs"):
            return cupy.get_default_memory_pool().malloc(nbytes)

    def pinned(self, nbytes: int) -> Any:
        """Gives host memory with a `ptr`, which every GPU can reach."""
        return cupy.cuda.PinnedMemory(nbytes, cupy.cuda.runtime.hostAllocPortable)

    def lasting_zeros(self, nbytes: int) -> Any:
        """Gives cleared memory with a `ptr`, which belongs to no pool. Call while `allocating`."""
        memory = cupy.cuda.Memory(nbytes)
        self.array_at(memory.ptr, (nbytes,), np.uint8, (1,), memory).fill(0)
        return memory

    def new_stream(self) -> int:
        """Makes a stream that lasts as long as the process."""
        with self.made_current():
            return int(check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queues a copy of `nbytes` on `stream`. Either address may be on another GPU."""
        with self.made_current():
            check(cuda.cuMemcpyAsync(target, source, nbytes, stream))

    def wait(self, stream: int) -> None:
        check(cuda.cuStreamSynchronize(stream))

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for what is now queued on `earlier`. The host does not wait."""
        with self.made_current():
            mark = ordering.Event()
            mark.record(earlier)
            mark.hold_back(later)

    def wait_for_all_streams(self) -> None:
        with self.made_current():
            check(cuda.cuCtxSynchronize())

    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        return array.get()

    def array_at(
        self, address: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...], owner: object
    ) -> Any:
        """Gives a CuPy array over another framework's memory."""
        if 0 in shape:
            return cupy.empty(shape, dtype)
        span = sum(abs(stride) * (extent - 1) for extent, stride in zip(shape, strides, strict=True))
        memory = cupy.cuda.UnownedMemory(address, span + np.dtype(dtype).itemsize, owner, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def launcher(
        self,
        kernel: KernelName,
        blocks: int,
        arguments: Arguments,
        shared_bytes: int = 0,
        threads: int = BLOCK,
        waits_itself: bool = False,
    ) -> Callable[[Any], None]:
        """Gives a function of the stream that queues the kernel. The driver copies `arguments` at each launch.

        Given a `Chain` in place of a stream, it adds the launch to that graph.
        """
        # CuPy's binding is a tenth faster than cuda.bindings', which builds a status object.
        function, launch_kernel = int(self.function(kernel)), cupy.cuda.driver.launchKernel

        def launch(stream: Any) -> None:
            if type(stream) is not int:
                return stream.append(Node(kernel, blocks, arguments, shared_bytes, threads, waits_itself))
            try:
                launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments.address, 0)
            except cupy.cuda.driver.CUDADriverError as error:
                raise _launch_failed(kernel, stream, error) from None

        return launch

    def launcher_of_any_size(
        self, kernel: KernelName, arguments: Arguments, threads: int
    ) -> Callable[[int, int], None]:
        """Gives a function of the blocks and the stream."""
        function, launch_kernel = int(self.function(kernel)), cupy.cuda.driver.launchKernel

        def launch(blocks: int, stream: int) -> None:
            try:
                launch_kernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.address, 0)
            except cupy.cuda.driver.CUDADriverError as error:
                raise _launch_failed(kernel, stream, error) from None

        return launch

    def function(self, kernel: KernelName) -> Any:
        if (loaded := self._functions.get(kernel)) is not None:
            return loaded
        with self._compiling:
            if kernel not in self._functions:
                name, cubin = compiler.cubin_for(kernel, self.architecture)
                with self.made_current(), beside_captures():
                    module = check(cuda.cuModuleLoadData(cubin))
                    function = check(cuda.cuModuleGetFunction(module, name))
                    own_bytes = check(cuda.cuFuncGetAttribute(_STATIC_SHARED_BYTES, function))
                    check(cuda.cuFuncSetAttribute(function, _MOST_SHARED_BYTES, self.most_shared_bytes - own_bytes))
                    self._functions[kernel] = function
            return self._functions[kernel]
