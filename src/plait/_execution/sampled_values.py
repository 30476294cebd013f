"""The fast call of a sampled product of which only the values are wanted, as in the gradient of a matrix."""

from __future__ import annotations

from typing import Any

from plait._core.stream_order import StreamOrder
from plait._execution.choice import kernel_for
from plait._problems.layouts import can_be_read, strides_of
from plait._problems.sparse_results import SampledProblem
from plait._runtime.arrays import Dense, StreamFramework
from plait._runtime.host.interrupts import fork_safe_lock

_LITTLE_MEMORY = 1 << 22


class Sampler:
    """A sampler takes the addresses of a U and a V.T like its examples, and gives a new array of their kind."""

    @staticmethod
    def can_take(device: int, *operands: Dense) -> bool:
        are_alike = len({type(each.framework) for each in operands}) == 1 and operands[0].is_stream_ordered
        return are_alike and all(each.device == device and each.address and can_be_read(each) for each in operands)

    def __init__(self, problem: SampledProblem, u: Dense, w: Dense, backend: str) -> None:
        assert isinstance(u.framework, StreamFramework)
        self._gpu = gpu = problem.gpu
        place, usage, self._lock = problem.place, gpu.new_usage(), fork_safe_lock()
        with gpu.made_current():
            kernel, _ = kernel_for(problem, backend, tune=False, deterministic=problem.deterministic)
            usage.share()  # its pattern
            usage.leave_written(place.stream)
        self._run, self._order = kernel.run, StreamOrder(self, place, kernel, usage, exclusive=kernel.exclusive)
        self._strides = strides_of(u), strides_of(w), (problem.dtype.itemsize, 0)
        self._current_stream = u.framework.stream_reader(gpu)
        self._empty = u.framework.array_maker(gpu, (problem.pattern.nnz,), problem.dtype)
        self.is_worth_keeping = kernel.workspace_bytes <= _LITTLE_MEMORY  # it may have a copy of an operand

    def __call__(self, u: int, w: int) -> Any:
        """Gives None for the general way, which says why."""
        if not self._gpu.is_current() or ((stream := self._current_stream()) and self._gpu.is_capturing(stream)):
            return None
        try:
            values, target = self._empty()
        except (MemoryError, RuntimeError):
            return None
        with self._lock:
            self._order.enter(stream, False)
            try:
                self._run((u, w, target), self._strides, 1.0, 0.0, stream)
            finally:
                self._order.leave(stream, False)
        return values
