"""Passes an operand through a buffer, for kernels that take only one layout and dtype."""

from __future__ import annotations

from plait._backends.shared.matrices.launches import bind_add
from plait._core.kernel import Strides
from plait._problems.layouts import Layout, Shape, buffer_strides, elements_spanned, is_column_major, packed
from plait._runtime.arrays import ALIGNMENT, Array, DType
from plait._runtime.numbers.scalars import Factor
from plait._runtime.places import Place


class Staging:
    def __init__(
        self, place: Place, shape: Shape, given: DType, taken: DType, layout: Layout, *, is_result: bool = False
    ):
        """Expects an operand of dtype `given` in `layout`, and allocates a buffer if the kernel cannot take that."""
        assert place.gpu
        self._gpu, self._allocator = place.gpu, place.allocator
        self.shape, self.dtype = shape, taken
        self._dtypes = (taken, given) if is_result else (given, taken)
        self._converts = given != taken
        self._buffer: Array = None
        self.strides = (
            packed(shape, taken, is_column_major(layout)) if self._converts else buffer_strides(shape, taken, layout)
        )
        if self._converts or self.strides != layout:
            self.buffer(place.stream)

    @property
    def nbytes(self) -> int:
        return 0 if self._buffer is None else int(self._buffer.nbytes)

    def fits(self, address: int, strides: Strides) -> bool:
        return strides == self.strides and not address % ALIGNMENT and not self._converts

    def buffer(self, stream: int) -> int:
        if self._buffer is None:
            doing = "a call whose operands or scalars are not of the planned kind"
            with self._gpu.allocating(stream, doing, self._allocator):
                self._copy = bind_add(self._gpu, *self._dtypes, self.shape)
                self._buffer = self._gpu.xp.empty(elements_spanned(self.shape, self.strides, self.dtype), self.dtype)
        return self._gpu.address(self._buffer)

    def bring(self, address: int, strides: Strides, stream: int, alpha: Factor = 1.0) -> int:
        """Gives the address at which the kernel finds alpha times the operand."""
        if alpha == 1 and self.fits(address, strides):
            return address
        buffer = self.buffer(stream)
        self._copy((address, buffer), (strides, self.strides), alpha, 0.0, stream)
        return buffer

    def deliver(self, address: int, strides: Strides, alpha: Factor, beta: Factor, stream: int) -> None:
        """Sets the result to alpha times the buffer, plus beta times itself."""
        self._copy((self.buffer(stream), address), (self.strides, strides), alpha, beta, stream)
