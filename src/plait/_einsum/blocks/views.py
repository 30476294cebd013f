"""Describes the blocks of an operand by label: those of a layout, of a dense array, of a diagonal and of a slice."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from plait._blocks.sectors import Integers, Sectors
from plait._einsum.blocks.formula import Factor, Formula
from plait._problems.block_step import Blocks, inner_labels
from plait._problems.network import distinct
from plait._runtime.arrays import DType
from plait._runtime.memory import require_host_memory


def blocks_of(formula: Formula, factor: Factor, units: frozenset[int], dtype: DType, conjugate: bool = False) -> Blocks:
    """Gives all the factor's blocks, with the formula's numbers for their sectors."""
    if not (layout := factor.layout):
        counts = [len(formula.sectors[label]) for label in distinct(factor.axes)]
        count = math.prod(counts)
        require_host_memory(32 * count * len(counts), f"{formula.title}, which cuts a dense array in {count} blocks,")
        return dense_blocks(formula, factor, np.indices(counts).reshape(len(counts), count), dtype, conjugate)
    coordinates, extents, strides, offsets = layout._table
    labels = tuple(factor.axes[axis] for axis in layout.order)
    uncut = []
    for row, (axis, label) in enumerate(zip(layout.order, labels, strict=True)):
        if len(own := layout.sectors[axis]) == len(formula.sectors[label]):
            continue
        if own._is_uncut:
            uncut.append(row)
            continue
        coordinates = coordinates.copy()
        coordinates[row] = formula.sectors[label]._numbers_of(own._sorted_keys)[coordinates[row]]
    inner = {} if uncut else inner_labels(labels, units)
    blocks = Blocks(labels, coordinates, extents, strides, offsets[:-1], inner, dtype, conjugate)
    for row in uncut:
        blocks = _cut(blocks, row, formula.sectors[labels[row]])
    return blocks if len({*labels}) == len(labels) else _diagonal(blocks)


def _cut(blocks: Blocks, row: int, sectors: Sectors) -> Blocks:
    """Cuts each block along an axis that spans all these sectors."""
    require_host_memory(3 * blocks.coordinates.nbytes * len(sectors), f"cutting a dense axis in {len(sectors)} sectors")
    parents, numbers = np.indices((len(blocks.offsets), len(sectors))).reshape(2, -1)
    blocks = blocks.picked(parents)
    blocks.coordinates[row], blocks.extents[row] = numbers, sectors._size_array[numbers]
    return blocks._replace(offsets=blocks.offsets + sectors._starts[numbers] * blocks.strides[row])


def _diagonal(blocks: Blocks) -> Blocks:
    labels, firsts = distinct(blocks.labels), [*map(blocks.labels.index, blocks.labels)]
    blocks = blocks.picked(np.flatnonzero((blocks.coordinates == blocks.coordinates[firsts]).all(axis=0)))
    rows = [*dict.fromkeys(firsts)]
    strides = np.equal.outer(rows, firsts) @ blocks.strides
    return blocks._replace(
        labels=labels, coordinates=blocks.coordinates[rows], extents=blocks.extents[rows], strides=strides, inner={}
    )


def dense_blocks(
    formula: Formula, factor: Factor, coordinates: Integers, dtype: DType, conjugate: bool = False
) -> Blocks:
    """Gives those blocks of a row-major array. `coordinates` has a row for each distinct label."""
    labels, sectors = distinct(factor.axes), formula.sectors
    steps, step = dict.fromkeys(labels, 0), 1
    for label in reversed(factor.axes):
        steps[label] += step
        step *= sectors[label]._total
    extents, strides = np.empty_like(coordinates), np.empty_like(coordinates)
    offsets = np.zeros(coordinates.shape[1], np.int64)
    for row, label in enumerate(labels):
        extents[row], strides[row] = sectors[label]._size_array[coordinates[row]], steps[label]
        offsets += sectors[label]._starts[coordinates[row]] * steps[label]
    inner = {
        outer: label
        for outer, label in pairwise(label for label in labels if sectors[label]._total != 1)
        if len(sectors[label]) == 1 and steps[outer] == steps[label] * sectors[label]._total
    }
    return Blocks(labels, coordinates, extents, strides, offsets, inner, dtype, conjugate)


def sliced(formula: Formula, blocks: Blocks, bounds: dict[int, tuple[int, int]]) -> Blocks:
    """Gives what lies within the bounds, which are those of each label's dense axis."""
    for label, (low, high) in bounds.items():
        if label not in blocks.labels:
            continue
        row = blocks.labels.index(label)
        starts, extents = formula.sectors[label]._starts[blocks.coordinates[row]], blocks.extents.copy()
        skipped = np.maximum(low - starts, 0)
        extents[row] = np.minimum(high - starts, extents[row]) - skipped
        inner = {outer: own for outer, own in blocks.inner.items() if own != label}
        blocks = blocks._replace(extents=extents, offsets=blocks.offsets + skipped * blocks.strides[row], inner=inner)
        blocks = blocks.picked(np.flatnonzero(extents[row] > 0))
    return blocks
