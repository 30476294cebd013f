"""Dense arrays of NumPy, CuPy, PyTorch and JAX, read where they lie. No framework is imported for this."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.devices import CPU, open_gpu

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

Array: TypeAlias = Any  # NumPy's or CuPy's
DType: TypeAlias = np.dtype[Any]


class Dense:
    """What plait knows of a user's array. `address` is 0 unless a kernel can use the memory as it is."""

    __slots__ = ("address", "device", "dtype", "framework", "shape", "source", "stride")

    def __init__(
        self,
        framework: Framework,
        source: Any,
        shape: tuple[int, ...],
        dtype: DType,
        device: int,
        address: int = 0,
        stride: int = 0,
    ) -> None:
        self.framework = framework
        self.source = source
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.address = address
        self.stride = stride  # of a vector, in bytes


class Framework:
    """NumPy, and the base of the others. Call all but `describe` and `current_stream` on the GPU that works."""

    has_streams = False  # whether it frees GPU memory in the order of a stream that plait can use, and has `empty`

    def describe(self, array: Any) -> Dense:
        if not array.dtype.isnative:
            return Dense(self, array, array.shape, array.dtype.newbyteorder("="), CPU)
        return Dense(self, array, array.shape, array.dtype, CPU)

    def current_stream(self, gpu: Gpu) -> int:
        return gpu.current_stream()

    def read(self, dense: Dense) -> Array:
        """The array as NumPy's or CuPy's, sharing its memory wherever that can be."""
        return np.asarray(dense.source, dense.dtype)

    def prepare_to_write(self, dense: Dense) -> None:
        if not dense.source.flags.writeable:
            raise InvalidValueError("out is read-only; pass an array that can be written, or leave out= away")
        _refuse_repeats(dense.shape, dense.source.strides)

    def write(self, dense: Dense, values: Array) -> None:
        """Copies in `values`, which are on the same device."""
        dense.source[...] = values

    def adopt(self, values: Array, like: Dense) -> Any:
        """`values`, which are on the device of `like`, as an array of this framework."""
        return values

    def empty(self, gpu: Gpu, length: int, dtype: DType, stream: int) -> tuple[Any, int]:
        """A new vector that work on `stream` may fill at once, and its address."""
        raise NotImplementedError


class _CuPy(Framework):
    has_streams = True

    def __init__(self, cupy: Any) -> None:
        self._ndarray = cupy.ndarray

    def describe(self, array: Any) -> Dense:
        shape, dtype, memory = array.shape, array.dtype, array.data
        address, stride = memory.ptr, array.strides[0] if shape else 0
        if (address | stride) % (dtype.itemsize or 1):
            address = 0
        return Dense(self, array, shape, dtype, memory.device_id, address, stride)

    def read(self, dense: Dense) -> Array:
        if dense.address or len(dense.shape) != 1 or not dense.shape[0]:
            return dense.source
        return self._bytes(dense.source).copy().view(dense.dtype)[:, 0]

    def prepare_to_write(self, dense: Dense) -> None:
        if not dense.stride:
            _refuse_repeats(dense.shape, (0,))

    def write(self, dense: Dense, values: Array) -> None:
        self._bytes(dense.source)[...] = self._bytes(values)

    def _bytes(self, vector: Any) -> Array:
        # Even CuPy's own kernels fault on a misaligned element.
        return self._ndarray((len(vector), vector.itemsize), np.uint8, vector.data, (vector.strides[0], 1))

    def empty(self, gpu: Gpu, length: int, dtype: DType, stream: int) -> tuple[Any, int]:
        if stream == gpu.current_stream():
            vector = self._ndarray(length, dtype)
        else:
            with gpu.cupy_stream(stream):
                vector = self._ndarray(length, dtype)
        return vector, vector.data.ptr


class _PyTorch(Framework):
    has_streams = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
        self._to_numpy = {getattr(torch, name): np.dtype(name) for name in names.split()}
        self._from_numpy = {dtype: own for own, dtype in self._to_numpy.items()}

    def describe(self, array: Any) -> Dense:
        dtype = self._to_numpy.get(array.dtype)
        if dtype is None or array.layout is not self._torch.strided:
            raise InvalidTypeError(
                f"a dense tensor of a type that NumPy has was expected, but this is {array.layout}, {array.dtype}; "
                "convert it with .to_dense() or .float()"
            )
        refuse_gradient(array)
        shape = tuple(array.shape)
        if not array.is_cuda:
            if not array.is_cpu:
                raise InvalidValueError(f"the tensor is on {array.device}; plait works on the CPU and NVIDIA GPUs")
            return Dense(self, array, shape, dtype, CPU)
        address = 0 if array.is_conj() or array.is_neg() else array.data_ptr()
        stride = array.stride()[0] * dtype.itemsize if shape else 0
        return Dense(self, array, shape, dtype, array.get_device(), address, stride)

    def current_stream(self, gpu: Gpu) -> int:
        return self._torch._C._cuda_getCurrentRawStream(gpu.index)  # the public call takes longer than a launch

    def read(self, dense: Dense) -> Array:
        tensor = dense.source
        if dense.device == CPU:
            return tensor.numpy(force=True)
        strides = tuple(stride * dense.dtype.itemsize for stride in tensor.stride())
        array = open_gpu(dense.device).array_at(tensor.data_ptr(), dense.shape, dense.dtype, strides, tensor)
        return self._apply_lazy_signs(tensor, array)

    def _apply_lazy_signs(self, tensor: Any, array: Array) -> Array:
        array = array.conj() if tensor.is_conj() else array
        return -array if tensor.is_neg() else array

    def prepare_to_write(self, dense: Dense) -> None:
        if not dense.stride:
            _refuse_repeats(dense.shape, dense.source.stride())
        # Autograd must learn of the write, or it would differentiate through the old values' place.
        if not dense.source.is_inference():
            self._torch.autograd.graph.increment_version(dense.source)

    def write(self, dense: Dense, values: Array) -> None:
        tensor = dense.source
        if dense.device == CPU:
            tensor.copy_(self._torch.from_numpy(values))
        else:
            memory = open_gpu(dense.device).array_at(
                tensor.data_ptr(), dense.shape, dense.dtype, (dense.stride,), tensor
            )
            memory[...] = self._apply_lazy_signs(tensor, values)

    def adopt(self, values: Array, like: Dense) -> Any:
        return self._torch.from_numpy(values)

    def empty(self, gpu: Gpu, length: int, dtype: DType, stream: int) -> tuple[Any, int]:
        torch = self._torch
        try:
            if stream == self.current_stream(gpu):
                vector = torch.empty(length, dtype=self._from_numpy[dtype], device=gpu.index)
            else:
                own = torch.cuda.ExternalStream(stream, gpu.index) if stream else torch.cuda.default_stream(gpu.index)
                with torch.cuda.stream(own):
                    vector = torch.empty(length, dtype=self._from_numpy[dtype], device=gpu.index)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error).partition(". GPU")[0]) from None
        return vector, vector.data_ptr()


class _Jax(Framework):
    """JAX has no current stream and no writes, so its arrays pass through DLPack, which orders the streams."""

    def __init__(self, jax: Any) -> None:
        self._jax = jax

    def describe(self, array: Any) -> Dense:
        if isinstance(array, self._jax.core.Tracer):
            raise InvalidTypeError("a traced JAX array has no values yet; call plait outside jit, grad and vmap")
        device, *others = array.devices()
        if others or device.platform not in ("cpu", "gpu"):
            raise InvalidValueError(f"the JAX array is on {array.devices()}; put it on the CPU or on one NVIDIA GPU")
        index = CPU if device.platform == "cpu" else device.local_hardware_id
        return Dense(self, array, array.shape, array.dtype, index)

    def read(self, dense: Dense) -> Array:
        if dense.device == CPU:
            return np.asarray(dense.source)
        gpu = open_gpu(dense.device)
        return gpu.xp.from_dlpack(dense.source)

    def prepare_to_write(self, dense: Dense) -> None:
        raise InvalidTypeError("out is a JAX array, which cannot be written; leave out= away and use the result")

    def adopt(self, values: Array, like: Dense) -> Any:
        with self._jax.enable_x64(True):  # or JAX would round a float64 result without a word
            if like.device == CPU:
                return self._jax.device_put(values, next(iter(like.source.devices())))
            return self._jax.dlpack.from_dlpack(values)


NUMPY = Framework()
_frameworks: dict[type, Framework] = {np.ndarray: NUMPY}
_FOREIGN = (("cupy", "ndarray", _CuPy), ("torch", "Tensor", _PyTorch), ("jax", "Array", _Jax))


def describe(array: Any, role: str) -> Dense:
    """`role` names the array in errors."""
    framework = _frameworks.get(type(array)) or framework_of(array)
    if framework:
        return framework.describe(array)
    if isinstance(array, list | tuple | range) and role != "out":
        try:
            return NUMPY.describe(np.asarray(array))
        except ValueError as error:
            raise InvalidValueError(f"{role} is not an array of numbers: {error}") from None
    raise InvalidTypeError(f"{role} is a {type(array).__name__}; pass an array of NumPy, CuPy, PyTorch or JAX")


def framework_of(array: Any) -> Framework | None:
    kind = type(array)
    if kind not in _frameworks:
        if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
            _frameworks[kind] = NUMPY
        for name, base, framework in _FOREIGN:
            if (module := sys.modules.get(name)) and isinstance(array, getattr(module, base)):
                _frameworks[kind] = framework(module)
    return _frameworks.get(kind)


def refuse_gradient(tensor: Any) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise InvalidValueError(
            "the tensor requires a gradient, which plait does not compute; pass tensor.detach(), "
            "or call under torch.no_grad()"
        )


def _refuse_repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if any(extent > 1 and not stride for extent, stride in zip(shape, strides, strict=True)):
        raise InvalidValueError("out is broadcast, so its elements share memory; pass an array of its own")
