"""Stands in for `cupy.cuda`: streams, graphs and memory pools."""

import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from tests.emulator import driver as _driver
from tests.emulator.device import DEVICE, GLOBAL, RELAXED, CudaError


class _ThreadState(threading.local):
    allocator = stream = None

    def __init__(self):
        self.entered = []


_thread = _ThreadState()


def current_handle():
    """Gives the stream of CuPy's next work. Like CUDA's runtime, it gives a new thread its context."""
    DEVICE.thread.contexts[-1] = _driver.CONTEXT
    return get_current_stream().ptr


def get_current_stream(device=-1):
    return _thread.stream or Stream.null


class Stream:
    def __init__(self, null=False, non_blocking=False, priority=None):
        self._is_own = not null
        self.ptr = 0 if null else DEVICE.new_stream(is_blocking=not non_blocking)

    @classmethod
    def from_external(cls, foreign):
        stream = cls(null=True)
        stream.ptr = foreign.__cuda_stream__()[1]
        return stream

    def __del__(self, destroy=DEVICE.destroy_stream):
        if self._is_own:
            destroy(self.ptr)

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        _thread.entered.append(self)
        return self.use()

    def __exit__(self, *exception):
        _thread.entered.pop()
        _thread.stream = _thread.entered[-1] if _thread.entered else None

    def use(self):
        _thread.stream = self
        return self

    @property
    def done(self):
        return DEVICE.has_finished(DEVICE.stream(self.ptr))

    def synchronize(self):
        DEVICE.synchronize(DEVICE.stream(self.ptr))

    def begin_capture(self, mode=RELAXED):
        DEVICE.begin_capture(self.ptr, mode)

    def end_capture(self):
        graph = DEVICE.end_capture(self.ptr)
        return SimpleNamespace(
            launch=lambda stream=None: DEVICE.launch_graph(graph, (stream or get_current_stream()).ptr)
        )


Stream.null = Stream(null=True)


class Device:
    id = 0

    def synchronize(self):
        DEVICE.synchronize_all()


class OutOfMemoryError(MemoryError):
    pass


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=0):
        self.ptr, self.size, self._owner = ptr, size, owner


def Memory(size):
    """Such memory is outside every pool, and is never freed here."""
    if not size:
        return UnownedMemory(0, 0, None)
    with DEVICE.lock:
        DEVICE.unsafe_call("an allocation")
        DEVICE.memory.spoil(block := DEVICE.memory.new_block(size))
    return UnownedMemory(block.address, size, None)


def PinnedMemory(size, flags):
    return Memory(size)


class _PooledMemory:
    def __init__(self, pool, block, handle):
        self._pool, self._block, self._handle, self.ptr, self.size = pool, block, handle, block.address, block.size

    def __del__(self):
        self._pool.take_back(self._block, self._handle)


class MemoryPointer:
    device_id = 0

    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class MemoryPool:
    """As in CuPy, a block goes back to the stream that was current when it was taken, and is lent again at once."""

    used_by_all = 0

    def __init__(self):
        self._free, self._used, self._limit = defaultdict(list), 0, 0

    def __del__(self, device=DEVICE, suppress=suppress, error=CudaError):
        if any(self._free.values()):
            with suppress(error):
                device.unsafe_call("giving a pool's memory back")

    def malloc(self, size):
        if not size:
            return MemoryPointer(Memory(0), 0)
        size, handle = size + -size % 512, current_handle()
        with DEVICE.lock:
            if self.used_by_all + size > _driver.TOTAL_BYTES or 0 < self._limit < self._used + size:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
            DEVICE.unsafe_call("an allocation")
            free = self._free[handle, size]
            block = free.pop() if free else DEVICE.memory.new_block(size)
            block.is_free = False
            DEVICE.memory.spoil(block)
            self._count(size)
            return MemoryPointer(_PooledMemory(self, block, handle), 0)

    def take_back(self, block, handle, device=DEVICE):
        with device.lock:
            device.free(block, handle)
            self._free[handle, block.size].append(block)
            self._count(-block.size)

    def _count(self, size):
        self._used += size
        type(self).used_by_all += size

    def used_bytes(self):
        return self._used

    total_bytes = used_bytes

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass

    def get_limit(self):
        return self._limit

    def set_limit(self, size=None):
        self._limit = size or 0


default_pool = MemoryPool()


def get_allocator():
    return _thread.allocator or default_pool.malloc


def alloc(size):
    return get_allocator()(size)


@contextmanager
def using_allocator(allocator):
    previous, _thread.allocator = _thread.allocator, allocator
    try:
        yield
    finally:
        _thread.allocator = previous


def _launch_kernel(function, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, arguments, extra):
    _driver.require_context()
    DEVICE.work(stream, *_driver.launch_of(function, blocks, threads, arguments))


driver = SimpleNamespace(
    launchKernel=_launch_kernel, ctxGetCurrent=lambda: DEVICE.thread.contexts[-1], CUDADriverError=CudaError
)
runtime = SimpleNamespace(
    getDevice=lambda: 0,
    getDeviceCount=lambda: 1,
    memGetInfo=lambda: (_driver.TOTAL_BYTES - MemoryPool.used_by_all, _driver.TOTAL_BYTES),
    hostAllocPortable=1,
    streamCaptureModeGlobal=GLOBAL,
)
