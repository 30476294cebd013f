"""A contraction's labels, with the sectors of each and the layout of each operand."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from plait._blocks.layout import MOST_AXES, BlockLayout
from plait._blocks.sectors import Sectors, united
from plait._einsum.parse.expression import Subscripts, name_of, named_label, title_of, wiring_of
from plait._errors import InvalidTypeError, InvalidValueError
from plait._problems.network import Network, Term

Kind: TypeAlias = BlockLayout | tuple[int, ...]  # a block tensor's layout, or a dense array's shape

_UNIT = Sectors({0: 1})


class Factor(NamedTuple):
    """A factor is an operand or a result. A dense one has no layout, and is cut by its labels' sectors."""

    axes: Term
    layout: BlockLayout | None


class Formula(NamedTuple):
    title: str
    names: tuple[str, ...]  # of each label
    sectors: tuple[Sectors, ...]  # of each label, from all the tensors that have it
    operands: tuple[Factor, ...]
    result: Factor  # a label that repeats puts it on a diagonal
    finds_layout: bool = False  # whether the result gets a new layout, with each block that has a term
    drops: bool = False  # whether the result's layout may lack such blocks
    key_types: tuple[Any, ...] = ()  # so that no cache gives a result another call's keys

    @property
    def network(self) -> Network:
        axes, extents = tuple(each.axes for each in self.operands), tuple(each._total for each in self.sectors)
        return Network(axes, self.result.axes, extents, self.names)

    @property
    def nbytes(self) -> int:
        """Gives the memory of the layouts, which it keeps alive."""
        return sum(each.layout._nbytes for each in (*self.operands, self.result) if each.layout)

    @property
    def units(self) -> frozenset[int]:
        return frozenset(label for label, each in enumerate(self.sectors) if each._are_units)

    def shape_of(self, factor: Factor) -> tuple[int, ...]:
        """Gives the shape of the array that holds the factor."""
        return (factor.layout.size,) if factor.layout else tuple(self.sectors[label]._total for label in factor.axes)

    def pair(self, left: Factor, right: Factor, kept: Collection[int]) -> Formula:
        """Gives the formula of an intermediate."""
        sizes = [math.prod(self.shape_of(each)) for each in (left, right)]
        terms = [[each.axes[at] for at in each.layout.order] if each.layout else each.axes for each in (left, right)]
        result = Factor(labels_in_order(terms, sizes, kept), None)
        return self._replace(operands=(left, right), result=result, finds_layout=True, drops=False)

    def into(self, layout: BlockLayout) -> Formula:
        """Gives the same contraction with a result of that layout."""
        axes, sectors = self.result.axes, [*self.sectors]
        if layout.ndim != len(axes):
            raise InvalidValueError(f"{self.title} gives {len(axes)} axes, but out has {layout.ndim}")
        for label, own in zip(axes, layout.sectors, strict=True):
            index = f"index {self.names[label]!r}"
            sectors[label] = united([sectors[label], own], ["the plan's result", "out"], index)
            axes_of = ((x.layout, axis) for x in self.operands for axis, each in enumerate(x.axes) if each == label)
            is_dense = any(not own or own.sectors[axis]._is_uncut for own, axis in axes_of)
            if is_dense and sectors[label]._total != self.sectors[label]._total:
                raise InvalidValueError(f"{self.title}: out has sectors of {index} that a dense operand lacks")
        return self._replace(sectors=tuple(sectors), result=Factor(axes, layout), finds_layout=False)


def labels_in_order(terms: Sequence[Sequence[int]], sizes: Sequence[float], kept: Collection[int]) -> Term:
    """Lays out an intermediate, slowest label first. It ends as the larger input does, so that both are streamed."""
    small, large = terms if sizes[0] <= sizes[-1] else terms[::-1]
    shared = [label for label in large if label in small]
    return tuple(dict.fromkeys(label for label in (*shared, *small, *large) if label in kept))


def formula_for(subscripts: Subscripts, operands: Sequence[Kind], out: Kind | None) -> Formula:
    """Checks that the operands fit the subscripts and each other."""
    title, layouts = title_of(subscripts), [each if isinstance(each, BlockLayout) else None for each in operands]
    shapes = [each.shape if isinstance(each, BlockLayout) else each for each in operands]
    wiring = wiring_of(subscripts, shapes, unchecked=[place for place, each in enumerate(layouts) if each])
    target, count = out if isinstance(out, BlockLayout) else None, len(wiring.output_axes)
    if count > MOST_AXES:
        raise InvalidValueError(f"{title} gives {count} axes, but a tensor has at most {MOST_AXES}")
    if target and target.ndim != count:
        raise InvalidValueError(f"{title} gives {count} axes, but out has {target.ndim}")
    try:
        cut = _sectors_by_label([*wiring.axes, wiring.output_axes], [*layouts, target])
    except InvalidValueError as error:
        raise InvalidValueError(f"{title}: {error}") from None

    numbers = {label: number for number, label in enumerate(wiring.extents)}
    names = [*map(name_of, numbers)]
    sectors = [cut[label] if label in cut else Sectors._uncut(extent) for label, extent in wiring.extents.items()]
    factors = []
    for place, (labels, layout, shape) in enumerate(zip(wiring.axes, layouts, shapes, strict=True)):
        axes = [numbers[label] for label in labels]
        for axis, extent in enumerate(() if layout else shape):
            if extent == (own := sectors[axes[axis]])._total:
                continue
            if extent != 1:
                raise InvalidValueError(
                    f"{title}: {named_label(labels[axis])} is {extent} in operand {place}, shape {shape}, but its "
                    f"{len(own)} sectors add up to {own._total}. A dense operand must have them all, in sorted order"
                )
            axes[axis] = len(names)  # it is broadcast
            names.append("1")
            sectors.append(_UNIT)
        factors.append(Factor(tuple(axes), layout))

    result = Factor(tuple(numbers[label] for label in wiring.output_axes), target)
    has_sectors = not all(sectors[label]._is_uncut for label in result.axes)
    formula = Formula(title, tuple(names), tuple(sectors), tuple(factors), result, has_sectors and out is None)
    formula = formula._replace(key_types=tuple(each._key_type for each in sectors))
    if isinstance(out, tuple) and has_sectors:
        raise InvalidTypeError(f"{title} gives a block tensor, but out is a dense array; pass a BlockTensor")
    if isinstance(out, tuple) and out != formula.shape_of(result):
        raise InvalidValueError(f"{title} gives shape {formula.shape_of(result)}, but out has shape {out}")
    return formula


def _sectors_by_label(
    terms: Sequence[Sequence[Hashable]], layouts: Sequence[BlockLayout | None]
) -> dict[Hashable, Sectors]:
    """The last term is the output's."""
    found: dict[Hashable, list[tuple[Sectors, int]]] = {}
    for place, (labels, layout) in enumerate(zip(terms, layouts, strict=True)):
        for label, sectors in zip(labels, layout.sectors if layout else (), strict=False):
            found.setdefault(label, []).append((sectors, place))
    cut = {}
    for label, own in found.items():
        owners = ("out" if place == len(terms) - 1 else f"operand {place}" for _, place in own)
        cut[label] = own[0][0] if len(own) == 1 else united([each for each, _ in own], [*owners], named_label(label))
    return cut
