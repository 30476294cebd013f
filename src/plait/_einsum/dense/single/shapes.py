"""What one call's shapes and strides have in common with those of other calls: all but the numbers."""

from __future__ import annotations

from collections.abc import Sequence
from operator import ge
from typing import Any

from plait._problems.network import UNIT, Network, Term
from plait._problems.sizes import Size, Sizes, picker
from plait._runtime.arrays import Dense
from plait._runtime.arrays.torch_arrays import PyTorch


class IrregularStrides(Exception):
    """An array is reversed or overlaps itself."""


def numbers_of(kinds: Sequence[Any]) -> list[int]:
    """Gives each array's shape and strides in turn, from its signature."""
    numbers: list[int] = []
    for kind in kinds:
        numbers += kind[1]
        numbers += kind[2]
    return numbers


class Shapes:
    """This takes the calls whose axes lie in the same order as in one call, and have gaps in the same places.

    The variables are the labels' extents, the strides that follow a gap, and each array's unit of strides.
    """

    def __init__(self, network: Network, arrays: Sequence[Dense], kinds: Sequence[Any]) -> None:
        """`arrays` are the operands and any `out`."""
        self.extents = tuple(Size(extent, [label]) for label, extent in enumerate(network.extents))
        self.strides: list[list[int]] = []  # of each array's axes, in elements
        self.spans: list[int] = []  # of each array: no offset is as large
        self._units = [1 if isinstance(each.framework, PyTorch) else each.dtype.itemsize for each in arrays]
        self._first_gap = len(self.extents) + len(arrays)
        self._gaps: list[tuple[int, int]] = []  # each one's place among the numbers, and its unit
        self._bounds: list[tuple[int, int]] = []  # each such stride, and the least that it may be
        expected: dict[int, int] = {}  # by the place among the numbers
        sources: dict[int, int] = {}  # of each label's extent
        start = 0
        for place, (axes, kind) in enumerate(zip([*network.axes, network.output_axes], kinds, strict=False)):
            unit = self._units[place]
            self._add_strides(axes, kind[2], unit, start + len(axes))
            for axis, label in enumerate(axes):
                expected[start + axis] = 1 if label == UNIT else self.extents[label]
                if label != UNIT:
                    sources.setdefault(label, start + axis)
                    scale = 1 if unit == 1 else Size(unit, [len(self.extents) + place])
                    expected[start + len(axes) + axis] = self.strides[place][axis] * scale
            start += 2 * len(axes)
        self.sizes = Sizes(self._first_gap + len(self._gaps))
        self._pick_extents = picker([sources[label] for label in range(len(self.extents))])
        self._pick_given, self._pick_expected = picker([*expected]), self.sizes.picker(expected.values())
        self._pick_bounds = [self.sizes.picker(side) for side in zip(*self._bounds, strict=True)]

    def _add_strides(self, axes: Term, given: Sequence[int], unit: int, start: int) -> None:
        strides, reach = [0] * len(axes), 1
        for axis in sorted(range(len(axes)), key=given.__getitem__):
            if axes[axis] == UNIT or not given[axis]:
                continue
            stride, remainder = divmod(given[axis], unit)
            if remainder or stride < reach:
                raise IrregularStrides
            if stride > reach:
                self._bounds.append((gap := Size(stride, [self._first_gap + len(self._gaps)]), reach))
                self._gaps.append((start + axis, unit))
                reach = gap
            strides[axis], reach = reach, reach * self.extents[axes[axis]]
        self.strides.append(strides)
        self.spans.append(reach)

    def sizes_for(self, numbers: list[int]) -> list[int] | None:
        """Gives the sizes of a call with these numbers, or None if it is not of this kind or has no products."""
        if 0 in (extents := self._pick_extents(numbers)):
            return None
        sizes = [*extents, *self._units]
        for place, unit in self._gaps:
            sizes.append(numbers[place] // unit)
        self.sizes.complete(sizes)
        if self._pick_given(numbers) != self._pick_expected(sizes):
            return None
        if self._gaps and not all(map(ge, *(pick(sizes) for pick in self._pick_bounds))):
            return None
        return sizes
