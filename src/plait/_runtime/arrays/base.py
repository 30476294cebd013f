"""What plait needs of an array library, and how NumPy gives it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from plait._errors import InvalidValueError
from plait._runtime.devices import CPU

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

Array: TypeAlias = Any  # NumPy's or CuPy's
DType: TypeAlias = np.dtype[Any]

ALIGNMENT = 16  # the widest load of a kernel. Some releases of cuSPARSE fault on an operand with less.


class Dense:
    """A `Dense` describes a user's array. `address` is 0 unless a kernel can use the memory as it is."""

    __slots__ = ("address", "device", "dtype", "framework", "shape", "source", "strides")

    def __init__(
        self,
        framework: Framework,
        source: Any,
        shape: tuple[int, ...],
        dtype: DType,
        device: int,
        address: int = 0,
        strides: tuple[int, ...] = (),
    ) -> None:
        self.framework = framework
        self.source = source
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.address = address
        self.strides = strides  # on a GPU, in bytes

    def stand_in(self, device: int) -> Dense:
        """Gives a `Dense` of the same framework and dtype, as if it were on `device`. It holds no memory."""
        return Dense(self.framework, None, (), self.dtype, device)

    def transposed(self) -> Dense:
        return self.framework.describe(self.source.T)

    @property
    def is_stream_ordered(self) -> bool:
        """Says whether its framework keeps its memory until the work queued on the current stream is done."""
        return self.device != CPU and isinstance(self.framework, StreamFramework)


class Framework:
    """This adapts NumPy, and is the base of the others. On a GPU, call all but `describe` while `allocating` there."""

    dense_layout: Any = None  # the attribute `layout` of a dense array, if sparse ones are of the same class
    is_immutable = False

    def describe(self, array: Any) -> Dense:
        if not array.dtype.isnative:
            return Dense(self, array, array.shape, array.dtype.newbyteorder("="), CPU)
        return Dense(self, array, array.shape, array.dtype, CPU)

    def default_dtype(self) -> DType:
        """Gives the type of its new arrays of ones."""
        return np.dtype(np.float64)

    def signature_of(self, array: Any) -> tuple[tuple[Any, ...], int]:
        """Gives a key shared by arrays that differ only in memory, and the address. It is quicker than `describe`.

        The key starts with the framework and the shape.
        """
        return (self, array.shape, array.strides, array.dtype), 0

    def read(self, dense: Dense) -> Array:
        """Gives the array as NumPy's or CuPy's, sharing its memory where possible."""
        return np.asarray(dense.source, dense.dtype)

    def stored_on_host(self, dense: Dense) -> tuple[Array, bool]:
        """Gives what is stored, in its own byte order (unlike `read`), and whether the array is its conjugate."""
        return np.asarray(dense.source), False

    def prepare_to_write(self, dense: Dense) -> None:
        if not dense.source.flags.writeable:
            raise InvalidValueError("out is read-only; pass an array that can be written, or leave out= away")
        refuse_repeats(dense.shape, dense.source.strides)

    def reads_a_copy(self, dense: Dense) -> bool:
        """Says whether `read` gives a copy of this array, which is on the host, and not its own memory."""
        return not dense.source.dtype.isnative

    def write(self, dense: Dense, values: Array) -> None:
        """Copies `values`, which are on the same device, into the array."""
        dense.source[...] = values

    def permuted(self, array: Any, axes: list[int]) -> Any:
        return array.transpose(axes)

    def stacked(self, arrays: list[Any]) -> Any:
        return np.stack(arrays)  # which CuPy's arrays pass on to CuPy

    def adopt(self, values: Array, like: Dense) -> Any:
        """Gives `values`, which are on the device of `like`, as an array of this framework."""
        return values


class StreamFramework(Framework, ABC):
    """Such a framework frees GPU memory in the order of a stream that plait can use.

    The functions that it gives run on every call, so all that can be is worked out beforehand.
    """

    @abstractmethod
    def stream_reader(self, gpu: Gpu) -> Callable[[], int]:
        """Gives a function that returns the current stream."""

    @abstractmethod
    def address_reader(self, gpu: Gpu, length: int, dtype: DType, writing: bool) -> Callable[[Any], int]:
        """Gives a function that finds the address of a contiguous, aligned vector of just this kind, or else 0."""

    @abstractmethod
    def array_maker(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> Callable[[], tuple[Any, int]]:
        """Gives a function that returns a new array for work on the current stream, and its address."""

    @abstractmethod
    def empty(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType, stream: int) -> tuple[Any, int]:
        """Gives a new array for work on `stream`, and its address."""

    @abstractmethod
    def strided_maker(
        self, gpu: Gpu, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, zeros: bool
    ) -> Callable[[], tuple[Any, int]]:
        """Works as `array_maker` does, for an array whose `strides`, in elements, leave no gaps."""

    def note_write(self, array: Any) -> None:
        """Does the part of `prepare_to_write` that each call needs, for an array like one that has passed it."""

    def free_bytes(self, gpu: Gpu) -> int:
        """Gives the bytes that this framework's new arrays can take on the GPU."""
        return gpu.free_bytes()

    def memory_of(self, dense: Dense) -> tuple[int, bool, bool]:
        """Gives the address, and whether the array is the conjugate and the negative of what is stored there."""
        return dense.address, False, False

    def current_stream(self, gpu: Gpu) -> int:
        return self.stream_reader(gpu)()


def refuse_repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if 0 not in shape and any(extent > 1 and not stride for extent, stride in zip(shape, strides, strict=True)):
        raise InvalidValueError("out is broadcast, so its elements share memory; pass an array of its own")
