"""The option `optimize=`, where it names an order or a way to find one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from opt_einsum import paths

from plait._einsum.order.foreign import Finder, SlicedPath, ask, checked_path, finder_named, is_tree, package_of
from plait._einsum.order.tree import Path, Tree
from plait._errors import InvalidTypeError, InvalidValueError
from plait._problems.network import Network


class SlicedOrderError(InvalidValueError):
    """An order has slices, but the contraction cannot follow them."""


class Given(NamedTuple):
    path: Path
    source: str
    sliced: frozenset[int] = frozenset()  # labels that are taken one value at a time


def checked_optimize(optimize: Any) -> Hashable:
    """Checks `optimize=`, and gives it in a form that can be hashed and compared."""
    if optimize is None or isinstance(optimize, bool):
        return "auto" if optimize else False
    if isinstance(optimize, (_ByIdentity, SlicedPath)):
        return optimize
    if isinstance(optimize, str):
        finder_named(optimize)
        return optimize
    if isinstance(optimize, type):
        raise InvalidTypeError(f"optimize={optimize.__name__} is a class; pass an instance, {optimize.__name__}(...)")
    if callable(optimize) and not is_tree(optimize):
        return _ByIdentity(optimize)
    return checked_path(optimize, "optimize=")


class _ByIdentity:
    def __init__(self, finder: Finder) -> None:
        self.finder = finder

    def __hash__(self) -> int:
        return id(self.finder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.finder is self.finder


def given_order(network: Network, optimize: Any) -> Given:
    """Gives the user's order for a contraction with sparse or block operands, and refuses one that has slices."""
    given = given_with_slices(network, optimize)
    if given.sliced:
        names = ", ".join(network.names[label] for label in sorted(given.sliced))
        raise SlicedOrderError(
            f"the order of optimize= slices {names}, but a contraction with sparse operands or block tensors chooses "
            "its own slices; pass the tree's get_path(), or an optimizer that does not slice, and bound the memory "
            "with memory_limit="
        )
    return given


def given_with_slices(network: Network, optimize: Any) -> Given:
    """Gives the user's order and its slices. `optimize` is already checked, and "auto" only for an empty network."""
    tree, operands = Tree(network), range(len(network.terms))
    if isinstance(optimize, SlicedPath):
        follow(tree, operands, optimize.steps)
        return Given(tree.path, "as given", frozenset() if network.is_empty else optimize.labels_in(network))
    if isinstance(optimize, tuple):
        follow(tree, operands, optimize)
        return Given(tree.path, "as given")
    if optimize is False or network.is_empty:
        node = 0
        for operand in operands[1:]:
            node = tree.join(node, operand)
        return Given(tree.path, "from left to right")
    if isinstance(optimize, str):
        finder = finder_named(optimize)
        if package_of(finder) == "opt_einsum":
            join_by(tree, operands, finder)
            return Given(tree.path, f"by opt_einsum's {optimize}")
        source = f"by the optimizer named {optimize}"
    else:
        finder, source = optimize.finder, "by the given optimizer"
    # Optimizers fail where they have nothing to choose.
    has_choice = len(operands) > 2 and any(network.size(labels) > 1 for labels in tree.nodes)
    steps, sliced = ask(finder, network) if has_choice else (((*operands,),), frozenset[int]())
    follow(tree, operands, steps)
    return Given(tree.path, source, sliced)


def join_by(tree: Tree, nodes: Sequence[int], finder: Finder) -> int:
    """Contracts `nodes` into one. Sets of numbers, unlike those of letters, have the same order in every run."""
    if len(nodes) <= 2:
        return tree.join(*nodes) if len(nodes) == 2 else nodes[0]
    inputs = [frozenset(tree.nodes[node]) for node in nodes]
    extents = {label: tree.network.extents[label] for node in nodes for label in tree.nodes[node]}
    return follow(tree, nodes, finder(inputs, frozenset(tree.labels_kept(nodes)), extents, None))


def follow(tree: Tree, nodes: Sequence[int], path: Iterable[Sequence[int]]) -> int:
    """Joins `nodes` by `path`, where each step names positions and its result goes last, as in `einsum_path`."""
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
