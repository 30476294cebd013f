"""Array work that reads the same on the host and on a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._errors import OutOfMemoryError, PlaitError
from plait._runtime.arrays import NUMPY, Array, Dense, DType, StreamFramework
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.memory import Allocator, require_host_memory

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


_NOTHING_TO_DO = nullcontext()


def _current_streams(gpu: Gpu, operands: Iterable[Dense | None]) -> list[int]:
    """Gives the current stream of each framework that has one and an operand on this GPU, in the operands' order."""
    streams, asked = [], []
    for operand in operands:
        if operand and (framework := operand.framework) not in asked and operand.device == gpu.index:
            asked.append(framework)
            if isinstance(framework, StreamFramework):
                streams.append(framework.current_stream(gpu))
    return streams


@contextmanager
def _allocating_on_host(doing: str) -> Iterator[Any]:
    try:
        yield np
    except MemoryError as error:
        if isinstance(error, PlaitError):
            raise
        raise OutOfMemoryError(f"{doing} ran out of memory: {error}") from None


@dataclass(slots=True, unsafe_hash=True)  # frozen, it would take four times as long to make
class Place:
    """A place is where work happens: the host (no `gpu`), or a GPU, a stream on it, and the source of its memory."""

    gpu: Gpu | None = None
    stream: int = 0
    allocator: Allocator | None = None
    other_streams: tuple[int, ...] = ()  # on which the frameworks of other operands work

    @classmethod
    def on(
        cls, device: int, *operands: Dense | None, stream: int | None = None, allocator: Allocator | None = None
    ) -> Place:
        """Gives a place on `device`. `stream` defaults to the current one of the first operand with one, or CuPy's."""
        if device == CPU:
            return cls()
        gpu = open_gpu(device)
        if stream is not None:
            return cls(gpu, stream, allocator)
        return cls._on_first_of(gpu, _current_streams(gpu, operands) or [gpu.current_stream()], allocator)

    @classmethod
    def for_own_result(cls, device: int, *operands: Dense | None) -> Place:
        """Gives the place for work whose results are arrays of NumPy or CuPy, whatever the operands are."""
        if device == CPU:
            return cls()
        gpu = open_gpu(device)
        return cls._on_first_of(gpu, [gpu.current_stream(), *_current_streams(gpu, operands)], None)

    @classmethod
    def _on_first_of(cls, gpu: Gpu, streams: list[int], allocator: Allocator | None) -> Place:
        if len(streams) == 1 or not (others := {*streams} - {streams[0]}):
            return cls(gpu, streams[0], allocator)
        for stream in streams:
            if gpu.is_capturing(stream):  # a graph must get the work, and cannot wait for a stream outside it
                return cls(gpu, stream, allocator)
        return cls(gpu, streams[0], allocator, tuple(others))

    @property
    def device(self) -> int:
        return self.gpu.index if self.gpu else CPU

    @property
    def xp(self) -> Any:
        return self.gpu.xp if self.gpu else np

    def allocating(self, doing: str) -> AbstractContextManager[Any]:
        """Gives a context for work that allocates, which yields the array module. `doing` names the work in errors."""
        if not self.gpu:
            return _allocating_on_host(doing)
        allocating = self.gpu.allocating(self.stream, doing, self.allocator)
        return self._in_order(allocating) if self.other_streams else allocating

    def in_order(self) -> AbstractContextManager[None]:
        """Orders work after what the other streams have queued and before what they queue later, like `allocating`."""
        return self._in_order(_NOTHING_TO_DO) if self.other_streams else _NOTHING_TO_DO

    @contextmanager
    def _in_order(self, inner: AbstractContextManager[Any]) -> Iterator[Any]:
        assert self.gpu
        for other in self.other_streams:
            self.gpu.order(other, self.stream)
        try:
            with inner as entered:
                yield entered
        finally:
            for other in self.other_streams:
                self.gpu.order(self.stream, other)

    def result(self, shape: int | tuple[int, ...], dtype: DType) -> Array:
        """Gives a new array that does not count as workspace. Call while `allocating`."""
        with self.gpu.making_results() if self.gpu else nullcontext():
            return self.xp.empty(shape, dtype)

    def empty_like_kind(self, kind: Dense, shape: tuple[int, ...], dtype: DType) -> tuple[Any, Array]:
        """Gives a new array of the framework of `kind`, which is here, and the same memory as NumPy's or CuPy's."""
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
        """Brings a user's array here, sharing its memory if it is here already. Call while `allocating`."""
        if dense.device in (CPU, self.device):
            return self.bring(dense.framework.read(dense))
        with Place.on(dense.device, dense).allocating("copying an array from the GPU"):
            on_host = dense.framework.read(dense).get()
        return self.bring(on_host)

    def deliver(self, values: Array, model: Dense, out: Dense | None) -> Any:
        """Writes a result that is here to `out`, or gives it as an array like `model`. Call while `allocating`."""
        values = values.get() if self.gpu and (out or model).device == CPU else values
        if out:
            out.framework.write(out, values)
            return out.source
        return values[()] if model.framework is NUMPY and not values.ndim else model.framework.adopt(values, model)

    def finish_reading(self, dense: Dense) -> None:
        """Waits if the array's framework would not. Call it after queueing the last work on what `fetch` gave."""
        if dense.device != CPU and not dense.is_stream_ordered:
            self.wait()  # JAX may overwrite a donated array, whoever holds it, and heeds no stream of ours

    def bring(self, array: Array) -> Array:
        """Gives an array that is on the host, or here already, as an array here. Call while `allocating`."""
        if self.gpu and isinstance(array, np.ndarray):
            return self.gpu.xp.asarray(array, blocking=True)  # the user may change it as soon as we return
        return array
