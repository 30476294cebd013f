"""Where the blocks of a tensor lie in its flat array."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plait._blocks.sectors import MOST_ELEMENTS, Integers, Sectors, codes_of, packed
from plait._errors import InvalidTypeError, InvalidValueError

MOST_AXES = 64  # of NumPy's and CuPy's arrays


class Table(NamedTuple):
    """A table has a column for each block, and a row for each axis as they lie in memory, slowest first."""

    coordinates: Integers  # the sectors' numbers
    extents: Integers
    strides: Integers  # in elements
    offsets: Integers  # one row, which also has the end of the last block


def table_for(sectors: Sequence[Sectors], coordinates: Integers) -> Table:
    """Packs the blocks one after the other. The sectors are those of the rows."""
    extents = np.empty(coordinates.shape, np.int64)
    for axis, each in enumerate(sectors):
        extents[axis] = each._size_array[coordinates[axis]]
    if math.prod(each._total for each in sectors) > MOST_ELEMENTS < extents.prod(axis=0, dtype=float).sum():
        raise InvalidValueError("the blocks have more than 2^62 elements in all")
    return Table(coordinates, extents, *packed(extents))


class BlockLayout:
    """A layout lists a tensor's sectors and blocks. The blocks follow each other in a flat array, without gaps.

    `sectors` maps keys to sizes, for each axis. `keys` has a tuple of sector keys for each block, in the array's order.
    `order` lists the axes as they lie within a block, slowest first. By default blocks are row-major. A number in
    the place of a mapping is a dense axis: it has the one key 0, and is cut by any sectors that it meets.
    """

    __module__ = "plait"  # so that a pickle holds only public names

    def __init__(
        self,
        sectors: Sequence[Mapping[Any, int] | int],
        keys: Iterable[tuple[Any, ...]],
        order: Sequence[int] | None = None,
    ) -> None:
        if isinstance(sectors, Mapping) or not isinstance(sectors, Iterable) or not isinstance(keys, Iterable):
            raise InvalidTypeError("BlockLayout takes a list with each axis' {key: size}, and a list of blocks' keys")
        own = tuple(Sectors._checked(each, f"axis {axis}") for axis, each in enumerate(sectors))
        if len(own) > MOST_AXES:
            raise InvalidValueError(f"the layout has {len(own)} axes, but a tensor has at most {MOST_AXES}")
        axes = tuple(range(len(own))) if order is None else checked_permutation(order, len(own), "order")
        coordinates = _coordinates_of([*keys], own)
        self._sectors, self._order = own, axes
        self._table = table_for([own[axis] for axis in axes], coordinates[[*axes]])

    @classmethod
    def _of(cls, sectors: Sequence[Sectors], table: Table, order: Sequence[int] | None = None) -> BlockLayout:
        """Makes a layout without checks. Row i of `table` is that of the axis `order[i]`."""
        made = object.__new__(cls)
        made._sectors, made._table = tuple(sectors), table
        made._order = tuple(range(len(sectors)) if order is None else order)
        return made

    @property
    def sectors(self) -> tuple[Sectors, ...]:
        """For each axis, a mapping from keys to sizes, sorted by key."""
        return self._sectors

    @property
    def keys(self) -> tuple[tuple[Any, ...], ...]:
        """The key of each block, in the order of the array."""
        return self._keys

    @property
    def offsets(self) -> Integers:
        """Where each block starts in the array, and then where the last one ends."""
        return self._table.offsets.copy()

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they lie within a block, slowest first."""
        return self._order

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense tensor."""
        return tuple(each._total for each in self._sectors)

    @property
    def ndim(self) -> int:
        return len(self._sectors)

    @property
    def size(self) -> int:
        """The length of the flat array."""
        return int(self._table.offsets[-1])

    @property
    def _rows(self) -> list[int]:
        """Gives each axis' row of the table."""
        return sorted(range(self.ndim), key=self._order.__getitem__)

    @cached_property
    def _keys(self) -> tuple[tuple[Any, ...], ...]:
        rows = zip(self._sectors, self._table.coordinates[self._rows].tolist(), strict=True)
        columns = [map(each._sorted_keys.__getitem__, numbers) for each, numbers in rows]
        return tuple(zip(*columns, strict=True)) if columns else ((),) * (len(self._table.offsets) - 1)

    @cached_property
    def _numbers(self) -> dict[tuple[Any, ...], int]:
        return {key: number for number, key in enumerate(self._keys)}

    def _transposed(self, axes: Sequence[int]) -> BlockLayout:
        return self._of([self._sectors[axis] for axis in axes], self._table, [*map(axes.index, self._order)])

    @cached_property
    def _key_types(self) -> tuple[Any, ...]:
        return tuple(each._key_type for each in self._sectors)

    @property
    def _nbytes(self) -> int:
        return 4 * self._table.coordinates.nbytes  # with the extents, the strides and the identity

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return self._sectors, self._order, len(self._table.offsets), self._table.coordinates.tobytes()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, BlockLayout) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockLayout, (self._sectors, self._keys, self._order)

    def __repr__(self) -> str:
        return f"<plait.BlockLayout: {self._summary}>"

    @property
    def _summary(self) -> str:
        return f"shape {self.shape}, {len(self._table.offsets) - 1} blocks of {self.size} elements in all"


def checked_permutation(axes: Any, count: int, name: str) -> tuple[int, ...]:
    try:
        given = [*map(operator.index, axes)]
    except TypeError:
        raise InvalidTypeError(f"{name}={axes!r} is not a list of axes, such as (1, 0)") from None
    found = tuple(axis + count * (axis < 0) for axis in given)
    if sorted(found) != [*range(count)]:
        raise InvalidValueError(f"{name}={tuple(given)} must name each of the tensor's {count} axes once")
    return found


def _coordinates_of(keys: Sequence[Any], sectors: Sequence[Sectors]) -> Integers:
    for key in keys:
        if not isinstance(key, tuple) or len(key) != len(sectors):
            raise InvalidValueError(f"the block key {key!r} is not a tuple of {len(sectors)} sector keys, one an axis")
    coordinates = np.empty((len(sectors), len(keys)), np.int64)
    for axis, column in enumerate(zip(*keys, strict=True)):
        try:
            coordinates[axis] = sectors[axis]._numbers_of(column)
        except (KeyError, TypeError) as error:
            raise InvalidValueError(f"a block has a key that axis {axis} lacks ({error}); list its sector") from None
    _, firsts, counts = np.unique(codes_of(coordinates, [*map(len, sectors)]), return_index=True, return_counts=True)
    if len(firsts) < len(keys):
        raise InvalidValueError(f"the block {keys[firsts[counts.argmax()]]!r} is listed more than once")
    return coordinates
