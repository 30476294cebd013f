"""The contract between the product and its back ends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from plait._runtime.arrays import Array, DType
from plait._runtime.devices import device_name
from plait._runtime.places import Place
from plait._sparse.dtypes import Scalar
from plait._sparse.pattern import Pattern
from plait._sparse.storage import Commit

Run: TypeAlias = Callable[[int, int, int, int, Scalar, Scalar, int], None]
LONGEST_X_STRIDE = 2**31


@dataclass(frozen=True, eq=False)
class Problem:
    place: Place
    pattern: Pattern  # as stored, before `transposed`
    values: Array
    transposed: bool
    conjugated: bool
    x_dtype: DType
    y_dtype: DType
    planned: bool = False  # whether preparing the matrix is worth its cost
    deterministic: bool = False
    mutable: bool = False  # whether any new values must fit the same encoding
    packed_operands: bool = True  # whether x and y are expected contiguous and 16-byte aligned

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.pattern.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @cached_property
    def orientation(self) -> tuple[Pattern, Array | None]:
        """The pattern whose rows are y's, and where its entries stand in `values` (None: in the same order)."""
        if not self.transposed:
            return self.pattern, None
        with self.place.working("transposing the matrix"):
            return self.pattern.transposed(self.place)

    def __str__(self) -> str:
        view = ("A", "conj(A)", "A.T", "A.H")[2 * self.transposed + self.conjugated]
        rows, columns = self.pattern.shape
        return (
            f"{view} @ x on {device_name(self.place.device)}, where A is {rows} x {columns} with "
            f"{self.pattern.nnz} {self.values.dtype} entries, x is {self.x_dtype} and the result is {self.y_dtype}"
        )


class Kernel(ABC):
    """A back end's prepared product. Its constructor opens `place.working` if it allocates, and then waits."""

    description = ""
    workspace_bytes = 0

    @abstractmethod
    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        """As `Follower.stage`. A `captured` kernel must keep its buffers and its encoding, or refuse."""


class HostKernel(Kernel):
    @abstractmethod
    def multiply(self, x: Array) -> Array:
        """A new array with A x, in at least the result's precision."""


class GpuKernel(Kernel):
    exclusive = False  # whether it writes to its own memory, so that its runs must not overlap

    # run(x, x_stride, y, y_stride, alpha, beta, stream) queues the product. x and y are aligned addresses, with
    # strides in bytes (x's below LONGEST_X_STRIDE), and do not overlap.
    # One thread calls at a time, with the GPU current, never for an empty y.
    run: Run
