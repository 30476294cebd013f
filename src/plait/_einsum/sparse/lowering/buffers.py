"""Tells the steps of a contraction where their arrays lie among the buffers of a `Program`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait._core.kernel import FunctionKernel, Strides
from plait._core.program import Launch, Slot
from plait._runtime.arrays import Array

if TYPE_CHECKING:
    from plait._einsum.sparse.lowering.steps import Step
    from plait._runtime.cuda.gpu import Gpu


class Buffers:
    """The buffers are the arrays that each call brings. This class holds none of their memory."""

    def __init__(self, gpu: Gpu, arrays: list[Any], given: Sequence[int]) -> None:
        """`arrays` are those of one call, and `given` has the place of each buffer among them."""
        self._gpu, self.arrays, self._given = gpu, arrays, given
        self._buffer_of = {place: buffer for buffer, place in enumerate(given)}
        self._views: list[Step] = []
        self._move([gpu.address(arrays[place]) for place in given])

    def add_view(self, step: Step, source: int, target: int) -> None:
        self._views.append(step)
        step.run(self.arrays, 1, 0, 0)
        if source in self._buffer_of:
            self._buffer_of[target] = self._buffer_of[source]

    def slot(self, place: int, part: Array = None) -> Slot:
        """Gives the slot of the array at `place`, or of a view of it."""
        address, buffer = self._gpu.address(self.arrays[place] if part is None else part), self._buffer_of.get(place)
        return Slot(buffer, address if buffer is None else address - self._addresses[buffer])

    def launch_on_arrays(self, step: Step) -> Launch:
        """Gives the launch of a step that has no kernel to offer, and so must get arrays."""

        def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
            if addresses != self._addresses:
                self._move(addresses)
            step.run(self.arrays, alpha, beta, stream)

        return Launch(FunctionKernel(run), [*map(Slot, range(len(self._given)))], is_scaled=step.is_last)

    def _move(self, addresses: Sequence[int]) -> None:
        self._addresses: Sequence[int] = ()  # in case it is interrupted
        for place, address in zip(self._given, addresses, strict=True):
            like = self.arrays[place]
            self.arrays[place] = self._gpu.array_at(address, like.shape, like.dtype, like.strides, None)
        for step in self._views:
            step.run(self.arrays, 1, 0, 0)
        self._addresses = addresses
