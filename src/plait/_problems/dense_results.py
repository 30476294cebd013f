"""The problems of products with a dense operand, and of solves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from plait._core.kernel import GpuKernel
from plait._matrix.derived.csr import DerivedCsr, Step
from plait._matrix.derived.selection import Selection, select
from plait._matrix.pattern import Pattern
from plait._problems.base import MatrixProblem
from plait._problems.layouts import DenseLayout, Layout, Shape, packed
from plait._runtime.arrays import Array, DType


class OperandLayouts(NamedTuple):
    """This tells a kernel beforehand how x and y will lie. Other layouts must work too, but may allocate."""

    x_dtype: DType
    y_dtype: DType
    width: int  # columns; 1 for a vector
    x_layout: Layout
    y_layout: Layout

    @classmethod
    def of_vectors(cls, x_dtype: DType, y_dtype: DType) -> OperandLayouts:
        return cls(x_dtype, y_dtype, 1, packed((1, 1), x_dtype), packed((1, 1), y_dtype))


@dataclass(frozen=True, eq=False)
class DenseResultProblem(MatrixProblem):
    """A matrix and a dense x give a dense y. The kernel may keep a copy of the values, and so follows their changes.

    On a GPU, x and y are aligned, and a vector x's stride is below LONGEST_STRIDE. On the host, x has 1 or 2 axes,
    and y is of the type of the sums and may overlap anything.
    """

    pattern: Pattern  # as stored, before `transposed`
    values: Array
    transposed: bool
    conjugated: bool
    layouts: OperandLayouts
    planned: bool = False  # whether preparing the matrix is worth its cost
    room: float = math.inf  # in bytes, for a layout that may outgrow the matrix
    may_capture: bool = False  # a graph, while it is built; that can break other threads' waits, so only a plan may
    deterministic: bool = False
    mutable: bool = False  # whether any new values must fit the same encoding
    changes_externally: bool = False  # whether each run follows a `refresh`

    @property
    def shape(self) -> Shape:
        rows, columns = self.pattern.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def x_shape(self) -> Shape:
        return self.shape[1], self.layouts.width

    @property
    def y_shape(self) -> Shape:
        return self.shape[0], self.layouts.width

    @property
    def timed_operands(self) -> list[DenseLayout]:
        x_dtype, y_dtype, _, x_layout, y_layout = self.layouts
        operands = [DenseLayout(self.x_shape, x_dtype, x_layout), DenseLayout(self.y_shape, y_dtype, y_layout)]
        return [] if 0 in self.y_shape else operands

    @cached_property
    def orientation(self) -> Selection:
        """Gives the matrix's entries in the order of y's rows."""
        if not self.transposed:
            return Selection(self.pattern)
        return select(self.place, self.pattern, "transpose", keep=self.changes_externally)

    def csr(
        self, *, transpose: bool = True, conjugate: bool = False, dtype: DType | None = None, alignment: int = 1
    ) -> DerivedCsr:
        """Gives the matrix with the transposition, conjugation and conversion that a kernel cannot do itself."""
        selection = self.orientation if transpose else Selection(self.pattern)
        step = Step(selection, dtype or self.values.dtype, conjugate=conjugate and self.conjugated)
        return DerivedCsr(self.place, self.pattern, self.values, [step], alignment, filled=self._needs_values_early)

    @property
    def _needs_values_early(self) -> bool:
        return self.planned or not self.changes_externally or not self.place.gpu


@dataclass(frozen=True, eq=False)
class MultiplyProblem(DenseResultProblem):
    """y = alpha A x + beta y"""

    name = "product with a dense operand"


@dataclass(frozen=True, eq=False)
class SolveProblem(DenseResultProblem):
    """A y = alpha x, for a triangle whose diagonal is stored whole. beta is always 0."""

    name = "triangular solve"

    stored_lower: bool = True

    @property
    def lower(self) -> bool:
        return self.stored_lower != self.transposed

    @property
    def _needs_values_early(self) -> bool:
        return True


class CsrKernel(GpuKernel):
    """Such a kernel keeps no copy of the values other than `csr`."""

    csr: DerivedCsr

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes

    def refresh(self, stream: int) -> None:
        self.csr.refresh(stream)
