"""Cuts a contraction at its dense intermediates, so that its backward pass costs about two forward ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from plait._core.cost_model import machine_for
from plait._core.options import checked_memory_limit
from plait._einsum.operation import Contraction, for_dense_step
from plait._einsum.order.given import SlicedOrderError, checked_optimize
from plait._einsum.parse.expression import whole_network_of, wiring_of
from plait._einsum.parse.request import ALWAYS_FITS, limit_for, pool_framework_of
from plait._einsum.sparse.moves import Node
from plait._einsum.sparse.order import order_for
from plait._einsum.sparse.request import question_for
from plait._frameworks.arrays import Arrays
from plait._frameworks.step import Options, Step
from plait._frameworks.tape import Tape
from plait._matrix.matrix import SparseMatrix
from plait._problems.network import Network, Term, distinct
from plait._runtime.arrays import DType
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import named_dtype, real_dtype, sum_dtype


def tape_for_einsum(
    kind: type[Step], contraction: Contraction, operands: Sequence[Any], options: Options, wanted: Sequence[bool]
) -> Tape:
    """`wanted` says which operands need a gradient."""

    def step(options: Options, terms: Sequence[Term], output: Term, is_sparse: bool) -> Step:
        own = Contraction((tuple(terms), output), is_sparse)
        return kind(own, own, options)

    shapes, are_sparse = [tuple(each.shape) for each in operands], [isinstance(each, SparseMatrix) for each in operands]
    wiring = wiring_of(contraction.subscripts, shapes)
    network, is_sparse = whole_network_of(wiring, shapes), contraction.gives_matrix(wiring, are_sparse)
    cuts = len(operands) > 2 and any(wanted) and _cuts(kind.arrays, network, operands, is_sparse, options, wanted)
    if not cuts:
        return Tape([(step(options, network.axes, network.output_axes, is_sparse), range(len(operands)))])

    (root, kept), terms, steps = cuts, [*network.axes], list[tuple[Step, Sequence[int]]]()
    options = {name: value for name, value in options.items() if name != "optimize"}
    places: dict[Node, list[int]] = {}
    for node, parent in root.walk():
        places[node] = own = [at for child in node.inputs for at in places.pop(child)] or [node.place]
        if node in kept or not parent:
            inputs = [terms[at] for at in own]
            labels = [label for label in distinct(sum(inputs, ())) if label in node.labels]
            output = parent.with_sparse_labels_first(labels) if parent else network.output_axes
            has_matrix = any(at < len(operands) and are_sparse[at] for at in own)
            step_options = options if has_matrix or not any(are_sparse) else for_dense_step(options)
            steps.append((step(step_options, inputs, output, is_sparse and not parent), own))
            places[node] = [len(terms)]
            terms.append(output)
    return Tape(steps)


def _cuts(
    arrays: Arrays, network: Network, operands: Sequence[Any], is_sparse: bool, options: Options, wanted: Sequence[bool]
) -> tuple[Node, set[Node]] | None:
    """Gives the order and the nodes to keep, or None if there are none or they would take too much memory."""
    matrices = [each if isinstance(each, SparseMatrix) else None for each in operands]
    kinds = [arrays.kind_of(each) for each in operands if not isinstance(each, SparseMatrix)]
    dtypes = [named_dtype(each.dtype) for each in operands]
    work = sum_dtype(common_dtype(dtypes))
    device = max([each.device for each in kinds] + [each._view.storage.device for each in matrices if each is not None])
    if work.kind not in "fc" or (network.is_empty and any(each is not None for each in matrices)):
        return None
    optimize, deterministic = checked_optimize(options.get("optimize", "auto")), bool(options.get("deterministic"))
    try:
        question = question_for(network, matrices, is_sparse, machine_for(device, work), optimize, deterministic)
        root = order_for(question).root
    except SlicedOrderError:  # its intermediates are never whole
        return None

    dtype_of, kept = dict[Node, DType](), set[Node]()
    for node, parent in root.walk():
        dtype_of[node] = dtype = common_dtype([dtype_of[each] for each in node.inputs] or [dtypes[node.place]])
        # One that came out in a narrower type than the sums' would lose digits.
        if parent and node.inputs and node.sparse is None and dtype in (work, real_dtype(work)):
            kept.add(node)
    kept = _without_holes(kept, network, matrices, wanted)
    nbytes, limit = sum(network.size(node.labels) for node in kept) * work.itemsize, options.get("memory_limit")
    if limit is None and nbytes > ALWAYS_FITS:
        limit = (
            limit_for(device, deterministic, pool_framework_of(kinds[0].stand_in(device) if kinds else None)).nbytes
            // 2
        )
    return (root, kept) if kept and nbytes <= (checked_memory_limit(limit) or ALWAYS_FITS) else None


def _without_holes(
    nodes: set[Node], network: Network, matrices: Sequence[SparseMatrix | None], wanted: Sequence[bool]
) -> set[Node]:
    """Gives the nodes that surely have a term in every element, and in every element of their gradient.

    A saved tensor cannot say which of its zeros stand for no term, so the next step would multiply them by infinities.
    """
    sparse = {place: each for place, each in enumerate(matrices) if each is not None}
    terms = {place: network.axes[place] for place in sparse}
    has_gaps = cache(lambda place, axis: _has_gaps(sparse[place], axis))
    wanted_bits = sum(1 << place for place, own in enumerate(wanted) if own)

    def is_full(node: Node, operands: int) -> bool:
        return _reach_everywhere({at: term for at, term in terms.items() if operands >> at & 1}, node.labels, has_gaps)

    return {
        node
        for node in nodes
        if is_full(node, node.operands) and (not node.operands & wanted_bits or is_full(node, ~node.operands))
    }


def _reach_everywhere(terms: dict[int, Term], labels: Collection[int], has_gaps: Callable[[int, int], bool]) -> bool:
    """Says whether these matrices surely have entries that meet, whichever places `labels` take.

    A matrix rules out nothing if one of its labels is free to choose, and it has no gap along the other. Taking it away
    may free a label of the next. What cannot be taken away, such as a cycle, may leave holes.
    """
    users = defaultdict[int, list[int]](list)
    for place, term in terms.items():
        for label in term:
            users[label].append(place)
    waiting, left = [*users], len(terms)
    while waiting:
        if (label := waiting.pop()) in labels or len(users[label]) != 1:
            continue
        (place,) = users[label]
        axis = 1 - terms[place].index(label)
        if not has_gaps(place, axis):
            waiting.append(other := terms[place][axis])
            users[label].remove(place)
            users[other].remove(place)
            left -= 1
    return not left


def _has_gaps(matrix: SparseMatrix, axis: int) -> bool:
    """Says whether the matrix has an empty row, or for axis 1 an empty column."""
    view, storage, place = matrix._view, matrix._view.storage, matrix._view.storage.place()
    with storage.reading(place, "finding a matrix's empty rows and columns", pattern_only=True):
        pattern, axis = view.pattern_of_parts(place, storage), axis ^ view.transposed
        return pattern.nnz < pattern.shape[axis] or bool(pattern.gaps(place, axis))
