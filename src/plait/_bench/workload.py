"""What contenders are timed on: one operation on one matrix, with its operands and a check of the answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array, DType
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.places import Place

FINITE_POISON = 1e30  # cuSPARSE may multiply the old result by a zero beta, which would keep a NaN


class Unfit(Exception):
    """The operation, or a contender, cannot be timed on this matrix."""


class Check(NamedTuple):
    error: float  # the largest of an element, relative to the sum of its terms' sizes
    is_correct: bool
    bytes_moved: int  # each operand and the result once, with sparse ones as CSR


def finite_poison(dtype: DType) -> float:
    return min(FINITE_POISON, float(np.finfo(dtype).max))


def tolerance_for(dtype: DType, terms: int) -> float:
    return float(np.finfo(dtype).eps) * (8 + 4 * math.sqrt(terms))


class Workload(ABC):
    function: ClassVar[Callable[..., Any]]
    has_sparse_result: ClassVar[bool] = False
    operands: list[Any]

    def __init__(self, operation: str, name: str, source: SparseMatrix) -> None:
        self.operation, self.name, self.matrix = operation, name, source
        self.place = Place.on(resolve_device(source.device, CPU))

    @abstractmethod
    def poisoned_result(self, xp: Any = None) -> Array:
        """Gives an array for a dense result, in which any element that is never written shows."""

    def spoil_shared_result(self) -> None:
        """Spoils an array that contenders share, so that none can pass with the answer of the one before."""
        return

    @abstractmethod
    def check(self, result: Any, is_plait: bool) -> Check: ...
