"""The order of a contraction with sparse operands."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from itertools import combinations
from operator import attrgetter
from typing import NamedTuple

from plait._core.cache import BoundedCache
from plait._core.cost_model import Machine
from plait._core.progress import Progress
from plait._einsum.order.choice import ONE_CALL
from plait._einsum.order.given import given_order
from plait._einsum.order.search import Search
from plait._einsum.sparse.moves import Entries, Moves, Node
from plait._problems.network import Network

_MOST_EXHAUSTIVE, _MOST_GREEDY = 7, 150  # operands
_by_seconds = attrgetter("seconds")


class Question(NamedTuple):
    """A question holds all that decides the order. The fields before `optimize` are those of `Moves`."""

    network: Network
    entries: tuple[Entries | None, ...]
    machine: Machine
    constants: frozenset[int]
    stays_sparse: bool
    optimize: Hashable
    deterministic: bool


class Order(NamedTuple):
    root: Node
    source: str
    is_given: bool = False


_orders = BoundedCache[Order](256)


def order_for(question: Question, progress: Progress = False) -> Order:
    if not (order := _orders.get(question)):
        _orders.put(question, order := _search(question, progress))
    return order


def _search(question: Question, progress: Progress) -> Order:
    network, moves = question.network, Moves(*question[:5])
    if question.optimize != "auto" or network.is_empty:
        given = given_order(network, question.optimize)
        return Order(moves.follow(given.path), given.source, is_given=True)
    if len(moves.leaves) <= _MOST_EXHAUSTIVE:
        return Order(_exhaustive(moves), "by stored entries, of all orders")
    # What is good for dense operands of these shapes is seldom bad for sparse ones.
    as_if_dense = Search(network, moves.machine, moves.constants).run(ONE_CALL, progress, question.deterministic)
    found = [Order(moves.follow(order.path), f"{order.source}, ranked by stored entries") for order, _ in as_if_dense]
    if len(moves.leaves) <= _MOST_GREEDY:
        found.append(Order(_greedy(moves), "by stored entries, greedily"))
    return min(found, key=lambda order: order.root.seconds)


def _exhaustive(moves: Moves) -> Node:
    best = {leaf.operands: leaf for leaf in moves.leaves}
    for operands in range(1, 1 << len(moves.leaves)):
        if operands not in best:
            halves = [half for half in range(1, operands) if half & operands == half and half < operands ^ half]
            best[operands] = min((moves.join(best[half], best[operands ^ half]) for half in halves), key=_by_seconds)
    return best[max(best)]


def _greedy(moves: Moves) -> Node:
    @cache
    def rated(a: Node, b: Node) -> tuple[bool, float, Node]:
        node = moves.join(a, b)
        return not a.labels & b.labels, node.seconds - a.seconds - b.seconds, node

    waiting = [*moves.leaves]
    while len(waiting) > 1:
        joined = min((rated(a, b) for a, b in combinations(waiting, 2)), key=lambda rating: rating[:2])[2]
        waiting = [*(node for node in waiting if not node.operands & joined.operands), joined]
    return waiting[0]
