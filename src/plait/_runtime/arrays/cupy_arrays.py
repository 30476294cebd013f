"""CuPy's arrays."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._runtime.arrays.base import ALIGNMENT, Array, Dense, DType, StreamFramework, refuse_repeats

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


class CuPy(StreamFramework):
    def __init__(self, cupy: Any) -> None:
        self._ndarray, self._get_current_stream = cupy.ndarray, cupy.cuda.get_current_stream

    def describe(self, array: Any) -> Dense:
        shape, dtype, memory = array.shape, array.dtype, array.data
        address, strides = memory.ptr, array.strides
        if math.gcd(address, *strides) % (dtype.itemsize or 1):
            address = 0
        return Dense(self, array, shape, dtype, memory.device_id, address, strides)

    def signature_of(self, array: Any) -> tuple[tuple[Any, ...], int]:
        address = (memory := array.data).ptr
        return (self, array.shape, array.strides, array.dtype, memory.device_id, address % ALIGNMENT), address

    def read(self, dense: Dense) -> Array:
        if dense.address or 0 in dense.shape:
            return dense.source
        return self._bytes(dense.source).copy().view(dense.dtype)[..., 0]

    def prepare_to_write(self, dense: Dense) -> None:
        if 0 in dense.strides:
            refuse_repeats(dense.shape, dense.strides)

    def write(self, dense: Dense, values: Array) -> None:
        if dense.address:
            dense.source[...] = values
        elif values.size:
            self._bytes(dense.source)[...] = self._bytes(values)

    def _bytes(self, array: Any) -> Array:
        # Even CuPy's own kernels fault on a misaligned element.
        return self._ndarray((*array.shape, array.itemsize), np.uint8, array.data, (*array.strides, 1))

    def stream_reader(self, gpu: Gpu) -> Callable[[], int]:
        get_current_stream, device = self._get_current_stream, gpu.index
        return lambda: get_current_stream(device).ptr

    def address_reader(self, gpu: Gpu, length: int, dtype: DType, writing: bool) -> Callable[[Any], int]:
        ndarray, shape, size, strides, device = self._ndarray, (length,), dtype.itemsize, (dtype.itemsize,), gpu.index
        # A CuPy array never changes its memory or its dtype, but it can be given another shape.
        last: tuple[Callable[[], Any], int] = (lambda: None, 0)

        def address_of(array: Any) -> int:
            nonlocal last
            seen, address = last
            if seen() is array is not None and array.ndim == 1:
                return address
            if type(array) is ndarray and array.shape == shape and array.dtype is dtype and array.strides == strides:
                memory = array.data
                if memory.device_id == device and not (address := memory.ptr) % size:
                    last = weakref.ref(array), address
                    return address
            return 0

        return address_of

    def array_maker(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> Callable[[], tuple[Any, int]]:
        ndarray = self._ndarray
        return lambda: (array := ndarray(shape, dtype), array.data.ptr)

    def empty(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType, stream: int) -> tuple[Any, int]:
        if stream == self._get_current_stream(gpu.index).ptr:
            return (array := self._ndarray(shape, dtype)), array.data.ptr
        with gpu.on_stream(stream):
            return self.array_maker(gpu, shape, dtype)()

    def strided_maker(
        self, gpu: Gpu, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, zeros: bool
    ) -> Callable[[], tuple[Any, int]]:
        ndarray, in_bytes = self._ndarray, tuple(each * dtype.itemsize for each in strides)
        flat = partial(gpu.xp.zeros if zeros else ndarray, math.prod(shape), dtype)
        return lambda: (ndarray(shape, dtype, memory := flat().data, in_bytes), memory.ptr)
