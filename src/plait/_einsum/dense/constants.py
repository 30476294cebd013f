"""A plan's constant operands: copied in, and contracted with each other as far as the order allows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from plait._core.progress import Progress
from plait._einsum.dense.gpu.contraction import GpuContraction
from plait._einsum.dense.host.contraction import HostContraction
from plait._einsum.order.tree import Order, Path, Tree
from plait._einsum.parse.request import Request
from plait._einsum.schedule.sliced import Limit
from plait._errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from plait._problems.network import Term
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.numbers.contraction_types import Types
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place


class Folded(NamedTuple):
    """The work that is left for each call. Its operands are the variable ones, and then `arrays`."""

    request: Request
    order: Order
    arrays: list[Array]
    contracted_bytes: int  # of those arrays that are not mere copies


def checked_constants(constants: Any, count: int) -> frozenset[int]:
    given: list[Any] = [*constants] if isinstance(constants, Iterable) else [] if constants is None else [None]
    if not all(isinstance(place, Integral) and not isinstance(place, bool) for place in given):
        raise InvalidTypeError(f"constants={constants!r} is not a list of operands' places, such as [0, 2]")
    places = [*map(int, given)]
    if wrong := [place for place in places if not -count <= place < count]:
        raise InvalidValueError(f"constants names operand {wrong[0]}, but the operands are 0 to {count - 1}")
    return frozenset(place % count for place in places)


def copied_in(constant: Dense, place: Place) -> Array:
    with place.allocating("copying a plan's constants"):
        copy = place.fetch(constant).copy()
        place.finish_reading(constant)
    return copy


def fold(
    request: Request,
    order: Order,
    operands: Sequence[Dense],
    constants: Collection[int],
    limit: Limit,
    place: Place,
    progress: Progress,
) -> Folded:
    """Contracts constants within half of `limit`. If memory runs out and the user set no limit, it contracts none."""
    if not limit.is_given:
        with suppress(OutOfMemoryError):
            return _fold(request, order, operands, constants, limit.nbytes // 2, place, progress)
    return _fold(request, order, operands, constants, limit.nbytes // 2 if limit.is_given else 0, place, progress)


def _fold(
    request: Request,
    order: Order,
    operands: Sequence[Dense],
    constants: Collection[int],
    room: int,
    place: Place,
    progress: Progress,
) -> Folded:
    network, tree = request.network, Tree(request.network, order.path)
    dtype = sum_dtype(request.types.operands)
    is_constant, roots, held = tree.constant_nodes(constants), [], 0
    waiting = [len(tree.nodes) - 1]
    while waiting:
        node = waiting.pop()
        nbytes = network.size(tree.nodes[node]) * dtype.itemsize
        is_sliced = not order.sliced.isdisjoint(tree.nodes[node])  # so the order never holds it whole
        if is_constant[node] and not tree.children(node):
            roots.append(node)
        elif is_constant[node] and not network.is_empty and not is_sliced and held + nbytes <= room:
            roots.append(node)
            held += nbytes
        else:
            waiting += tree.children(node)

    memory_limit = request.memory_limit and request.memory_limit - held
    variables = [operand for operand in range(len(operands)) if operand not in constants]
    axes, arrays = [network.axes[operand] for operand in variables], []
    for root in roots:
        if tree.children(root):
            leaves = [node for node in tree.depth_first(root) if not tree.children(node)]
            axes.append(tuple(tree.nodes[root]))
            part = _part(
                request, [network.axes[leaf] for leaf in leaves], [request.dtypes[leaf] for leaf in leaves], axes[-1]
            )
            part_order = order._replace(path=_renumbered(tree, root, leaves))
            part = replace(part, types=Types(dtype, dtype), memory_limit=memory_limit)
            arrays.append(_contracted(part, part_order, [operands[leaf] for leaf in leaves], place, progress))
        else:
            axes.append(network.axes[root])
            arrays.append(copied_in(operands[root], place))
    dtypes = [*(request.dtypes[operand] for operand in variables), *(array.dtype for array in arrays)]
    rest = replace(_part(request, axes, dtypes, network.output_axes), memory_limit=memory_limit)
    return Folded(rest, order._replace(path=_renumbered(tree, len(tree.nodes) - 1, [*variables, *roots])), arrays, held)


def _part(request: Request, axes: Sequence[Term], dtypes: Sequence[Any], output: Term) -> Request:
    return replace(
        request, network=replace(request.network, axes=tuple(axes), output_axes=output), dtypes=tuple(dtypes)
    )


def _renumbered(tree: Tree, root: int, leaves: Sequence[int]) -> Path:
    """Gives the pairs between `leaves` and `root`, as a path for a network of those leaves alone."""
    numbers, path = {leaf: number for number, leaf in enumerate(leaves)}, []
    for node in sorted(tree.depth_first(root)):
        if node not in numbers and (children := tree.children(node)) and all(child in numbers for child in children):
            path.append((numbers[children[0]], numbers[children[1]]))
            numbers[node] = len(numbers)
    return tuple(path)


def _contracted(request: Request, order: Order, operands: Sequence[Dense], place: Place, progress: Progress) -> Array:
    with place.allocating("contracting a plan's constants") as xp:
        out = describe(xp.empty(request.network.shape, request.dtype), "out")
    contraction = GpuContraction(request, order) if place.gpu else HostContraction(request, order)
    addresses = [dense.framework.signature_of(dense.source)[1] for dense in (*operands, out)]
    route = contraction.route(operands, out, True, place.stream)
    return route(
        [dense.source for dense in operands], addresses, out.source, 1, 0, place.stream, place.allocator, progress
    )
