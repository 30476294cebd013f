"""PyTorch's dense tensors."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays.base import ALIGNMENT, Array, Dense, DType, StreamFramework, refuse_repeats
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.numbers.subnormals import with_signs
from plait._runtime.pytorch.private import internals, transforms
from plait._runtime.versions import require_version

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_BEYOND_ANY_OFFSET = 1 << 42  # in bytes, of a tensor in its storage
NOT_TRACEABLE = (
    "torch.jit.trace, torch.export, make_fx and fake tensors cannot record a call of plait; use torch.compile, "
    "or put A.to_torch() in a module's buffer (register_buffer) in the place of the matrix"
)


class PyTorch(StreamFramework):
    def __init__(self, torch: Any) -> None:
        require_version("PyTorch", torch.__version__, "2.3", "to take its tensors")
        self._torch, self._tensor, own = torch, torch.Tensor, internals()
        self._is_jit_tracing, self._count_modes = own.is_jit_tracing, own.count_modes
        self._is_transformed, self._is_zero, self._forward_level = own.is_transformed, own.is_zero, own.forward_level
        self.dense_layout, self._is_grad_enabled = torch.strided, torch.is_grad_enabled
        self._device, self._raw_stream = cache(partial(torch.device, "cuda")), cache(own.stream_reader)
        self._models: dict[tuple[int, DType], Any] = {}  # an empty tensor for each GPU and dtype
        self._plain_types = torch.Tensor, torch.nn.Parameter
        # Without this, a backward pass that saved `out` would use its new values without a word.
        self._note_writes = own.increment_versions
        names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
        self._to_numpy = {getattr(torch, name): np.dtype(name) for name in names.split()}
        self._from_numpy = {dtype: own for own, dtype in self._to_numpy.items()}

    def describe(self, array: Any) -> Dense:
        if self._is_jit_tracing() or self._count_modes():
            refuse_tracing()
        if type(array) is not self._tensor:
            self._refuse_wrapper(type(array))
        dtype = self._to_numpy.get(array.dtype)
        if dtype is None and array.dtype is self._torch.bfloat16:
            dtype = self._learn_bfloat16()
        if dtype is None or array.layout is not self._torch.strided:
            raise InvalidTypeError(
                f"a dense tensor of a type that NumPy has was expected, but this is {array.layout}, {array.dtype}; "
                "convert it with .to_dense() or .float()"
            )
        if array.is_nested:
            raise InvalidTypeError("the tensor is nested; pass each of its parts, or pad it with .to_padded_tensor()")
        if self._is_transformed(array):
            raise transformed()
        refuse_gradient(array)
        if not (array.is_cuda or array.is_cpu):
            raise InvalidValueError(f"the tensor is on {array.device}; plait works on the CPU and NVIDIA GPUs")
        shape, address = tuple(array.shape), _address_of(array)
        if not address and 0 not in shape and not self._is_zero(array):
            raise InvalidValueError(
                "the tensor's memory has been freed, as FSDP does with a parameter between its uses; gather it first"
            )
        if not array.is_cuda:
            return Dense(self, array, shape, dtype, CPU)
        address = 0 if array.is_conj() or array.is_neg() else address
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return Dense(self, array, shape, dtype, array.get_device(), address, strides)

    def _refuse_wrapper(self, kind: Any) -> None:
        """Refuses a subclass that dispatches operations by itself, since it may keep its elements anywhere."""
        if kind.__torch_dispatch__ is not self._tensor.__torch_dispatch__:
            raise InvalidTypeError(
                f"a {kind.__name__} wraps other tensors, and has no elements that plait could read; pass a plain "
                "tensor, such as a DTensor's .to_local() or .full_tensor()"
            )

    def _learn_bfloat16(self) -> DType:
        from ml_dtypes import bfloat16  # few programs need it

        dtype = self._to_numpy[self._torch.bfloat16] = np.dtype(bfloat16)
        return dtype

    def default_dtype(self) -> DType:
        own = self._torch.get_default_dtype()
        return self._to_numpy[own] if own in self._to_numpy else self._learn_bfloat16()

    def _own(self, dtype: DType) -> Any:
        return self._torch.bfloat16 if dtype.kind == "V" else self._from_numpy[dtype]

    def signature_of(self, array: Any) -> tuple[tuple[Any, ...], int]:
        is_plain = type(array) in self._plain_types and not (array.requires_grad and self._is_grad_enabled())
        if not is_plain or self._forward_level() >= 0 or self._is_jit_tracing() or self._count_modes():
            self.describe(array)
        try:
            address, shape = array.data_ptr(), array.shape
        except RuntimeError:
            self.describe(array)  # which says that it is sparse, nested or transformed
            raise
        if address < _BEYOND_ANY_OFFSET and not (address := _address_of(array)):
            self.describe(array)
        dtype = array.dtype
        flags = dtype.is_complex and array.is_conj(), array.is_neg(), not address
        return (self, shape, array.stride(), dtype, array.device, address % ALIGNMENT, flags), address

    def free_bytes(self, gpu: Gpu) -> int:
        cuda = self._torch.cuda
        return gpu.unclaimed_bytes() + cuda.memory_reserved(gpu.index) - cuda.memory_allocated(gpu.index)

    def memory_of(self, dense: Dense) -> tuple[int, bool, bool]:
        return _address_of(dense.source), dense.source.is_conj(), dense.source.is_neg()

    def read(self, dense: Dense) -> Array:
        tensor = dense.source
        if self._is_zero(tensor):  # some gradients are such zeros, which have no memory
            return (np if dense.device == CPU else open_gpu(dense.device).xp).zeros(dense.shape, dense.dtype)
        if dense.device == CPU:
            try:
                if tensor.dtype is self._torch.bfloat16:
                    return tensor.detach().resolve_neg().view(self._torch.int16).numpy().view(dense.dtype)
                return tensor.numpy(force=True)
            except RuntimeError:
                _refuse_transform()
                raise
        return with_signs(self._stored(dense), tensor.is_conj(), tensor.is_neg())

    def stored_on_host(self, dense: Dense) -> tuple[Array, bool]:
        is_conjugate = dense.source.is_conj()
        return self.read(self.describe(dense.source.conj()) if is_conjugate else dense), is_conjugate

    def _stored(self, dense: Dense) -> Array:
        tensor = dense.source
        return open_gpu(dense.device).array_at(tensor.data_ptr(), dense.shape, dense.dtype, dense.strides, tensor)

    def prepare_to_write(self, dense: Dense) -> None:
        if self._is_zero(dense.source):
            raise InvalidValueError("out is one of PyTorch's zero tensors, which have no memory; clone it")
        if 0 in (strides := dense.source.stride()):
            refuse_repeats(dense.shape, strides)
        if dense.device == CPU and dense.source.is_inference() and not self._torch.is_inference_mode_enabled():
            raise InvalidValueError("out was made in inference mode, and cannot be written outside it; clone it")
        self._note_writes((dense.source,))

    def note_write(self, array: Any) -> None:
        self._note_writes((array,))

    def reads_a_copy(self, dense: Dense) -> bool:
        return dense.source.is_conj() or dense.source.is_neg()

    def write(self, dense: Dense, values: Array) -> None:
        tensor = dense.source
        if dense.device == CPU:
            tensor.copy_(self.adopt(values, dense))
        else:
            self._stored(dense)[...] = with_signs(values, tensor.is_conj(), tensor.is_neg())

    def permuted(self, array: Any, axes: list[int]) -> Any:
        return array.permute(axes)

    def stacked(self, arrays: list[Any]) -> Any:
        return self._torch.stack(arrays)

    def adopt(self, values: Array, like: Dense) -> Any:
        if like.device != CPU:  # a copy, since CuPy would lend the memory again without regard to PyTorch's streams
            gpu = open_gpu(like.device)
            tensor = self.empty(gpu, values.shape, values.dtype, gpu.current_stream())[0]
            self._stored(self.describe(tensor))[...] = values
            return tensor
        if values.dtype.kind == "V":  # bfloat16, which PyTorch does not take from NumPy
            return self._torch.from_numpy(values.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(values)

    def stream_reader(self, gpu: Gpu) -> Callable[[], int]:
        return self._raw_stream(gpu.index)

    def current_stream(self, gpu: Gpu) -> int:
        return self._raw_stream(gpu.index)()

    def address_reader(self, gpu: Gpu, length: int, dtype: DType, writing: bool) -> Callable[[Any], int]:
        plain_types, strided, own_dtype = self._plain_types, self._torch.strided, self._own(dtype)
        device, is_real = self._device(gpu.index), dtype.kind != "c"
        note_writes, forward, level = self._note_writes, internals().forward_state, internals().level_name
        is_jit_tracing, count_modes, is_grad_enabled = self._is_jit_tracing, self._count_modes, self._is_grad_enabled
        last: tuple[Callable[[], Any], int] = (lambda: None, 0)

        def address_of(array: Any) -> int:
            nonlocal last
            seen, address = last
            if not writing and (is_jit_tracing() or count_modes()):
                return 0
            # The same tensor on the same memory may have been reshaped in place, but is still on its device.
            if not (seen() is array is not None and array.data_ptr() == address):
                if type(array) not in plain_types or array.layout is not strided or array.device != device:
                    return 0
                if array.is_neg() or array.is_nested or not (address := _address_of(array)):
                    return 0
                last = weakref.ref(array), address
            if array.dtype is not own_dtype or array.numel() != length or array.stride() != (1,):
                return 0
            if (array.requires_grad and is_grad_enabled()) or forward[level] >= 0 or (not is_real and array.is_conj()):
                return 0
            if writing:
                note_writes((array,))
            return address

        return address_of

    def _model(self, gpu: Gpu, dtype: DType) -> Any:
        if (model := self._models.get((gpu.index, dtype))) is None:
            model = self._torch.empty(0, dtype=self._own(dtype), device=self._device(gpu.index))
            if type(model) is self._tensor and not self._is_transformed(model):  # as it may be under a mode
                self._models[gpu.index, dtype] = model
        return model

    def array_maker(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> Callable[[], tuple[Any, int]]:
        # It parses numbers faster than a tuple, and has no keywords.
        make = partial(self._model(gpu, dtype).new_empty, *shape or [()])
        return lambda: (tensor := make(), tensor.data_ptr())

    def empty(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType, stream: int) -> tuple[Any, int]:
        cuda, make = self._torch.cuda, self.array_maker(gpu, shape, dtype)
        try:
            if stream == self._raw_stream(gpu.index)():
                return make()
            with cuda.stream(cuda.ExternalStream(stream, gpu.index) if stream else cuda.default_stream(gpu.index)):
                return make()
        except cuda.OutOfMemoryError as error:
            raise MemoryError(str(error).partition(". GPU")[0]) from None
        except RuntimeError:
            _refuse_transform()
            raise

    def strided_maker(
        self, gpu: Gpu, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, zeros: bool
    ) -> Callable[[], tuple[Any, int]]:
        make = partial(self._model(gpu, dtype).new_empty_strided, shape, strides)
        return lambda: (tensor := make().zero_() if zeros else make(), tensor.data_ptr())


def _refuse_transform() -> None:
    """Under `torch.func.grad`, even a plain tensor's alias and a new tensor have no memory."""
    if transforms().are_active():
        raise transformed() from None


def _address_of(tensor: Any) -> int:
    """Gives 0 for a tensor whose storage has no memory, whatever its offset in it."""
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:  # it has not even a storage
        raise transformed() from None
    return address if address >= _BEYOND_ANY_OFFSET or address != tensor.storage_offset() * tensor.itemsize else 0


def refuse_tracing() -> None:
    """Refuses the tracers that record only PyTorch's own operations: plait's result would become a constant."""
    if internals().is_recording():
        raise InvalidValueError(NOT_TRACEABLE)


def refuse_gradient(tensor: Any) -> None:
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    has_tangent = internals().forward_level() >= 0 and forward.unpack_dual(tensor).tangent is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        raise dropped_gradient()


def dropped_gradient() -> InvalidValueError:
    return InvalidValueError(
        "the tensor requires a gradient, which this call would drop. multiply, @, sampled_multiply, sampled_add, "
        "softmax, triangular_solve, add, einsum and linalg.solve record one for backward(), in dense tensors and in "
        "the values of A.with_values(tensor) or from_coo; but not in forward mode, in a plan, in plait.distributed, "
        "or with out= or stream=. Where none is wanted, pass tensor.detach(), or call under torch.no_grad()"
    )


def transformed() -> InvalidValueError:
    return InvalidValueError(
        "this call cannot work on the tensors of torch.func's transforms. grad and vmap go through the calls that have "
        "gradients, but not through plans, out=, conversions, set_values, preconditioners, your own operators, or "
        "mapped indices. Make this call outside the transformed function. Inside, give a matrix its values by "
        "A.with_values(tensor), and do not keep it beyond the function"
    )


def no_forward_mode() -> InvalidValueError:
    return InvalidValueError(
        "plait has no forward mode, which torch.func's jvp, jacfwd, hessian and linearize need; use vjp or jacrev, "
        "and jacrev(jacrev(f)) for a Hessian"
    )
