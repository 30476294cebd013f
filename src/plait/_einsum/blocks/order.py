"""The order of a contraction of block tensors, rated by the products of their blocks."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import combinations, count
from typing import NamedTuple

from plait._core.cache import BoundedCache
from plait._core.cost_model import Machine
from plait._core.progress import Progress
from plait._einsum.blocks.formula import Formula
from plait._einsum.blocks.matching import match, work_of
from plait._einsum.order.choice import ONE_CALL
from plait._einsum.order.given import given_order
from plait._einsum.order.search import Search
from plait._einsum.order.tree import Path
from plait._problems.block_step import Blocks

_MOST_EXHAUSTIVE, _MOST_GREEDY, _MOST_CANDIDATES = 7, 60, 3
_PRODUCT_ELEMENTS = 200  # a product of blocks, however small, takes as long as moving so many
_CONSTANT_SHARE = 1e-3  # of work that a plan does only once


class Order(NamedTuple):
    path: Path
    source: str


class _Node(NamedTuple):
    seconds: float  # of all the steps that lead to it
    operands: int  # a bit for each
    blocks: Blocks  # of which only the coordinates and the extents count
    size: float
    children: tuple[_Node, ...] = ()


_orders = BoundedCache[Order](1024)


def order_for(
    formula: Formula,
    leaves: Sequence[Blocks],
    machine: Machine,
    optimize: Hashable,
    constants: Collection[int] = (),
    progress: Progress = False,
    deterministic: bool = False,
) -> Order:
    if optimize == "auto" and len(leaves) <= 2:
        return Order(((0, 1),)[: len(leaves) - 1], "with no choice")
    network = formula.network
    if optimize != "auto" or network.is_empty:
        return Order(*given_order(network, optimize)[:2])
    if deterministic:  # its bits must not depend on earlier calls
        return _search(formula, leaves, machine, constants, progress, deterministic)
    # Each step of a sweep has new layouts, which differ too little from the last to be worth a search.
    amounts = (*network.extents, *(each.size for each in leaves), *(len(each.offsets) for each in leaves))
    key = network.axes, network.output_axes, machine, frozenset(constants), *(int(x).bit_length() for x in amounts)
    if not (order := _orders.get(key)):
        _orders.put(key, order := _search(formula, leaves, machine, constants, progress, deterministic))
    return order


def _search(
    formula: Formula,
    leaves: Sequence[Blocks],
    machine: Machine,
    constants: Collection[int],
    progress: Progress,
    deterministic: bool,
) -> Order:
    network, rating = formula.network, _Rating(formula, leaves, machine, constants)
    if len(leaves) <= _MOST_EXHAUSTIVE:
        return Order(rating.path_to(rating.best()), "by the blocks' cost, of all orders")
    # What is good for dense operands of these shapes is seldom bad for their blocks.
    best: tuple[float, Order] | None = None
    for order, _ in Search(network, machine, constants).run(ONE_CALL, progress, deterministic)[:_MOST_CANDIDATES]:
        if root := rating.follow(order.path, best[0] if best else math.inf):
            best = root.seconds, Order(order.path, f"{order.source}, ranked by the blocks' cost")
    assert best
    root = rating.greedy(best[0]) if len(leaves) <= _MOST_GREEDY else None
    return Order(rating.path_to(root), "by the blocks' cost, greedily") if root else best[1]


class _Rating:
    """Counting a pair's work is cheap, and finding its result's blocks is not. So pairs wait under a lower bound."""

    def __init__(
        self, formula: Formula, leaves: Sequence[Blocks], machine: Machine, constants: Collection[int]
    ) -> None:
        self._formula, self._machine, self._counts = formula, machine, [*map(len, formula.sectors)]
        self._variables = sum(1 << place for place in range(len(leaves)) if place not in constants)
        self._leaves = [_Node(0.0, 1 << place, each, each.size) for place, each in enumerate(leaves)]
        self._results: dict[int, tuple[Blocks, float]] = {}  # by the operands, which alone decide them

    @cached_property
    def _users(self) -> list[int]:
        """Gives the operands that have each label. The result's bit follows theirs."""
        users = [0] * len(self._counts)
        for place, factor in enumerate((*self._formula.operands, self._formula.result)):
            for label in factor.axes:
                users[label] |= 1 << place
        return users

    def _share(self, a: _Node, b: _Node) -> float:
        return 1 if (a.operands | b.operands) & self._variables else _CONSTANT_SHARE

    def _reading(self, a: _Node, b: _Node) -> float:
        """Gives a bound of the seconds up to the pair's result, from their sizes alone."""
        own = self._machine.step_seconds + (a.size + b.size) / self._machine.elements
        return a.seconds + b.seconds + self._share(a, b) * own

    def _multiplying(self, a: _Node, b: _Node) -> float:
        """Gives a closer bound, which lacks only the writing of the result."""
        products, multiplications = work_of(a.blocks, b.blocks, self._counts)
        own = multiplications / self._machine.products + products * _PRODUCT_ELEMENTS / self._machine.elements
        return self._reading(a, b) + self._share(a, b) * own

    def _joined(self, a: _Node, b: _Node, seconds: float) -> _Node:
        operands = a.operands | b.operands
        if operands not in self._results:
            labels = dict.fromkeys((*a.blocks.labels, *b.blocks.labels))
            kept = tuple(label for label in labels if self._users[label] & ~operands)
            found = match([a.blocks, b.blocks], kept, self._counts)
            blocks = a.blocks._replace(
                labels=kept, coordinates=found.coordinates, extents=found.extents, offsets=found.starts[:-1]
            )
            self._results[operands] = blocks, blocks.size
        blocks, size = self._results[operands]
        return _Node(seconds + self._share(a, b) * size / self._machine.elements, operands, blocks, size, (a, b))

    def best(self) -> _Node:
        """Settles sets of operands from the cheapest up, as Dijkstra's algorithm does, until it has them all."""
        settled: dict[int, _Node] = {}
        everything, tickets = (1 << len(self._leaves)) - 1, count()
        waiting: list[tuple[float, int, bool, tuple[_Node, ...]]]
        waiting = [(0.0, next(tickets), True, (leaf,)) for leaf in self._leaves]
        while everything not in settled:
            seconds, _, is_counted, nodes = heapq.heappop(waiting)
            if sum(each.operands for each in nodes) in settled:
                continue
            if len(nodes) == 1:
                node = settled[nodes[0].operands] = nodes[0]
                for other in settled.values():
                    if not other.operands & node.operands:
                        bound = self._reading(other, node) + self._least_rest(other.operands | node.operands)
                        heapq.heappush(waiting, (bound, next(tickets), False, (other, node)))
            elif is_counted:
                rest = self._least_rest(nodes[0].operands | nodes[1].operands)
                node = self._joined(nodes[0], nodes[1], seconds - rest)
                heapq.heappush(waiting, (node.seconds + rest, next(tickets), True, (node,)))
            else:
                bound = self._multiplying(*nodes) + self._least_rest(nodes[0].operands | nodes[1].operands)
                heapq.heappush(waiting, (bound, next(tickets), True, nodes))
        return settled[everything]

    def _least_rest(self, operands: int) -> float:
        """Each variable outside these operands must still be read."""
        others = (leaf for leaf in self._leaves if leaf.operands & self._variables & ~operands)
        return sum(leaf.size for leaf in others) / self._machine.elements

    def follow(self, path: Iterable[tuple[int, int]], most_seconds: float) -> _Node | None:
        """Gives the root of that order, or None as soon as it is known to take longer."""
        nodes = [*self._leaves]
        for left, right in path:
            if (seconds := self._multiplying(nodes[left], nodes[right])) >= most_seconds:
                return None
            nodes.append(self._joined(nodes[left], nodes[right], seconds))
        return nodes[-1] if nodes[-1].seconds < most_seconds else None

    def greedy(self, most_seconds: float) -> _Node | None:
        """Takes the cheapest step among the pairs that share a label, again and again."""
        waiting, rated = {leaf.operands: leaf for leaf in self._leaves}, dict[tuple[int, int], float]()
        while len(waiting) > 1:
            pairs = [*combinations(waiting.values(), 2)]
            pairs = [(a, b) for a, b in pairs if not {*a.blocks.labels}.isdisjoint(b.blocks.labels)] or pairs
            for a, b in pairs:
                if (a.operands, b.operands) not in rated:
                    rated[a.operands, b.operands] = self._multiplying(a, b) - a.seconds - b.seconds
            a, b = min(pairs, key=lambda pair: rated[pair[0].operands, pair[1].operands])
            if (seconds := rated[a.operands, b.operands] + a.seconds + b.seconds) >= most_seconds:
                return None
            del waiting[a.operands], waiting[b.operands]
            waiting[a.operands | b.operands] = self._joined(a, b, seconds)
        (root,) = waiting.values()
        return root if root.seconds < most_seconds else None

    def path_to(self, root: _Node) -> Path:
        pairs: list[tuple[int, int]] = []

        def number_of(node: _Node) -> int:
            if not node.children:
                return node.operands.bit_length() - 1
            left, right = map(number_of, node.children)
            pairs.append((left, right))
            return len(self._leaves) + len(pairs) - 1

        number_of(root)
        return tuple(pairs)
