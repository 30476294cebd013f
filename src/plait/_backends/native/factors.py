"""ILU(0) on a GPU, by the kernels of factors.cu. Call all of it while `allocating`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, blocks_for, lanes_for, launch, pack
from plait._runtime.places import Place


def find_colors(place: Place, lower: Pattern) -> Array:
    """`lower` is a symmetric pattern's lower triangle, with its whole diagonal."""
    assert place.gpu
    rows, index, lanes = (
        lower.shape[0],
        lower.indices.dtype,
        lanes_for(max(lower.mean_row / 8, lower.longest_row / 256)),
    )
    tickets, colors = place.xp.zeros(1, np.uint32), place.xp.full(rows, -1, index)
    sweep = [*lower.csr, None, tickets, rows, 1, lanes, True]
    launch(place.gpu, kernel("find_colors", index), blocks_for(rows, BLOCK // lanes), place.stream, sweep, colors)
    return colors


def factorize(place: Place, pattern: Pattern, diagonal: Array, values: Array) -> None:
    """Overwrites the values by the factors. The first pivot that is zero or not finite spoils later rows."""
    assert place.gpu
    rows, lanes = pattern.shape[0], lanes_for(max(pattern.mean_row / 4, pattern.longest_row / 256))
    name, marks = kernel("factorize_rows", pattern.indices.dtype, values.dtype), place.xp.zeros(rows + 1, np.int32)
    fields = [*pattern.csr, diagonal, values, lanes]
    launch(place.gpu, name, blocks_for(rows, BLOCK // lanes), place.stream, fields, rows, marks[rows:], marks)


def substitutions(
    place: Place, pattern: Pattern, diagonal: Array, values: Array, order: Array, starts: Sequence[int], *vectors: Array
) -> list[Callable[[Any], None]]:
    """Gives the launches of z = inverse(L U) r, for the `vectors` r, y and z. `starts` has each colour's first row."""
    gpu = place.gpu
    assert gpu
    lanes = lanes_for(max(pattern.mean_row / 8, pattern.longest_row / 256))
    name = kernel("substitute_color", pattern.indices.dtype, values.dtype, vectors[0].dtype)
    *others, final = pairwise(starts)
    steps = [*((*each, True, False) for each in others), (*final, True, True)]
    steps += [(*each, False, True) for each in reversed(others)]
    fields = [*pattern.csr, diagonal, values, lanes]
    return [
        gpu.launcher(name, blocks_for(step[1] - step[0], BLOCK // lanes), pack(gpu, [fields, order, *step, *vectors]))
        for step in steps
    ]
