"""The fast call of a sampled product of which only the values are wanted, as in the gradient of a matrix."""

from __future__ import annotations

from typing import Any

from plait._execution.sparse_results.call import SparseResultCall
from plait._execution.sparse_results.gpu_computation import GpuComputation
from plait._problems.layouts import can_be_read, strides_of
from plait._runtime.arrays import StreamFramework

_LITTLE_MEMORY = 1 << 22


class Sampler:
    """A sampler takes the addresses of operands like its call's, and gives a new array of their kind. It holds none."""

    @staticmethod
    def can_take(call: SparseResultCall) -> bool:
        (u, v), gpu = call.dense.values(), call.place.gpu
        if not gpu or not u.is_stream_ordered or type(u.framework) is not type(v.framework):
            return False
        return all(each.device == gpu.index and each.address and can_be_read(each) for each in (u, v.transposed()))

    def __init__(self, call: SparseResultCall) -> None:
        (u, v), gpu, computation = call.dense.values(), call.place.gpu, call.computation(call.options)
        assert gpu and isinstance(u.framework, StreamFramework) and isinstance(computation, GpuComputation)
        (mask,) = call.matrices
        self._gpu, self._run = gpu, computation.as_kernel().run
        self._strides = strides_of(u), strides_of(v.transposed()), (call.dtype.itemsize, 0)
        self._current_stream = u.framework.stream_reader(gpu)
        self._empty = u.framework.array_maker(gpu, (mask.nnz,), call.dtype)
        self.is_worth_keeping = computation.workspace_bytes <= _LITTLE_MEMORY  # it may have a copy of an operand

    def __call__(self, u: int, v: int) -> Any:
        """Gives None for the general way, which says why."""
        if not self._gpu.is_current() or self._gpu.is_capturing(stream := self._current_stream()):
            return None
        try:
            values, target = self._empty()
        except (MemoryError, RuntimeError):
            return None
        self._run((u, v, target), self._strides, 1.0, 0.0, stream)
        return values
