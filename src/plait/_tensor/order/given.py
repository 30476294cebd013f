"""The option `optimize=`, where it names an order or a way to find one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from opt_einsum import get_symbol, paths

from plait._errors import InvalidTypeError, InvalidValueError
from plait._tensor.network import Network
from plait._tensor.order.tree import Order, Tree

Finder = Callable[..., Any]  # as opt_einsum has them: (inputs, output, extents, a limit) -> a path


def checked_optimize(optimize: Any) -> Hashable:
    """In a form that can be compared."""
    if optimize is None or isinstance(optimize, bool):
        return "auto" if optimize else False
    if isinstance(optimize, _ByIdentity):
        return optimize
    if isinstance(optimize, str):
        try:
            paths.get_path_fn(optimize)
        except KeyError:
            raise InvalidValueError(
                f"optimize={optimize!r} is unknown; use 'auto', a name of opt_einsum's such as 'greedy', 'optimal' "
                "or 'dp', or a path such as [(0, 1), (0, 1)]"
            ) from None
        return optimize
    if hasattr(optimize, "get_path"):  # cotengra's tree
        optimize = optimize.get_path()
    elif callable(optimize):
        return _ByIdentity(optimize)
    return _checked_path(optimize, "optimize=")


def _checked_path(optimize: Any, source: str) -> tuple[tuple[int, ...], ...]:
    try:
        steps = [step for step in optimize if not (isinstance(step, str) and step == "einsum_path")]
        return tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise InvalidTypeError(
            f"{source}{optimize!r} is not an order; pass 'auto', or a path such as [(0, 1), (0, 1)]"
        ) from None


class _ByIdentity:
    def __init__(self, finder: Finder) -> None:
        self.finder = finder

    def __hash__(self) -> int:
        return id(self.finder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.finder is self.finder


def given_order(network: Network, optimize: Any) -> Order:
    """`optimize` has been checked, and is not "auto"."""
    tree, operands = Tree(network), range(len(network.terms))
    if isinstance(optimize, tuple):
        follow(tree, operands, optimize)
        return Order(tree.path, "as given", is_given=True)
    if optimize is False or network.is_empty:
        node = 0
        for operand in operands[1:]:
            node = tree.join(node, operand)
        return Order(tree.path, "from left to right", is_given=True)
    if isinstance(optimize, str):
        join_by(tree, operands, paths.get_path_fn(optimize))
        return Order(tree.path, f"by opt_einsum's {optimize}", is_given=True)
    join_by(tree, operands, lambda *problem: _checked_path(optimize.finder(*problem), "the optimizer's "), get_symbol)
    return Order(tree.path, "by the given optimizer", is_given=True)


def join_by(tree: Tree, nodes: Sequence[int], finder: Finder, symbol: Callable[[int], Hashable] = int) -> int:
    """Contracts `nodes` into one. Sets of numbers, unlike those of letters, have the same order in every run."""
    if len(nodes) <= 2:
        return tree.join(*nodes) if len(nodes) == 2 else nodes[0]
    inputs = [frozenset(map(symbol, tree.nodes[node])) for node in nodes]
    extents = {symbol(label): tree.network.extents[label] for node in nodes for label in tree.nodes[node]}
    return follow(tree, nodes, finder(inputs, frozenset(map(symbol, tree.labels_kept(nodes))), extents, None))


def follow(tree: Tree, nodes: Sequence[int], path: Iterable[Sequence[int]]) -> int:
    """`path` is numbered as `numpy.einsum_path` does: each step takes some places, and its result goes last."""
    waiting = [*nodes]
    for number, places in enumerate(path):
        if not places or len(set(places)) != len(places) or not all(0 <= place < len(waiting) for place in places):
            raise InvalidValueError(
                f"step {number} of the path is {tuple(places)}, but it must name different places among the "
                f"{len(waiting)} operands that are left"
            )
        taken = [waiting.pop(place) for place in sorted(places, reverse=True)][::-1]
        waiting.append(join_by(tree, taken, paths.greedy))
    if len(waiting) != 1:
        raise InvalidValueError(f"the path leaves {len(waiting)} operands; it must contract them all")
    return waiting[0]
