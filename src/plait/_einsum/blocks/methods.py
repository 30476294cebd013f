"""The methods of `BlockTensor` that move its blocks. Each is a contraction with one operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._blocks.arrays import described
from plait._blocks.layout import BlockLayout, table_for
from plait._blocks.sectors import Integers, Sectors, codes_of, united
from plait._blocks.tensor import BlockTensor
from plait._einsum.blocks.formula import Factor, Formula
from plait._einsum.blocks.request import operand_of
from plait._einsum.blocks.single import evaluate
from plait._einsum.blocks.views import blocks_of
from plait._einsum.parse.keywords import Keywords
from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.hook import needs_gradient, pytorch, untraced


def _formula(tensor: BlockTensor, sectors: Sequence[Sectors], layout: BlockLayout | None, title: str) -> Formula:
    axes = tuple(range(tensor.ndim))
    return Formula(title, tuple(map(str, axes)), tuple(sectors), (Factor(axes, tensor.layout),), Factor(axes, layout))


def _in_layout(tensor: BlockTensor, layout: BlockLayout | None, title: str) -> Any:
    """Gives the tensor's elements as the flat array of a layout that has its blocks, or as a dense array."""
    formula = _formula(tensor, (layout or tensor).sectors, layout, title)
    if needs_gradient(tensor):
        return pytorch().contract_blocks(formula, [tensor._lazy_data], {})[0]
    return evaluate(formula, [operand_of(tensor, "the tensor")], Keywords())[0]


@untraced
def to_dense(tensor: BlockTensor) -> Any:
    array = _in_layout(tensor, None, "to_dense")
    return np.asarray(array) if isinstance(array, np.generic) else array


@untraced
def in_one_layout(first: BlockTensor, second: BlockTensor) -> tuple[BlockLayout, Any, Any]:
    """Gives a layout with the blocks of both tensors, and each one's flat array in it."""
    one, other = (described(each._stored, "data") for each in (first, second))
    if type(one.framework) is not type(other.framework) or one.device != other.device:
        kinds = (f"a {type(each._stored).__name__} on {each.device}" for each in (first, second))
        raise InvalidTypeError(f"the data of one block tensor is {' and that of the other '.join(kinds)}; convert one")
    if first.layout == second.layout:
        return first.layout, first.data, second.data
    if first.ndim != second.ndim:
        raise InvalidValueError(f"a block tensor of {first.ndim} axes cannot be added to one of {second.ndim}")
    pairs = enumerate(zip(first.sectors, second.sectors, strict=True))
    sectors = [united(pair, ("the first tensor", "the second"), f"axis {axis}") for axis, pair in pairs]
    coordinates = np.concatenate([_coordinates(each, sectors) for each in (first, second)], axis=1)
    firsts = np.unique(codes_of(coordinates, [*map(len, sectors)]), return_index=True)[1]
    layout = BlockLayout._of(sectors, table_for(sectors, coordinates.take(firsts, axis=1)))
    arrays = (each.data if each.layout == layout else _in_layout(each, layout, "a sum") for each in (first, second))
    return layout, next(arrays), next(arrays)


def _coordinates(tensor: BlockTensor, sectors: Sequence[Sectors]) -> Integers:
    """Gives a row for each axis, in the numbers of `sectors`."""
    formula = _formula(tensor, sectors, None, "a sum")
    return blocks_of(formula, formula.operands[0], frozenset(), tensor.dtype).coordinates[tensor.layout._rows]
