"""PyTorch's dense tensors."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays.base import ALIGNMENT, Array, Dense, DType, StreamFramework, refuse_repeats
from plait._runtime.devices import CPU, open_gpu

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu


class PyTorch(StreamFramework):
    def __init__(self, torch: Any) -> None:
        self._torch, self._forward = torch, torch.autograd.forward_ad
        self._is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
        self.dense_layout = torch.strided
        # Without this, a backward pass that saved `out` would use its new values without a word.
        self._note_write = torch.autograd.graph.increment_version
        names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
        self._to_numpy = {getattr(torch, name): np.dtype(name) for name in names.split()}
        self._from_numpy = {dtype: own for own, dtype in self._to_numpy.items()}

    def describe(self, array: Any) -> Dense:
        dtype = self._to_numpy.get(array.dtype)
        if dtype is None and array.dtype is self._torch.bfloat16:
            dtype = self._learn_bfloat16()
        if dtype is None or array.layout is not self._torch.strided:
            raise InvalidTypeError(
                f"a dense tensor of a type that NumPy has was expected, but this is {array.layout}, {array.dtype}; "
                "convert it with .to_dense() or .float()"
            )
        if self._is_transformed(array):
            raise transformed()
        refuse_gradient(array)
        shape = tuple(array.shape)
        if not array.is_cuda:
            if not array.is_cpu:
                raise InvalidValueError(f"the tensor is on {array.device}; plait works on the CPU and NVIDIA GPUs")
            return Dense(self, array, shape, dtype, CPU)
        address = 0 if array.is_conj() or array.is_neg() else array.data_ptr()
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return Dense(self, array, shape, dtype, array.get_device(), address, strides)

    def _learn_bfloat16(self) -> DType:
        from ml_dtypes import bfloat16  # few programs need it

        dtype = self._to_numpy[self._torch.bfloat16] = np.dtype(bfloat16)
        return dtype

    def _own(self, dtype: DType) -> Any:
        return self._torch.bfloat16 if dtype.kind == "V" else self._from_numpy[dtype]

    def glance(self, array: Any) -> tuple[Hashable, int]:
        if array.requires_grad or self._forward._current_level >= 0 or array.layout is not self._torch.strided:
            self.describe(array)
        address = array.data_ptr()
        signs = array.is_conj(), array.is_neg()
        return (self, array.shape, array.stride(), array.dtype, array.device, address % ALIGNMENT, signs), address

    def free_bytes(self, gpu: Gpu) -> int:
        cuda = self._torch.cuda
        return gpu.unclaimed_bytes() + cuda.memory_reserved(gpu.index) - cuda.memory_allocated(gpu.index)

    def memory_of(self, dense: Dense) -> tuple[int, bool, bool]:
        return dense.source.data_ptr(), dense.source.is_conj(), dense.source.is_neg()

    def read(self, dense: Dense) -> Array:
        tensor = dense.source
        if dense.device == CPU:
            if tensor.dtype is self._torch.bfloat16:
                return tensor.detach().resolve_neg().view(self._torch.int16).numpy().view(dense.dtype)
            return tensor.numpy(force=True)
        return self._apply_lazy_signs(tensor, self._stored(dense))

    def stored_on_host(self, dense: Dense) -> tuple[Array, bool]:
        is_conjugate = dense.source.is_conj()
        return self.read(self.describe(dense.source.conj()) if is_conjugate else dense), is_conjugate

    def _stored(self, dense: Dense) -> Array:
        tensor = dense.source
        return open_gpu(dense.device).array_at(tensor.data_ptr(), dense.shape, dense.dtype, dense.strides, tensor)

    def _apply_lazy_signs(self, tensor: Any, array: Array) -> Array:
        array = array.conj() if tensor.is_conj() else array
        return -array if tensor.is_neg() else array

    def prepare_to_write(self, dense: Dense) -> None:
        if 0 in (strides := dense.source.stride()):
            refuse_repeats(dense.shape, strides)
        if dense.device == CPU and dense.source.is_inference() and not self._torch.is_inference_mode_enabled():
            raise InvalidValueError("out was made in inference mode, and cannot be written outside it; clone it")
        self._note_write(dense.source)

    def note_write(self, array: Any) -> None:
        self._note_write(array)

    def reads_a_copy(self, dense: Dense) -> bool:
        return dense.source.is_conj() or dense.source.is_neg()

    def write(self, dense: Dense, values: Array) -> None:
        tensor = dense.source
        if dense.device == CPU:
            tensor.copy_(self.adopt(values, dense))
        else:
            self._stored(dense)[...] = self._apply_lazy_signs(tensor, values)

    def adopt(self, values: Array, like: Dense) -> Any:
        if values.dtype.kind == "V":  # bfloat16, which PyTorch does not take from NumPy
            return self._torch.from_numpy(values.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(values)

    def stream_reader(self, gpu: Gpu) -> Callable[[], int]:
        return partial(self._torch._C._cuda_getCurrentRawStream, gpu.index)  # the public call outlasts a launch

    def address_reader(self, gpu: Gpu, length: int, dtype: DType, writing: bool) -> Callable[[Any], int]:
        tensor, strided, own_dtype = self._torch.Tensor, self._torch.strided, self._own(dtype)
        device, is_real = self._torch.device("cuda", gpu.index), dtype.kind != "c"
        note_write, forward = self._note_write, self._forward
        last: tuple[Callable[[], Any], int] = (lambda: None, 0)

        def address_of(array: Any) -> int:
            nonlocal last
            seen, address = last
            # The same tensor on the same memory may have been reshaped in place, but is still on its device.
            if not (seen() is array is not None and array.data_ptr() == address):
                if type(array) is not tensor or array.layout is not strided or array.device != device or array.is_neg():
                    return 0
                last = weakref.ref(array), (address := array.data_ptr())
            if array.dtype is not own_dtype or array.numel() != length or array.stride() != (1,) or array.requires_grad:
                return 0
            if forward._current_level >= 0 or (not is_real and array.is_conj()):
                return 0
            if writing:
                note_write(array)
            return address

        return address_of

    def array_maker(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> Callable[[], tuple[Any, int]]:
        empty, own_dtype, device = self._torch.empty, self._own(dtype), self._torch.device("cuda", gpu.index)
        make = partial(empty, *shape or [()], dtype=own_dtype, device=device)  # it parses numbers faster than a tuple
        return lambda: (tensor := make(), tensor.data_ptr())

    def empty(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType, stream: int) -> tuple[Any, int]:
        cuda, other_stream = self._torch.cuda, None
        if stream != self.current_stream(gpu):
            other_stream = cuda.ExternalStream(stream, gpu.index) if stream else cuda.default_stream(gpu.index)
        try:
            with nullcontext() if other_stream is None else cuda.stream(other_stream):
                return self.array_maker(gpu, shape, dtype)()
        except cuda.OutOfMemoryError as error:
            raise MemoryError(str(error).partition(". GPU")[0]) from None


def refuse_gradient(tensor: Any) -> None:
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    has_tangent = forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        raise dropped_gradient()


def dropped_gradient() -> InvalidValueError:
    return InvalidValueError(
        "the tensor requires a gradient, which this call would drop. multiply, @, sampled_multiply, triangular_solve, "
        "add and einsum record one for backward(), in dense tensors and in the values of A.with_values(tensor); but "
        "not in forward mode, in a plan, in plait.distributed, or with out= or stream=. "
        "Where none is wanted, pass tensor.detach(), or call under torch.no_grad()"
    )


def transformed() -> InvalidValueError:
    return InvalidValueError("torch.func's transforms cannot see into plait; use backward() or torch.autograd.grad")
