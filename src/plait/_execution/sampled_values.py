"""The fast call of a sampled product of which only the values are wanted, as in the gradient of a matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from plait._execution.sparse_results.call import SparseResultCall
from plait._execution.sparse_results.gpu_computation import GpuComputation
from plait._problems.layouts import can_be_read, strides_of
from plait._runtime.arrays import StreamFramework

# Takes the addresses of U and V, and gives a new array of their kind, or None for the general way.
Sampler: TypeAlias = Callable[[int, int], Any]


def sampler_for(call: SparseResultCall, entries: int) -> Sampler | None:
    """Gives the sampler for operands with the signatures of the call's, if they can have one. It holds neither."""
    u, w, gpu = call.dense["U"], call.dense["V"].transposed(), call.place.gpu
    framework = u.framework
    if not gpu or not isinstance(framework, StreamFramework) or type(w.framework) is not type(framework):
        return None
    if not all(each.device == gpu.index and each.address and can_be_read(each) for each in (u, w)):
        return None
    computation = call.computation(call.options)
    assert isinstance(computation, GpuComputation)
    run, strides = computation.as_kernel().run, (strides_of(u), strides_of(w), (call.dtype.itemsize, 0))
    current_stream, empty = framework.stream_reader(gpu), framework.array_maker(gpu, (entries,), call.dtype)

    def sample(of_u: int, of_v: int) -> Any:
        if not gpu.is_current() or gpu.is_capturing(stream := current_stream()):
            return None
        try:
            values, target = empty()
        except (MemoryError, RuntimeError):
            return None  # the general way says why
        run((of_u, of_v, target), strides, 1.0, 0.0, stream)
        return values

    return sample
