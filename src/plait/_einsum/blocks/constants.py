"""A plan's constant block tensors: copied in, and contracted with each other as far as the order allows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from plait._einsum.blocks.contraction import Contraction
from plait._einsum.blocks.formula import Factor
from plait._einsum.blocks.order import Order
from plait._einsum.blocks.request import Operand, Request
from plait._einsum.dense.constants import copied_in
from plait._einsum.order.tree import Tree
from plait._einsum.parse.request import limit_for
from plait._runtime.arrays import Dense, describe
from plait._runtime.numbers.contraction_types import Types
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place


class Folded(NamedTuple):
    """The work that is left for each call. Its operands are the variable ones, and then `arrays`."""

    request: Request
    order: Order
    arrays: list[Dense]
    contracted_bytes: int  # of those arrays that are not mere copies


def fold(
    request: Request, order: Order, operands: Sequence[Operand], constants: Collection[int], place: Place
) -> Folded:
    """What is contracted takes at most half of the limit. Call while `place.allocating`."""
    if not constants:
        return Folded(request, order, [], 0)
    formula, count, dtype = request.formula, len(operands), sum_dtype(request.types.operands)
    nodes = dict(enumerate(zip(formula.operands, operands, strict=True)))
    for at in constants:
        nodes[at] = (
            nodes[at][0],
            operands[at]._replace(dense=describe(copied_in(operands[at].dense, place), "a constant")),
        )
    known, sizes, pairs, tree = {*constants}, dict[int, int](), {}, Tree(formula.network, order.path)
    for node, pair in enumerate(order.path, count):
        pairs[node] = pair
        if not known.issuperset(pair) or node == len(tree.nodes) - 1:
            continue
        factors, inputs = zip(*map(nodes.__getitem__, pair), strict=True)
        room = (request.memory_limit or limit_for(request.device, request.deterministic, None).nbytes) // 2
        own = request._replace(
            formula=formula.pair(factors[0], factors[1], tree.nodes[node]),
            dtypes=tuple(each.dense.dtype for each in inputs),
            conjugates=tuple(each.is_conjugate for each in inputs),
            types=Types(dtype, dtype),
            optimize="auto",
        )
        contraction, arrays = Contraction(own, place, inputs[0].dense), [each.dense for each in inputs]
        if contraction.result_bytes + sum(sizes.values()) > room:
            continue
        array = contraction.run(arrays, None, arrays[0], 1, 0, place.stream if place.gpu else None)
        for each in pairs.pop(node):
            del nodes[each]
            sizes.pop(each, None)
        layout, sizes[node] = contraction.layout, contraction.result_bytes
        nodes[node] = Factor(own.formula.result.axes, layout), Operand(describe(array, "constant"), layout)
        known.add(node)

    left = sorted(nodes, key=lambda node: node in known)
    numbers = {node: number for number, node in enumerate([*left, *pairs])}
    factors, inputs = zip(*map(nodes.__getitem__, left), strict=True)
    request = request._replace(
        formula=formula._replace(operands=factors),
        dtypes=tuple(each.dense.dtype for each in inputs),
        conjugates=tuple(each.is_conjugate for each in inputs),
        memory_limit=request.memory_limit and request.memory_limit - sum(sizes.values()),
    )
    path = tuple((numbers[a], numbers[b]) for a, b in pairs.values())
    arrays = [nodes[node][1].dense for node in left if node in known]
    return Folded(request, Order(path, order.source), arrays, sum(sizes.values()))
