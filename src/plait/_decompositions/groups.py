"""Finds the matrices of a block tensor: each connected group of row and column sectors is one.

A *strip* is a combination of one side's sectors that has a block. Its elements are consecutive rows, or columns, of
its group's matrix, in the row-major order of the factor's axes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plait._blocks.layout import BlockLayout, table_for
from plait._blocks.sectors import Integers, Sectors, codes_of, offsets_of
from plait._decompositions.subscripts import Side
from plait._errors import InvalidTypeError, InvalidValueError


class Strips(NamedTuple):
    """These are one side's strips, sorted by group. A table has a row for each axis, and a column for each strip."""

    sectors: list[Sectors]
    coordinates: Integers
    extents: Integers
    strides: Integers  # between the matrix's rows, or columns
    starts: Integers  # the first row, or column
    groups: Integers
    firsts: Integers  # each group's first strip, and then the count
    lengths: Integers  # each group's rows, or columns
    of_blocks: Integers


def _strips(sectors: list[Sectors], coordinates: Integers, of_blocks: Integers, groups: Integers) -> Strips:
    order = groups.argsort(kind="stable")
    coordinates, groups = coordinates[:, order], groups[order]
    (_, extents, strides, offsets), firsts = table_for(sectors, coordinates), offsets_of(np.bincount(groups))
    starts, lengths = offsets[:-1] - offsets[firsts[groups]], offsets[firsts[1:]] - offsets[firsts[:-1]]
    return Strips(sectors, coordinates, extents, strides, starts, groups, firsts, lengths, order.argsort()[of_blocks])


def _connected(rows: Integers, columns: Integers, row_count: int, column_count: int) -> tuple[Integers, Integers]:
    """Gives the group of each row strip and of each column strip, numbered in the order of their first rows."""
    roots = np.arange(row_count)
    while True:
        np.minimum.at(of_columns := np.full(column_count, row_count), columns, own := roots[rows])
        if (own == (reached := of_columns[columns])).all():
            numbers = (roots == np.arange(row_count)).cumsum() - 1
            return numbers[roots], numbers[of_columns]
        # Whole trees join, and are flattened, so that even a long chain of blocks takes few rounds.
        np.minimum.at(roots, own, reached)
        while (roots != (flatter := roots[roots])).any():
            roots = flatter


class Groups:
    def __init__(self, layout: BlockLayout, left: Side, right: Side) -> None:
        table, table_rows = layout._table, layout._rows
        filled = np.flatnonzero(table.offsets[1:] > table.offsets[:-1])  # an empty block connects nothing
        found = []
        for side in left, right:
            sectors = [layout.sectors[axis] for axis in side.axes]
            coordinates = table.coordinates[[table_rows[axis] for axis in side.axes]][:, filled]
            codes = codes_of(coordinates, [*map(len, sectors)])
            _, samples, of_blocks = np.unique(codes, return_index=True, return_inverse=True)
            found.append((sectors, coordinates[:, samples], of_blocks))
        (_, row_strips, rows), (_, column_strips, columns) = found
        row_groups, column_groups = _connected(rows, columns, row_strips.shape[1], column_strips.shape[1])
        self.rows, self.columns = _strips(*found[0], row_groups), _strips(*found[1], column_groups)
        # The blocks, with the axes of the rows and then those of the columns.
        axes = [table_rows[axis] for axis in left.axes + right.axes]
        self.offsets = table.offsets[filled]
        self.extents, self.strides = table.extents[axes][:, filled].T, table.strides[axes][:, filled].T

    def keys(self, label: Callable[[tuple[Any, ...]], Any] | None) -> list[Any]:
        """Gives each group's key on the new index."""
        strips = self.rows
        if label is None:
            return [*range(len(strips.lengths))]
        columns = [
            map(each._sorted_keys.__getitem__, row)
            for each, row in zip(strips.sectors, strips.coordinates.tolist(), strict=True)
        ]
        rows = zip(*columns, strict=True) if columns else [()] * len(strips.groups)
        found: dict[int, tuple[Any, Any]] = {}
        for group, row in zip(strips.groups.tolist(), rows, strict=True):
            try:
                hash(key := label(row))
            except TypeError as error:
                raise InvalidTypeError(
                    f"label({row!r}) failed: {error}. It takes one tuple, with the keys of a row's sectors, and gives "
                    "a hashable key"
                ) from error
            known, first = found.setdefault(group, (key, row))
            if known != key:
                raise InvalidValueError(
                    f"label gives {known!r} for the row {first!r} and {key!r} for {row!r}, but blocks connect these "
                    "rows, so they share one sector of the new index. Check the label's signs, or leave label= away"
                )
        return [key for key, _ in found.values()]
