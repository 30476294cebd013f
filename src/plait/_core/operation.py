"""The description of an operation: its checks, its result and its gradients. It knows no framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from plait._runtime.arrays import DType

Labelled: TypeAlias = tuple[Any, tuple[int, ...]]  # an operand of a contraction, and the label of each axis


class Spec(NamedTuple):
    """A spec describes an array or a matrix without its values. Under a compiler, its extents may be symbols."""

    shape: tuple[int, ...]
    dtype: DType
    is_sparse: bool = False


class Backward(Protocol):
    """A framework does this for a backward pass. A `place` is an operand's, and a matrix's gradient is its values'."""

    options: dict[str, Any]  # for the operations that make the gradients
    all_options: dict[str, Any]  # with the `forward_options`
    shapes: list[tuple[int, ...]]  # of the operands. A gradient may have more leading axes, which are then summed.

    def of_product(self, place: int, u: Any, v: Any) -> Any:
        """Gives the gradient of a matrix, which would be u @ v.H if it were dense. A vector counts as a column."""

    def of_entries(self, place: int, gradient: Any) -> Any:
        """Gives the gradient of a matrix, from a plain one that has that of each of its entries."""

    def of_contraction(self, place: int, labels: tuple[int, ...], factors: Sequence[Labelled]) -> Any:
        """Gives the gradient of an operand with those labels, which is the contraction of the factors."""

    def recorded(self, operation: Any, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        """Calls an operation so that its result has gradients too."""

    def ones(self, length: int, like: Any) -> Any:
        """Gives a vector of ones, of the kind of an array or a matrix's values."""

    def ones_at_entries(self, place: int) -> Any:
        """Gives a plain matrix with ones where an operand has entries."""


class Operation(ABC):
    """An operand here is anything with a `shape` and a `dtype`, so a compiler can ask before there are values."""

    pattern_only: tuple[int, ...] = ()  # the places of matrices whose values play no part
    same_entries: int | None = None  # the place of a matrix whose entries the result has, like those
    forward_options: tuple[str, ...] = ()  # those that other operations do not take
    without_gradient: tuple[int, ...] = ()  # the places of operands whose small changes leave the result as it is

    def check(self, operands: Sequence[Any]) -> None:  # noqa: B027
        """Refuses operands whose shapes do not fit."""

    @abstractmethod
    def result(self, operands: Sequence[Any]) -> Spec:
        """Describes the unscaled result. It need not refuse operands that do not fit."""

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        """Says which operands the wanted gradients need. In a product, that of each needs all the others."""
        return [sum(wanted) > own and place not in self.pattern_only for place, own in enumerate(wanted)]

    def needs_result(self, wanted: Sequence[bool]) -> bool:
        return False

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        """Gives the wanted gradients, from that of the result. What they do not need is None.

        They are made of plait's public operations, and so have gradients too. `gradient` is a matrix if the result is.
        """
        raise NotImplementedError


# It takes which operands are sparse, and the call's options.
OperationFor: TypeAlias = Callable[[Sequence[bool], Mapping[str, Any]], Operation]


class Public(NamedTuple):
    function: Callable[..., Any]
    operation_for: OperationFor


PUBLIC: dict[str, Public] = {}  # by the function's name, which is all that a compiled graph can hold
