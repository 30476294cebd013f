"""JAX's arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays.base import Array, Dense, Framework
from plait._runtime.devices import CPU, open_gpu


class Jax(Framework):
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

    def glance(self, array: Any) -> tuple[Hashable, int]:
        dense = self.describe(array)
        return (self, dense.shape, dense.dtype, dense.device), 0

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
                devices = self._jax.devices("cpu") if like.source is None else like.source.devices()
                return self._jax.device_put(values, next(iter(devices)))
            return self._jax.dlpack.from_dlpack(values)
