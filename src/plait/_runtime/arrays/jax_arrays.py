"""JAX's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays.base import Array, Dense, Framework
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.jax_private import trace_watcher
from plait._runtime.versions import require_version


class Jax(Framework):
    """JAX has no current stream and no writes, so its arrays pass through DLPack, which orders the streams."""

    is_immutable = True

    def __init__(self, jax: Any) -> None:
        require_version("JAX", jax.__version__, "0.5", "to take its arrays")
        self._jax = jax
        self._enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # it moved in 0.8

    def describe(self, array: Any) -> Dense:
        if isinstance(array, self._jax.core.Tracer):
            trace_watcher()  # which refuses a JAX whose tracing plait cannot see
            raise InvalidTypeError(
                "this needs the values of a JAX array that is traced. Under jit, grad and vmap, plait has products, "
                "solves, einsum and the methods of a matrix, with indices that are not traced; do the rest outside"
            )
        if array.is_deleted():
            raise InvalidValueError("the JAX array has been deleted, or donated to a jitted function; use its result")
        if not isinstance(array.dtype, np.dtype):
            raise InvalidTypeError(f"the JAX array is of {array.dtype}, but must hold numbers")
        device, *others = array.devices()
        if others or device.platform not in ("cpu", "gpu"):
            raise InvalidValueError(f"the JAX array is on {array.devices()}; put it on the CPU or on one NVIDIA GPU")
        index = CPU if device.platform == "cpu" else device.local_hardware_id
        return Dense(self, array, array.shape, array.dtype, index)

    def signature_of(self, array: Any) -> tuple[tuple[Any, ...], int]:
        dense = self.describe(array)
        return (self, dense.shape, dense.dtype, dense.device), 0

    def read(self, dense: Dense) -> Array:
        if dense.device == CPU:
            return np.asarray(dense.source)
        gpu = open_gpu(dense.device)
        return gpu.xp.from_dlpack(dense.source)

    def prepare_to_write(self, dense: Dense) -> None:
        raise InvalidTypeError("out is a JAX array, which cannot be written; leave out= away and use the result")

    def stacked(self, arrays: list[Any]) -> Any:
        with self._enable_x64(True):
            return self._jax.numpy.stack(arrays)

    def adopt(self, values: Array, like: Dense) -> Any:
        # Without the first, JAX would round a float64 result without a word.
        with self._enable_x64(True), self._jax.ensure_compile_time_eval():
            if like.device == CPU and like.source is not None:
                return self._jax.device_put(values, next(iter(like.source.devices())))
            if like.device == CPU:  # it is not committed there, so that it may meet arrays of any device
                with self._jax.default_device(self._jax.devices("cpu")[0]):
                    return self._jax.device_put(values)
            # XLA lets go of memory when it has queued its last reader, and CuPy would lend it again at once.
            shared = self._jax.dlpack.from_dlpack(values)
            return self._jax.device_put(shared, shared.sharding, may_alias=False).block_until_ready()
