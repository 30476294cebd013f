"""The contract between products and solves, and their back ends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place
from plait._runtime.scalars import Scalar, scale_in_place
from plait._sparse.derived import DerivedCsr, Step
from plait._sparse.launches import Run, bind_scale
from plait._sparse.layouts import Layout, Shape, packed
from plait._sparse.pattern import Pattern
from plait._sparse.selection import Selection, select
from plait._sparse.storage import Commit


class Form(NamedTuple):
    """What a kernel is told of x and y beforehand. Other layouts must work too, but may allocate."""

    x_dtype: DType
    y_dtype: DType
    width: int  # columns; 1 for a vector
    x_layout: Layout
    y_layout: Layout

    @classmethod
    def of_vectors(cls, x_dtype: DType, y_dtype: DType) -> Form:
        return cls(x_dtype, y_dtype, 1, packed((1, 1), x_dtype), packed((1, 1), y_dtype))


@dataclass(frozen=True, eq=False)
class Problem:
    """y = alpha A x + beta y"""

    place: Place
    pattern: Pattern  # as stored, before `transposed`
    values: Array
    transposed: bool
    conjugated: bool
    form: Form
    title: str = ""
    planned: bool = False  # whether preparing the matrix is worth its cost
    deterministic: bool = False
    mutable: bool = False  # whether any new values must fit the same encoding
    volatile: bool = False  # whether each run follows a `refresh`

    @property
    def shape(self) -> Shape:
        rows, columns = self.pattern.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def x_shape(self) -> Shape:
        return self.shape[1], self.form.width

    @property
    def y_shape(self) -> Shape:
        return self.shape[0], self.form.width

    @cached_property
    def orientation(self) -> Selection:
        """The entries in the order of y's rows."""
        if not self.transposed:
            return Selection(self.pattern)
        return select(self.place, self.pattern, "transpose", keep=self.volatile)

    def csr(
        self, *, transpose: bool = True, conjugate: bool = False, dtype: DType | None = None, alignment: int = 1
    ) -> DerivedCsr:
        """The matrix with the transposition, the conjugation and the conversion that a kernel cannot do itself."""
        selection = self.orientation if transpose else Selection(self.pattern)
        step = Step(selection, dtype or self.values.dtype, conjugate=conjugate and self.conjugated)
        return DerivedCsr(self.place, self.pattern, self.values, [step], alignment, filled=self._needs_values_early)

    @property
    def _needs_values_early(self) -> bool:
        return self.planned or not self.volatile or not self.place.gpu

    def __str__(self) -> str:
        return self.title


@dataclass(frozen=True, eq=False)
class SolveProblem(Problem):
    """A y = alpha x, for a triangle whose diagonal is stored whole. beta is always 0."""

    stored_lower: bool = True

    @property
    def lower(self) -> bool:
        return self.stored_lower != self.transposed

    @property
    def _needs_values_early(self) -> bool:
        return True


class Kernel(ABC):
    """A back end's prepared work. Its constructor opens `place.working` if it allocates, and then waits."""

    description = ""

    @property
    def workspace_bytes(self) -> int:
        return 0

    @abstractmethod
    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        """As `Follower.stage`. A `captured` kernel must keep its buffers and its encoding, or refuse."""


class HostKernel(Kernel):
    @abstractmethod
    def apply(self, x: Array, alpha: Scalar) -> Array:
        """A new array with the result, in the type of its sums. x has 1 or 2 axes."""

    def update(self, x: Array, y: Array, alpha: Scalar, beta: Scalar) -> None:
        """y is of the type of the sums, and may overlap anything."""
        result = self.apply(x, alpha)
        if beta:
            result += y if beta == 1 else scale_in_place(y.copy(), beta)
        y[...] = result


class GpuKernel(Kernel):
    exclusive = False  # whether it writes to its own memory, so that its runs must not overlap
    is_refined = False  # whether it has more than the same candidate has without a plan
    can_refresh = True  # whether `refresh` takes any values, and neither allocates nor waits

    # Queues the work. x and y are aligned addresses that do not overlap, and a vector x's stride is below
    # LONGEST_STRIDE. One thread calls at a time, with the GPU current, never for an empty y.
    run: Run

    def refresh(self, stream: int) -> None:
        """Queues the update of what it has derived from the problem's `values`, which were overwritten."""

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return lambda: self.refresh(place.stream)


class CsrKernel(GpuKernel):
    """One whose only copy of the values is `csr`."""

    csr: DerivedCsr

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes

    def refresh(self, stream: int) -> None:
        self.csr.refresh(stream)


class NoEntries(GpuKernel):
    description = "there is nothing to multiply, so y is only scaled"

    def __init__(self, problem: Problem) -> None:
        assert problem.place.gpu
        self.run = bind_scale(problem.place.gpu, problem.form.y_dtype, problem.y_shape)
