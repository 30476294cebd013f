"""The one cuBLAS handle of each GPU, for contractions and for the dense layout of a sparse matrix."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._errors import DeviceError, PlaitError
from plait._runtime.arrays import DType
from plait._runtime.cuda.bindings import nvmath_bindings

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu
    from plait._runtime.numbers.contraction_types import HostScalars

DEFAULT_ALGORITHM = -1
PLAIN, TRANSPOSED, ADJOINT = range(3)


class Cublas(NamedTuple):
    api: Any
    handle: int
    lock: threading.Lock  # the handle's stream and workspace are set for each call

    def compute_type(self, scalars: HostScalars) -> int:
        return int(self.api.ComputeType.COMPUTE_64F if scalars.is_double else self.api.ComputeType.COMPUTE_32F)

    def queue(
        self, stream: int, scratch: tuple[int, int] | None, calls: Callable[..., object], *arguments: Any
    ) -> None:
        """Runs `calls(*arguments)` with the handle to itself. `scratch` is a workspace's address and size."""
        api, handle, lock = self
        with lock:
            try:
                api.set_stream(handle, stream)  # which also gives the handle its own workspace back
                if scratch:
                    api.set_workspace(handle, *scratch)
                calls(*arguments)
            except api.cuBLASError as error:
                raise DeviceError(f"cuBLAS reports {error}") from None


def open_cublas(gpu: Gpu, dtype: DType) -> Cublas | str:
    """Gives the library for products of that type, or the reason why there is none."""
    if dtype.name == "bfloat16" and gpu.architecture < 80:
        return "cuBLAS has no products of bfloat16 on this GPU"
    return _opened(gpu)


@cache
def _opened(gpu: Gpu) -> Cublas | str:
    try:
        api, _ = nvmath_bindings("cublas", gpu.architecture, lambda api: api.get_property(0))
    except PlaitError as error:
        return str(error)
    try:
        with gpu.made_current(), gpu.beside_captures():  # it allocates
            handle = api.create()
    except api.cuBLASError as error:
        return f"cuBLAS does not start on this GPU: {error}"
    api.set_math_mode(handle, api.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
    return Cublas(api, handle, threading.Lock())


def advised_scratch(gpu: Gpu) -> int:
    """Gives the manual's size of the workspace. With any less, an H100 takes up to twice as long for a long sum."""
    return (32 if gpu.architecture >= 90 else 4) << 20
