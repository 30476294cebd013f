"""Turns each node of an order into steps. Only the result can be dense in two labels of a sparse value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

from plait._einsum.sparse.lowering.holes import Holes
from plait._einsum.sparse.lowering.products import multiply, takes
from plait._einsum.sparse.lowering.step_list import StepList, Value
from plait._einsum.sparse.lowering.steps import Compute, Convert
from plait._einsum.sparse.lowering.support import Support
from plait._einsum.sparse.moves import Labels, Node
from plait._einsum.sparse.order import Order
from plait._execution.sparse_results.call import SparseResultCall
from plait._matrix.matrix import SparseMatrix
from plait._ops.on_pattern import Masked
from plait._ops.sampled import SAMPLED
from plait._ops.sparse_product import SparseProduct
from plait._problems.network import Network, Term
from plait._runtime.arrays import Array, DType, describe
from plait._runtime.numbers.halves import common_dtype


class Lowering:
    def __init__(
        self,
        lowered: StepList,
        network: Network,
        matrices: Sequence[SparseMatrix | None],
        dtype: DType,
        is_sparse: bool,
    ) -> None:
        """`matrices` has None for each dense operand. `dtype` and `is_sparse` describe the result."""
        self._lowered, self._network, self._matrices, self._is_sparse = lowered, network, matrices, is_sparse
        self._result = Value(network.output, dtype, slot=0)
        self._options, self._memory = lowered.settings.sparse, lowered.memory
        self._slots = {place: slot for slot, place in enumerate((at for at, a in enumerate(matrices) if a is None), 1)}
        self._carriers: list[Support] = []  # of the operands that have both indices of a sparse result
        self._holes = Holes(lowered, are_everywhere=network.is_empty)
        self._root: Node | None = None
        self._parent: Node | None = None  # of the node that is being lowered

    def run(self, order: Order, folds: bool) -> None:
        """Adds the steps of `order` to the list. With `folds`, what depends on constants alone is done once."""
        lowered, self._root = self._lowered, order.root
        values: dict[Node, list[Value]] = {}
        folded: list[Value] = []
        for node, parent in order.root.walk():
            if self._holes.are_everywhere and not self._is_sparse:
                values = {order.root: [lowered.zeros(self._result.labels, self._result.dtype)]}
                break
            groups = [values.pop(child) for child in node.inputs]
            lowered.is_folding = folds and node.is_constant and bool(parent)
            sums_holes = node.kind == "dense" and self._holes.among(_summed_labels(node))
            if sums_holes:  # it needs its two inputs as they are, and no third beside them
                self._parent = node
                pairs = zip(node.inputs, groups, strict=True)
                groups = [[self._contract(child, group)] if len(group) > 1 else group for child, group in pairs]
            inputs = [value for group in groups for value in group]
            is_dense = node.kind == "dense" or (node.kind == "operand" and self._matrices[node.place] is None)
            # Dense neighbours are one contraction, which has an order and a graph of its own.
            if is_dense and parent and parent.kind == "dense":
                if node.kind == "operand":
                    values[node] = [self._dense_operand(node)]
                    continue
                if not order.is_given and not sums_holes and node.is_constant == parent.is_constant:
                    values[node] = inputs
                    continue
            self._parent = parent
            values[node] = [getattr(self, f"_{node.kind}")(node, *inputs)]
            folded += values[node] * lowered.is_folding
            self._memory.keep_only({value.block for group in (folded, *values.values()) for value in group})
        (last,), lowered.is_folding = values[order.root], False
        if last.slot != 0:
            (self._finish_sparse if self._is_sparse else self._finish_dense)(last)
        if not self._is_sparse and not self._holes.are_everywhere:
            self._holes.clear_result(self._result, _dense_labels(order.root))
        self._memory.keep_only(())

    def _goal(self, node: Node) -> Value | None:
        return self._result if node is self._root and not self._is_sparse else None

    def _contract(self, node: Node, values: Sequence[Value]) -> Value:
        """Contracts `values` into a dense value with the node's labels."""
        lowered, goal = self._lowered, self._goal(node)
        if goal and takes(goal, *values):
            # NumPy multiplies straight into the result if the operand with its rows comes first.
            values = sorted(values, key=lambda value: not set(value.labels) & set(goal.labels[:1]))
            return lowered.contract(values, goal)
        labels = dict.fromkeys(label for value in values for label in value.labels if label in node.labels)
        in_order = (self._parent or node).with_sparse_labels_first(labels)
        return lowered.contract(values, lowered.new(in_order, lowered.dtype_for(*values)))

    def _dense_operand(self, node: Node) -> Value:
        slot = self._slots[node.place]
        return Value(self._network.axes[node.place], self._lowered.arrays[slot].dtype, slot)

    def _operand(self, node: Node) -> Value:
        lowered, matrix, labels = self._lowered, self._matrices[node.place], self._network.axes[node.place]
        if matrix is None:
            value = self._dense_operand(node)
            others = tuple(label for label in labels if label not in node.labels)
            if len(set(labels)) < len(labels) or lowered.size(others) != 1:
                return self._contract(node, [value])
            return lowered.relabelled(value, tuple(label for label in labels if label in node.labels))
        if matrix._view.transposed:
            matrix, labels = matrix.T, labels[::-1]
        if labels[0] == labels[1]:
            matrix, labels = matrix._diagonal_part(), (labels[0], lowered.twin_of(labels[0]))
        support = Support.of(self._memory, labels, lowered.pattern_of(matrix))
        if self._is_sparse and set(labels) == set(self._result.labels):
            self._carriers.append(support)
        return self._summed(node, Value((lowered.entry_label(support),), matrix.dtype, support=support, matrix=matrix))

    def _dense(self, node: Node, *values: Value) -> Value:
        return self._contract(node, [self._holes.cleared(value, _summed_labels(node)) for value in values])

    def _multiply(self, node: Node, a: Value, x: Value) -> Value:
        lowered, holes, support = self._lowered, self._holes, a.support
        assert support
        (column,), (row,) = (labels := node.inputs[0].labels) - node.labels, labels & node.labels
        if (idle := holes.entries_in(support, [column])) is not None:
            a, x = holes.made_finite(a, idle), holes.cleared(x, [column])
        y = multiply(lowered, lowered.matrix_of(a, row), (row,), column, x, self._goal(node))
        return y if node is self._root else holes.note(y, support, (row,), idle)

    def _product(self, node: Node, a: Value, b: Value) -> Value:
        lowered, is_result = self._lowered, node is self._root and self._is_sparse
        assert a.support and b.support
        # A result has its rows given. Anything else takes the way round that transposes least.
        swaps = self._result.labels[0] in b.support.labels if is_result else b.support.labels[1] not in node.labels
        a, b = (b, a) if swaps else (a, b)
        assert a.support and b.support
        (inner,) = set(a.support.labels) - node.labels
        row, column = (next(label for label in each.labels if label != inner) for each in (a.support, b.support))
        left, right = lowered.matrix_of(a, row), lowered.matrix_of(b, inner)
        product = SparseProduct(self._memory.room, single_call=not lowered.settings.planned)
        call = SparseResultCall(product, (left, right), None, 1, 0, self._options)
        title, inputs = "a product of two sparse matrices", [(row, inner), (inner, column)]
        flops = 2.0 * a.support.count * b.support.count / max(lowered.extents[inner], 1)
        if is_result:
            return self._deliver(title, call, inputs, flops)
        computation = lowered.computation(call, lowered.dtype_for(a, b), needs_pattern=True)
        self._memory.count(computation.kernel.pattern.nbytes)
        return lowered.compute(
            title, computation, inputs, Support.of(self._memory, (row, column), computation.kernel.pattern), flops
        )

    def _sample(self, node: Node, mask: Value, u: Value, w: Value) -> Value:
        mask, u, w = self._clear_of_holes(node, mask, u, w)
        lowered, support = self._lowered, mask.support
        assert support
        row, column = support.labels
        u, w = (u, w) if row in u.labels else (w, u)
        inner = tuple(label for label in lowered.in_memory_order(w) if label != column)
        slots = lowered.view(u, [(row,), inner]), lowered.view(w, [(column,), inner])
        first, second = (describe(lowered.arrays[slot], "U or V") for slot in slots)
        operands = lowered.matrix_of(mask, row), first, second.transposed()
        call = SparseResultCall(SAMPLED, operands, None, 1, 0, self._options)
        computation = lowered.computation(call, lowered.dtype_for(u, w))
        flops = 2.0 * support.count * lowered.size(inner)
        sampled = lowered.compute("a sampled product", computation, [u.labels, w.labels], support, flops, *slots)
        return self._entrywise(node, mask, sampled)

    def _mask(self, node: Node, mask: Value, u: Value, w: Value) -> Value:
        lowered, support = self._lowered, mask.support
        assert support and u.support
        row, column = support.labels
        u, w = (u, w) if row in u.support.labels else (w, u)
        mask = self._holes.fit_for_product(mask, u, w, is_last=node is self._root)
        support = mask.support
        assert support
        a, b = lowered.matrix_of(u, row), lowered.matrix_of(w, column)
        call = SparseResultCall(Masked(support.pattern), (a, b), None, 1, 0, self._options)
        computation = lowered.computation(call, lowered.dtype_for(u, w))
        flops = 2.0 * support.count * min(each.nnz / max(each.shape[0], 1) for each in (a, b))
        masked = lowered.compute("a masked product", computation, [u.labels, w.labels], support, flops)
        return self._entrywise(node, mask, masked)

    def _entrywise(self, node: Node, a: Value, b: Value) -> Value:
        """Multiplies two matrices with the same pattern, entry by entry."""
        lowered, support, title = self._lowered, a.support, "a product of each entry's values"
        assert support
        call = lowered.entrywise_call([lowered.matrix_of(each, support.labels[0]) for each in (a, b)])
        inputs = [a.labels, b.labels]
        is_result = node is self._root and self._is_sparse and not self._holes.are_everywhere
        if is_result and support.labels == self._result.labels and self._fills(support):
            return self._deliver(title, call, inputs, support.count)
        computation = lowered.computation(call, lowered.dtype_for(a, b))
        return self._summed(node, lowered.compute(title, computation, inputs, support, support.count))

    def _join(self, node: Node, a: Value, b: Value) -> Value:
        """Brings both values to the entries at which they meet, and contracts them there."""
        lowered, (a, b) = self._lowered, self._clear_of_holes(node, a, b)
        assert a.support
        support, first, second = a.support.meet(b.support) if b.support else (a.support, None, None)
        if all(each.is_matrix for each in node.inputs) and first is None and second is None:
            if not node.labels and node.sparse is None and all(map(lowered.can_read_in_place, (a, b))):
                values = [replace(lowered.read_in_place(each), labels=a.labels) for each in (a, b)]
                return self._holes.note(self._contract(node, values), support, ())
            return self._entrywise(node, a, b)
        values = [self._at(lowered.with_array(a), support, first), self._at(lowered.with_array(b), support, second)]
        if node.sparse is None and not node.labels & set(support.labels):
            return self._holes.note(self._contract(node, values), support, ())
        dense = dict.fromkeys(label for value in values for label in value.labels if label in node.labels)
        joined = lowered.new((lowered.entry_label(support), *dense), lowered.dtype_for(a, b), support)
        return self._summed(node, lowered.contract(values, joined))

    def _clear_of_holes(self, node: Node, *inputs: Value) -> list[Value]:
        """Gives the inputs without the entries that would meet a hole, and with zeros in the holes that are summed."""
        dense, summed = _dense_labels(node), _summed_labels(node)
        dense_only = summed.difference(*(each.sparse or () for each in node.inputs))
        return [self._holes.cleared(self._holes.outside(value, dense), dense_only) for value in inputs]

    def _at(self, value: Value, support: Support, places: Array | None) -> Value:
        """Gives `value` at the entries of `support`. `places` has its own entry for each, unless they are the same."""
        lowered, entry = self._lowered, value.labels[:1] if value.support else ()
        picked = tuple(label for label in lowered.in_memory_order(value) if label in support.labels)
        if places is None and not picked:
            return replace(value, labels=(lowered.entry_label(support), *value.labels[1:])) if entry else value
        if places is None and entry:
            places = Support.whole(self._memory, entry[0], support.count).coordinates[entry[0]]
        return lowered.gather(value, entry + picked, support.flat_index(picked, places), support)

    def _summed(self, node: Node, value: Value) -> Value:
        """Sums a sparse value over the labels that the node drops."""
        assert value.support
        kept = tuple(label for label in value.support.labels if label in node.labels)
        if node.sparse is not None and kept == value.support.labels:
            return value
        summed = self._sum_over_entries(node, value, kept)
        return summed if summed.support or node is self._root else self._holes.note(summed, value.support, kept)

    def _sum_over_entries(self, node: Node, value: Value, kept: Term) -> Value:
        lowered, support, goal = self._lowered, value.support, self._goal(node)
        assert support
        affordable = 4 * max(support.count, lowered.size(kept) if node.sparse is None else 0)
        is_matrix = len(support.labels) == 2 and len(value.labels) == 1
        if is_matrix and len(kept) == 1 and max(support.extents.values()) <= affordable:
            ((column,), matrix) = set(support.labels) - node.labels, lowered.matrix_of(value, kept[0])
            sums = multiply(lowered, matrix, kept, column, lowered.ones(column), None if node.sparse else goal)
            return self._at(sums, support.projected(kept), None) if node.sparse else sums
        if node.sparse is not None:
            return self._onto(value, support.projected(kept))
        return self._spread(value, kept, goal) if kept else self._contract(node, [lowered.with_array(value)])

    def _onto(self, value: Value, support: Support) -> Value:
        lowered = self._lowered
        assert value.support
        summing, entry = value.support.summing_onto(support, lowered.real_dtype), lowered.entry_label(support)
        summed = multiply(lowered, summing, (entry,), value.labels[0], lowered.with_array(value), None)
        return replace(summed, support=support)

    def _spread(self, value: Value, labels: Term, goal: Value | None) -> Value:
        """Sums a sparse value into an array over `labels` and its dense ones."""
        lowered = self._lowered
        assert value.support
        summing = value.support.summing_into_array(labels, lowered.real_dtype)
        return multiply(lowered, summing, labels, value.labels[0], lowered.with_array(value), goal)

    def _finish_dense(self, value: Value) -> None:
        lowered, result = self._lowered, self._result
        if value.support:
            labels = tuple(label for label in result.labels if label in value.support.labels)
            value = self._spread(value, labels, result)
        if value.slot != 0 and takes(result, value):
            lowered.contract([value], result)
        elif value.slot != 0:  # a half, which is rounded once
            total, place = lowered.new(result.labels, common_dtype([result.dtype, value.dtype])), lowered.settings.place
            lowered.add(Convert(place, 0, total.slot), [result.labels], result.labels, is_last=True)
            lowered.contract([value], total, is_last=True)
            lowered.add(Convert(place, total.slot, 0), [result.labels], result.labels, is_last=True)

    @cached_property
    def _target(self) -> Support:
        return reduce(lambda first, second: first.meet(second).support, self._carriers)

    def _fills(self, support: Support) -> bool:
        """Says whether `support` has every entry that the operands in `_carriers` share. It never has more."""
        others = sum(each is not None for each in self._matrices) - len(self._carriers)
        return not self._carriers or not others or support.count == self._target.count

    def _finish_sparse(self, value: Value) -> None:
        lowered, labels = self._lowered, self._result.labels
        assert value.support
        support = value.support
        if self._holes.are_everywhere:
            value = lowered.zeros(value.labels, value.dtype, support)
        for label in value.labels[1:]:  # along which a sparse operand is broadcast
            support, places, _ = support.meet(Support.whole(self._memory, label, lowered.extents[label]))
            value = self._at(value, support, places)
        if not self._fills(support):
            value = self._onto(value, self._target)
        call = lowered.entrywise_call([lowered.matrix_of(value, labels[0])])
        self._deliver("a copy of the values", call, [value.labels], 0)

    def _deliver(self, title: str, call: SparseResultCall, inputs: Sequence[Term], flops: float) -> Value:
        lowered, result = self._lowered, self._result
        step = Compute(title, lowered.computation(call, result.dtype), (), 0)
        lowered.add(step, inputs, result.labels, flops, is_last=True)
        return result


def _summed_labels(node: Node) -> Labels:
    return frozenset(label for each in node.inputs for label in each.labels) - node.labels


def _dense_labels(node: Node) -> Labels:
    """Gives the labels along which an input is dense, and so may have holes."""
    return frozenset(label for each in node.inputs for label in each.dense)
