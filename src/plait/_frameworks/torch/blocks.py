"""Records a contraction of block tensors in PyTorch's autograd, as operations on their flat tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from plait._blocks.layout import BlockLayout
from plait._einsum.blocks.contraction import leaves_of, order_of
from plait._einsum.blocks.formula import Factor, Formula
from plait._einsum.blocks.operation import BlockContraction
from plait._einsum.blocks.request import operand_of, options_for, request_for
from plait._einsum.order.tree import Tree
from plait._einsum.parse.keywords import Keywords
from plait._frameworks.step import Options
from plait._frameworks.torch.autograd import record
from plait._frameworks.torch.transforms import stand_in
from plait._frameworks.torch.wrapped import suspended


def contract_blocks(formula: Formula, tensors: Sequence[Tensor], options: Options) -> tuple[Tensor, BlockLayout | None]:
    """The tensors have one type. Each pair is a step whose result is saved, except under a limit or in halves."""
    nodes = [*zip(formula.operands, tensors, strict=True)]
    if len(nodes) > 2 and options.get("memory_limit") is None and tensors[0].itemsize > 2:
        keywords, options = Keywords(**options), {**options, "optimize": "auto"}
        operands = [_without_values(each, f"operand {place}") for place, each in enumerate(tensors)]
        request = request_for(formula, operands, None, keywords, options_for(keywords))[0]
        path = order_of(request, leaves_of(request), progress=keywords.progress).path
        for (left, right), kept in zip(path[:-1], Tree(formula.network, path).nodes[len(nodes) :], strict=False):
            pair = formula.pair(nodes[left][0], nodes[right][0], kept)
            nodes.append(_recorded(pair, [nodes[left][1], nodes[right][1]], options))
        nodes = [nodes[at] for at in path[-1]]
    factors, arrays = zip(*nodes, strict=True)
    factor, tensor = _recorded(formula._replace(operands=factors), arrays, options)
    return tensor, factor.layout


def _without_values(tensor: Tensor, role: str) -> Any:
    return operand_of(suspended(stand_in(tensor).detach), role)


def _recorded(formula: Formula, tensors: Sequence[Tensor], options: Options) -> tuple[Factor, Any]:
    operation = BlockContraction(formula)
    result = record(operation, tensors, options)
    return operation.factor, result
