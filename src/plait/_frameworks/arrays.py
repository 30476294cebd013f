"""What the code that all frameworks share must do with a framework's arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from plait._runtime.arrays import Array, Dense, DType
from plait._runtime.places import Place


class Arrays(ABC):
    """The framework follows each of these for its gradients."""

    xp: Any  # its module, for `amax`, `amin`, `broadcast_to`, `concatenate` and `where`

    @abstractmethod
    def kind_of(self, array: Any) -> Dense:
        """Gives a stand-in with the array's dtype, on the device where it will be used."""

    @abstractmethod
    def constant(self, place: Place, array: Array) -> Any:
        """Gives the framework's array for one of NumPy or CuPy."""

    @abstractmethod
    def cast(self, array: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def moved(self, array: Any, axis: int, target: int) -> Any:
        """Moves an axis."""

    @abstractmethod
    def taken(self, array: Any, places: Any) -> Any:
        """Indexes the last axis."""

    @abstractmethod
    def summed_at(self, array: Any, places: Any, count: int) -> Any:
        """Adds the last axis to those places of `count` zeros."""
