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


class ColorSubstitution:
    """This applies the inverse of L U, whose rows are in the `order` of their colours, from each of `starts` on."""

    def __init__(self, place: Place, pattern: Pattern, diagonal: Array, order: Array, starts: Sequence[int]) -> None:
        assert place.gpu
        self._gpu, self._pattern, self._diagonal, self._order = place.gpu, pattern, diagonal, order
        self.columns = place.xp.concatenate([~order[: starts[1]], order[starts[1] :]]).take(pattern.indices)
        *others, final = pairwise(starts)
        self._steps = [*((*each, True, False) for each in others[1:]), (*final, True, True)]
        self._steps += [(*each, False, True) for each in reversed(others)]

    def launches(self, values: Array, r: Array, z: Array) -> list[Callable[[Any], None]]:
        gpu, pattern = self._gpu, self._pattern
        lanes = lanes_for(max(pattern.mean_row / 8, pattern.longest_row / 256))
        name = kernel("substitute_color", pattern.indices.dtype, values.dtype, r.dtype)
        fields = [pattern.indptr, self.columns, self._diagonal, values, lanes]
        return [
            gpu.launcher(
                name,
                blocks_for(last - first, BLOCK // lanes),
                pack(gpu, [fields, self._order, first, last, *parts, r, z]),
                waits_itself=True,
            )
            for first, last, *parts in self._steps
        ]
