"""The SVDs or the QR factorisations of several dense matrices, which lie in one flat array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait._blocks.sectors import Integers, offsets_of
from plait._core.kernel import Kernel
from plait._core.problem import Problem
from plait._errors import InvalidValueError, PlaitError
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place

Reals: TypeAlias = NDArray[np.float64]
# Takes all singular values, each matrix's in falling order, and gives how many of its own each matrix keeps.
Keep: TypeAlias = Callable[[Reals], Integers]


class NotConvergedError(PlaitError, np.linalg.LinAlgError):
    pass


def numbered(counts: Integers) -> tuple[Integers, Integers]:
    """Gives each item's owner and its number within that owner, for owners that have these counts of items."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


@dataclass(frozen=True, eq=False)
class DecompositionProblem(Problem):
    """The matrices follow each other in a flat array, which the kernel may overwrite. None of them is empty.

    A kernel gives one flat array of *vectors*. Each matrix has room there for `ranks` left ones, and then as many right
    ones. It is the sum over t of `outer(left[t], right[t])`, times a singular value that neither has absorbed.
    """

    place: Place
    dtype: DType
    rows: Integers
    columns: Integers

    @property
    def on_gpu(self) -> bool:
        return self.place.gpu is not None

    @property
    def is_row_major(self) -> NDArray[np.bool_]:
        return np.zeros(len(self.rows), bool)

    @cached_property
    def offsets(self) -> Integers:
        return offsets_of(self.rows * self.columns)

    @cached_property
    def ranks(self) -> Integers:
        return np.minimum(self.rows, self.columns)

    @cached_property
    def value_offsets(self) -> Integers:
        return offsets_of(self.ranks)

    @cached_property
    def left_offsets(self) -> Integers:
        """Gives where each matrix's left vectors start, and then the length of the whole array."""
        return offsets_of(self.ranks * (self.rows + self.columns))

    @cached_property
    def right_offsets(self) -> Integers:
        return self.left_offsets[:-1] + self.ranks * self.rows

    def __str__(self) -> str:
        largest = (self.rows * self.columns).argmax()
        count = "a matrix of" if len(self.rows) == 1 else f"{len(self.rows)} matrices of up to"
        return f"the {self.name} of {count} {self.rows[largest]} x {self.columns[largest]} in {self.dtype}"

    def not_finite(self) -> InvalidValueError:
        return InvalidValueError(
            f"the tensor holds a NaN or an infinity, so it has no {self.name}; look for the step that made it"
        )

    def overflow(self) -> InvalidValueError:
        return InvalidValueError(f"{self} overflows; scale the tensor down first")


@dataclass(frozen=True, eq=False)
class QrProblem(DecompositionProblem):
    """The left vectors are Q's columns, and the right ones R's rows. R's diagonal is real and not negative."""

    name = "QR factorisation"


@dataclass(frozen=True, eq=False)
class SvdProblem(DecompositionProblem):
    """A wide matrix is row-major, so that a kernel sees only tall column-major ones: it or its transpose."""

    name = "SVD"
    powers: tuple[float, float] = (0, 0)  # of the singular values, which the left and the right vectors absorb

    @property
    def is_row_major(self) -> NDArray[np.bool_]:
        return self.rows < self.columns

    @cached_property
    def tall(self) -> Integers:
        """Gives a row for each matrix, with the fields of `Tall`."""
        wide, left, right = self.is_row_major, self.left_offsets[:-1], self.right_offsets
        fields = self.offsets[:-1], np.maximum(self.rows, self.columns), self.ranks
        return np.array([*fields, np.where(wide, right, left), np.where(wide, left, right), self.value_offsets[:-1]]).T

    def not_converged(self, tall: Tall, methods: str) -> NotConvergedError:
        return NotConvergedError(
            f"the SVD of a matrix of {tall.long} x {tall.short} in {self.dtype} did not converge with {methods}; "
            "try another device or precision"
        )


@dataclass(frozen=True)
class Tall:
    """This is one matrix of an `SvdProblem`, seen as a tall one. Its views have a row for each column or vector."""

    offset: int
    long: int
    short: int
    long_offset: int
    short_offset: int
    value_offset: int

    def columns(self, matrices: Array) -> Array:
        return rows_at(matrices, self.offset, self.short, self.long)

    def long_vectors(self, vectors: Array) -> Array:
        return rows_at(vectors, self.long_offset, self.short, self.long)

    def short_vectors(self, vectors: Array) -> Array:
        return rows_at(vectors, self.short_offset, self.short, self.short)

    def values(self, values: Array) -> Array:
        return values[self.value_offset : self.value_offset + self.short]


def rows_at(flat: Array, offset: Any, count: Any, length: Any) -> Array:
    return flat[offset : offset + count * length].reshape(count, length)


class QrKernel(Kernel):
    def run(self, matrices: Array) -> Array:
        """Gives the vectors. Call while `allocating`."""
        raise NotImplementedError


class SvdKernel(Kernel):
    def run(self, matrices: Array, keep: Keep) -> Array:
        """Gives the vectors of the values that the last call of `keep` has kept. Call while `allocating`."""
        raise NotImplementedError
