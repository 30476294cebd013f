"""Extents and strides that remember what they are products of, so that work made for one call can serve others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

Picker: TypeAlias = Callable[[Sequence[int]], tuple[int, ...]]


def picker(places: Sequence[int]) -> Picker:
    """Gives a function that takes those places from a sequence, as a tuple however few they are."""
    if len(places) > 1:
        return itemgetter(*places)
    return (lambda values: (values[places[0]],)) if places else lambda values: ()


class Size(int):
    """A size is a product of variables, with the value that it has in one call. Other arithmetic gives a plain int."""

    variables: tuple[int, ...]

    def __new__(cls, value: int, variables: Iterable[int]) -> Size:
        size = super().__new__(cls, value)
        size.variables = tuple(sorted(variables))
        return size

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Size):
            return Size(int(self) * int(other), self.variables + other.variables)
        return self if type(other) is int and other == 1 else int(self) * other

    __rmul__ = __mul__


class Sizes:
    """This lists the sizes that some work needs, and computes them for each call.

    A call's list starts with its variables, which are followed by 0, 1 and the products.
    """

    def __init__(self, variables: int) -> None:
        self._zero = variables
        self._places: dict[tuple[int, ...], int] = {(): variables + 1, **{(each,): each for each in range(variables)}}
        self._products: list[tuple[int, int]] = []

    def place_of(self, size: int) -> int:
        if isinstance(size, Size):
            return self._place_of(size.variables)
        assert size in (0, 1), "any other plain number would hold for just one call"
        return self._zero + size

    def picker(self, sizes: Iterable[int]) -> Picker:
        return picker([*map(self.place_of, sizes)])

    def _place_of(self, variables: tuple[int, ...]) -> int:
        if variables not in self._places:
            # Strides grow by one factor at a time, so the others' product is often there.
            splits = [(variables[:at] + variables[at + 1 :], variables[at]) for at in range(len(variables))]
            others, last = next((split for split in splits if split[0] in self._places), splits[-1])
            self._products.append((self._place_of(others), last))
            self._places[variables] = self._zero + 1 + len(self._products)
        return self._places[variables]

    def complete(self, sizes: list[int]) -> None:
        """Extends a list of one call's variables to all its sizes."""
        sizes += 0, 1
        for first, second in self._products:
            sizes.append(sizes[first] * sizes[second])
