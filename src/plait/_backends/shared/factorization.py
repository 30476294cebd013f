"""What the direct solvers have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from plait._errors import UnsuitableMatrixError
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place


class Traits(NamedTuple):
    """These facts about a matrix's values decide which methods are worth trying."""

    is_hermitian: bool
    has_strong_diagonal: bool  # so that most pivots can stay there
    has_positive_diagonal: bool

    @property
    def may_be_definite(self) -> bool:
        return self.is_hermitian and self.has_positive_diagonal


class Factorization(ABC):
    """It keeps the analysis of one pattern. Nothing here vouches for its solutions. Use it while `allocating`."""

    title: str
    entries = 0  # of the factors
    nbytes = 0

    @abstractmethod
    def factorize(self, place: Place, values: Array) -> bool:
        """Replaces the factors, and says whether it got through. The first call also analyses the matrix."""

    @abstractmethod
    def solve(self, place: Place, b: Array, is_adjoint: bool) -> Array:
        """Gives a new array. `b` is one vector of the matrix's type."""


Method: TypeAlias = Callable[[Pattern], Factorization]


def with_narrow_indices(pattern: Pattern) -> Pattern:
    if pattern.nnz >= 2**31:
        raise UnsuitableMatrixError(
            f"a direct solver takes fewer than 2**31 entries, but A has {pattern.nnz}; use an iterative method"
        )
    return pattern.with_indices(np.dtype(np.int32))
