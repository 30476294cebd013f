"""Calls to the CUDA driver, with their statuses turned into errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from plait._errors import DeviceError, OutOfMemoryError


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status."""
    status = result[0]
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the CUDA driver ran out of GPU memory; free some and try again")
    if status:
        raise DeviceError(f"the CUDA driver reports {status.name}: {cuda.cuGetErrorString(status)[1].decode()}")
    return result[-1]


def start_driver() -> tuple[int, list[int]]:
    """The newest CUDA major that the driver serves, and each GPU's architecture."""
    advice = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or pass device='cpu' or device='auto'."
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"a GPU was asked for, but there is no NVIDIA driver (libcuda.so.1). {advice}") from error
    if status:
        raise DeviceError(f"a GPU was asked for, but the driver finds none that it can use ({status.name}). {advice}")
    devices = (check(cuda.cuDeviceGet(index)) for index in range(check(cuda.cuDeviceGetCount())))
    return check(cuda.cuDriverGetVersion()) // 1000, [architecture_of(device) for device in devices]


def attribute(device: Any, name: str) -> int:
    key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cuda.cuDeviceGetAttribute(key, device)))


def architecture_of(device: Any) -> int:
    return 10 * attribute(device, "COMPUTE_CAPABILITY_MAJOR") + attribute(device, "COMPUTE_CAPABILITY_MINOR")


def is_capturing(stream: int) -> bool:
    """Whether `stream` records a CUDA graph. The default stream cannot."""
    if not stream:
        return False
    status, state = result = cuda.cuStreamIsCapturing(stream)
    if status:
        check(result)
    return bool(state)


@contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread allocate, query and wait without breaking a graph capture on some other stream."""
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(previous)


class Context:
    """A GPU's primary context, which CuPy and PyTorch use too."""

    def __init__(self, device: Any, is_default: bool) -> None:
        self._handle = check(cuda.cuDevicePrimaryCtxRetain(device))
        self._is_default = is_default
        self.address = int(self._handle)

    @contextmanager
    def made_current(self) -> Iterator[None]:
        # A new thread has no context. Once CuPy has seen one there, it counts on the default GPU's to stay.
        if self._is_default and not int(check(cuda.cuCtxGetCurrent())):
            check(cuda.cuCtxSetCurrent(self._handle))
        check(cuda.cuCtxPushCurrent(self._handle))
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()
