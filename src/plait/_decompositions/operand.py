"""What `svd` and `qr` need of a tensor: its matrices, and factors of its own kind."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from plait._blocks.arrays import is_tensor
from plait._blocks.sectors import Integers
from plait._errors import InvalidTypeError, InvalidValueError
from plait._problems.decompositions import DecompositionProblem, Reals
from plait._runtime.arrays import NUMPY, Array, DType, StreamFramework, as_array, describe
from plait._runtime.numbers.halves import FLOAT32, is_half
from plait._runtime.places import Place


class Operand(ABC):
    """Call its methods while `allocating` at its place."""

    rows: Integers  # of each matrix
    columns: Integers

    def __init__(self, function: str, array: Any) -> None:
        if is_tensor(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise InvalidValueError(
                f"the tensor requires a gradient, and {function} has none. Pass tensor.detach(), call under "
                f"torch.no_grad(), or use torch.linalg.{function}"
            )
        self.source = describe(as_array(array), "the tensor")
        self.dtype = _working_dtype(function, self.source.dtype)
        self.place = Place.on(self.source.device, self.source)

    @abstractmethod
    def matrices(self, problem: DecompositionProblem) -> Array:
        """Gives a new flat array with the matrices, as the problem lays them out."""

    @abstractmethod
    def factors(
        self, problem: DecompositionProblem, vectors: Array, counts: Integers, values: Reals | None, wanted: bool
    ) -> tuple[Any, Any, Any]:
        """Gives the left factor, S and the right factor, with the first `counts` vectors of each matrix.

        Given all singular values, the new index is in their falling order. S is None unless they are `wanted`.
        """

    def _result(self, shape: tuple[int, ...], dtype: DType, fill: Callable[[Array], object]) -> Any:
        """Gives a new array of the operand's kind."""
        if self.source.framework is NUMPY or isinstance(self.source.framework, StreamFramework):
            own, array = self.place.empty_like_kind(self.source, shape, dtype)
            fill(array)
            return own
        fill(array := self.place.xp.empty(shape, dtype))
        return self.source.framework.adopt(array, self.source)

    def _values_in_kind(self, values: Reals) -> Any:
        with np.errstate(under="ignore"):
            here = self.place.bring(values.astype(np.finfo(self.dtype).dtype))
        return self.source.framework.adopt(here, self.source)


def _working_dtype(function: str, dtype: DType) -> DType:
    if dtype.char in "fdFD":
        return dtype
    if is_half(dtype):
        return FLOAT32
    if dtype.kind in "biu":
        return np.dtype(float)
    raise InvalidTypeError(
        f"{function} got a tensor of {dtype}; convert it to float32, float64, complex64 or complex128"
    )
