"""The sectors of one axis, and the numbering of their combinations."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait._errors import InvalidTypeError, InvalidValueError

Integers: TypeAlias = NDArray[np.int64]

MOST_ELEMENTS = 2**62


class Sectors(Mapping[Any, int]):
    """This maps each key of an axis to its size. A sector's *number* is its place among the sorted keys.

    An *uncut* axis comes from a dense array. It shows one sector, and is cut by any sectors that it meets.
    Users get it from `sectors`, so only a mapping's members are public.
    """

    __slots__ = ("_are_units", "_hash", "_is_uncut", "_key_type", "_size_array", "_sizes", "_sorted_keys", "_total")

    def __init__(self, sizes: dict[Any, int], is_uncut: bool = False) -> None:
        """`sizes` is sorted by key, and is kept."""
        self._sizes, self._sorted_keys, self._total = sizes, tuple(sizes), sum(sizes.values())
        self._size_array: Integers = np.fromiter(sizes.values(), np.int64, len(sizes))
        self._are_units, self._hash = {*sizes.values()} == {1}, hash(tuple(sizes.items()))
        # Equal keys may differ in type, as a named tuple does from a plain one. A cache must not mix them up.
        first = next(iter(sizes), None)
        self._is_uncut, self._key_type = is_uncut, (type(first), *map(type, first if isinstance(first, tuple) else ()))

    @classmethod
    def _uncut(cls, extent: int) -> Sectors:
        return cls({0: extent}, is_uncut=True)

    @classmethod
    def _checked(cls, sizes: Any, owner: str) -> Sectors:
        """Takes a user's mapping from keys to sizes, or an uncut extent. `owner` names the axis in errors."""
        if isinstance(sizes, Sectors):
            return sizes
        if isinstance(sizes, Integral):
            return cls._uncut(cls._checked({0: sizes}, owner)._total)
        if not isinstance(sizes, Mapping):
            raise InvalidTypeError(f"the sectors of {owner} are a {type(sizes).__name__}; map each key to its size")
        for key, size in sizes.items():
            if not isinstance(size, Integral) or size < 0:
                raise InvalidValueError(f"sector {key!r} of {owner} has the size {size!r}; pass a whole number from 0")
        try:
            keys = sorted(sizes)
            unordered = next((f"{a!r} and {b!r} have no order" for a, b in pairwise(keys) if not a < b), "")
        except TypeError as error:
            unordered = str(error)
        if unordered:
            raise InvalidTypeError(f"the keys of {owner} cannot be sorted ({unordered}); use keys of one type")
        if sum(map(int, sizes.values())) > MOST_ELEMENTS:
            raise InvalidValueError(f"the sectors of {owner} add up to more than 2^62")
        return cls({key: int(sizes[key]) for key in keys})

    @property
    def _starts(self) -> Integers:
        """Gives where each sector begins on the dense axis."""
        return self._size_array.cumsum() - self._size_array

    def _numbers_of(self, keys: Sequence[Any]) -> Integers:
        numbers = dict(zip(self._sorted_keys, range(len(self)), strict=True))
        return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))

    def __getitem__(self, key: Any) -> int:
        return self._sizes[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Sectors):
            return self._sizes == other._sizes and self._is_uncut == other._is_uncut
        return self._sizes == other

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return (int, (self._total,)) if self._is_uncut else (dict, (self._sizes,))


def united(sectors: Sequence[Sectors], owners: Sequence[str], index: str) -> Sectors:
    """Gives all the sectors of an index that several tensors share. `owners` and `index` name them in errors."""
    first = sectors[0]
    if all(each is first or each == first for each in sectors):
        return first
    cut = [(each, owner) for each, owner in zip(sectors, owners, strict=True) if not each._is_uncut]
    found: dict[Any, tuple[int, str]] = {}
    for each, owner in cut:
        for key, size in each._sizes.items():
            known, source = found.setdefault(key, (size, owner))
            if known != size:
                raise InvalidValueError(
                    f"sector {key!r} of {index} has the size {known} in {source}, but {size} in {owner}. "
                    "Sectors of one key must have one size"
                )
    whole = next((each for each, _ in cut if len(each) == len(found)), None) if cut else first
    whole = Sectors._checked({key: size for key, (size, _) in found.items()}, index) if whole is None else whole
    for each, owner in zip(sectors, owners, strict=True):
        if each._is_uncut and each._total != whole._total:
            raise InvalidValueError(
                f"{index} is {each._total} in {owner}, which has it from a dense array, but {whole._total} in "
                f"{cut[0][1] if cut else owners[0]}. A dense axis must span all the sectors, in sorted order"
            )
    return whole


def codes_of(coordinates: Integers, counts: Sequence[int]) -> Integers:
    """Gives a number for each column, which sorts as the columns do. Row i has sector numbers below `counts[i]`.

    Only the numbers of one call can be compared.
    """
    if not coordinates.size:
        return np.zeros(coordinates.shape[1], np.int64)
    if len(coordinates) == 1:
        return coordinates[0]
    if math.prod(counts) > MOST_ELEMENTS:
        return np.unique(coordinates, axis=1, return_inverse=True)[1].ravel()
    weights = [1]
    for count in counts[:0:-1]:
        weights.append(weights[-1] * count)
    return np.dot(weights[::-1], coordinates)


def offsets_of(sizes: Integers) -> Integers:
    """Gives where each of these pieces starts when they follow each other, and then where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def packed(extents: Integers) -> tuple[Integers, Integers]:
    """Gives the strides of row-major blocks with these extents (axes, blocks), and their offsets with the end."""
    spans = np.empty((len(extents) + 1, extents.shape[1]), np.int64)
    spans[-1] = 1
    for axis in range(len(extents) - 1, -1, -1):
        np.multiply(spans[axis + 1], extents[axis], spans[axis])
    return spans[1:], offsets_of(spans[0])
