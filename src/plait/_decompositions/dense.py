"""A dense array as one matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._blocks.sectors import Integers
from plait._decompositions.operand import Operand
from plait._decompositions.subscripts import Side, sides_of
from plait._problems.decompositions import DecompositionProblem, Reals
from plait._runtime.arrays import Array


class DenseOperand(Operand):
    def __init__(self, function: str, subscripts: Any, array: Any) -> None:
        super().__init__(function, array)
        self._left, self._right = sides_of(function, subscripts, self.source.shape)
        sides = [math.prod(self._extents(side.axes)) for side in (self._left, self._right)]
        self.rows, self.columns = np.array(sides, np.int64)[:, None][:, : all(sides)]

    def _extents(self, axes: Sequence[int]) -> list[int]:
        return [self.source.shape[axis] for axis in axes]

    def matrices(self, problem: DecompositionProblem) -> Array:
        rows, columns = self._left.axes, self._right.axes
        axes = rows + columns if problem.is_row_major[0] else columns + rows
        matrix = self.place.xp.empty(self._extents(axes), self.dtype)
        matrix[...] = self.place.fetch(self.source).transpose(axes)
        self.place.finish_reading(self.source)
        return matrix.reshape(-1)

    def factors(
        self, problem: DecompositionProblem, vectors: Array, counts: Integers, values: Reals | None, wanted: bool
    ) -> tuple[Any, Any, Any]:
        count = int(counts.sum())
        left = self._factor(self._left, vectors, count)
        right = self._factor(self._right, vectors[int(problem.right_offsets.sum()) :], count)
        return left, self._values_in_kind(values[:count]) if wanted and values is not None else None, right

    def _factor(self, side: Side, vectors: Array, count: int) -> Any:
        shape, axes = (count, *self._extents(side.axes)), [*range(1, len(side.axes) + 1)]
        axes.insert(side.new_axis, 0)
        view = vectors[: math.prod(shape)].reshape(shape).transpose(axes)
        return self._result(view.shape, self.dtype, lambda out: self.place.xp.copyto(out, view))
