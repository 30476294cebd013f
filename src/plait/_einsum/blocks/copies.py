"""Copies many strided boxes from one flat array to another, as one step on blocks."""

from __future__ import annotations

import numpy as np

from plait._blocks.sectors import Integers
from plait._einsum.blocks.steps import kernel_for
from plait._problems.block_step import Blocks, BlockStep
from plait._runtime.arrays import Array
from plait._runtime.places import Place


def copy_blocks(
    place: Place,
    source: Array,
    target: Array,
    extents: Integers,
    source_offsets: Integers,
    source_strides: Integers,
    target_offsets: Integers,
    target_strides: Integers,
    conjugate: bool = False,
) -> None:
    """Both arrays are contiguous, and the target's type may be wider. Call while `place.allocating`.

    Extents and strides have a row for each box, and count elements. The target's boxes must not overlap.
    """
    if not len(extents):
        return
    order = np.argsort(-target_strides.sum(axis=0), kind="stable")
    extents, source_strides, target_strides = (each.T[order] for each in (extents, source_strides, target_strides))
    labels, units = tuple(range(len(order))), frozenset(np.flatnonzero((extents == 1).all(axis=1)).tolist())
    own = [label for label in labels if label not in units]
    follows = [(each[own[:-1]] == (each * extents)[own[1:]]).all(axis=1) for each in (source_strides, target_strides)]
    inner = {own[at]: own[at + 1] for at in np.flatnonzero(follows[0] & follows[1]).tolist()}
    read = Blocks(labels, extents, extents, source_strides, source_offsets, inner, source.dtype, conjugate)
    written = Blocks(labels, extents, extents, target_strides, target_offsets, inner, target.dtype)
    numbers = np.arange(len(source_offsets) + 1)
    step = BlockStep(place, (read,), written, (numbers[:-1],), numbers, units, reach=max(source.size, target.size))
    kernel = kernel_for(step, "auto")[0]
    if not place.gpu:
        kernel.run([source], target, 1, 0)
        return
    kernel.run([*map(place.gpu.address, (source, target))], (), 1, 0, place.stream)
