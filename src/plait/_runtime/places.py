"""Array work that reads the same on the host and on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._errors import OutOfMemoryError, PlaitError
from plait._runtime.arrays import NUMPY, Array, Dense, DType, StreamFramework
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.memory import Allocator, require_host_memory

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu


def operands_stream(gpu: Gpu, *operands: Dense | None) -> int:
    """The current stream of the first operand on this GPU whose framework has one; failing that, CuPy's."""
    for operand in operands:
        if operand and operand.device == gpu.index and isinstance(operand.framework, StreamFramework):
            return operand.framework.current_stream(gpu)
    return gpu.current_stream()


@contextmanager
def _working_on_host(doing: str) -> Iterator[Any]:
    try:
        yield np
    except MemoryError as error:
        if isinstance(error, PlaitError):
            raise
        raise OutOfMemoryError(f"{doing} ran out of memory: {error}") from None


@dataclass(frozen=True)
class Place:
    """Where work happens: the host (no `gpu`), or a GPU, a stream on it, and the source of its memory."""

    gpu: Gpu | None = None
    stream: int = 0
    allocator: Allocator | None = None

    @classmethod
    def on(
        cls, device: int, *operands: Dense | None, stream: int | None = None, allocator: Allocator | None = None
    ) -> Place:
        if device == CPU:
            return cls()
        gpu = open_gpu(device)
        return cls(gpu, operands_stream(gpu, *operands) if stream is None else stream, allocator)

    @property
    def device(self) -> int:
        return self.gpu.index if self.gpu else CPU

    @property
    def xp(self) -> Any:
        return self.gpu.xp if self.gpu else np

    def working(self, doing: str) -> AbstractContextManager[Any]:
        """Gives the array module. `doing` names the work in errors."""
        return self.gpu.working(self.stream, doing, self.allocator) if self.gpu else _working_on_host(doing)

    def result(self, shape: int | tuple[int, ...], dtype: DType) -> Array:
        """A new array that is no workspace. Call while `working`."""
        with self.gpu.making_results() if self.gpu else nullcontext():
            return self.xp.empty(shape, dtype)

    def empty_like_kind(self, kind: Dense, shape: tuple[int, ...], dtype: DType) -> tuple[Any, Array]:
        """A new array of the framework of `kind`, which is here, and the same memory as NumPy's or CuPy's."""
        framework = kind.framework
        if not self.gpu:
            return framework.adopt(array := np.empty(shape, dtype), kind), array
        assert isinstance(framework, StreamFramework)
        own = framework.empty(self.gpu, shape, dtype, self.stream)[0]
        return own, framework.read(framework.describe(own))

    def wait(self) -> None:
        if self.gpu:
            self.gpu.wait(self.stream)

    def require_memory(self, needed: int, what: str) -> None:
        if not self.gpu or needed >= 1 << 60:  # a GPU's allocator refuses at once by itself
            require_host_memory(needed, what)

    def fetch(self, dense: Dense) -> Array:
        """A user's array here, sharing its memory if it is here already. Call while `working`."""
        if dense.device in (CPU, self.device):
            return self.bring(dense.framework.read(dense))
        with Place.on(dense.device, dense).working("copying an array from the GPU"):
            on_host = dense.framework.read(dense).get()
        return self.bring(on_host)

    def deliver(self, values: Array, model: Dense, out: Dense | None) -> Any:
        """A result that is here: into `out`, or else as an array of the kind of `model`. Call while `working`."""
        values = values.get() if self.gpu and (out or model).device == CPU else values
        if out:
            out.framework.write(out, values)
            return out.source
        return values[()] if model.framework is NUMPY and not values.ndim else model.framework.adopt(values, model)

    def finish_reading(self, dense: Dense) -> None:
        """Call after queueing the last work on what `fetch` gave."""
        if self.gpu and dense.device != CPU and not dense.is_stream_ordered:
            self.gpu.hold_until_done(dense.source, self.stream)

    def bring(self, array: Array) -> Array:
        """An array of the host's, or of this place's, here. Call while `working`."""
        if self.gpu and isinstance(array, np.ndarray):
            return self.gpu.xp.asarray(array, blocking=True)  # the user may change it as soon as we return
        return array
