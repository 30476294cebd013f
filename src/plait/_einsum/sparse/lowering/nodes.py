"""Turns each node of an order into steps. Only the result can be dense in two labels of a sparse value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

from plait._einsum.sparse.lowering.holes import Holes
from plait._einsum.sparse.lowering.products import multiply, takes
from plait._einsum.sparse.lowering.program import StepList, Value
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
        program: StepList,
        network: Network,
        matrices: Sequence[SparseMatrix | None],
        dtype: DType,
        is_sparse: bool,
    ) -> None:
        """`matrices` has None for each dense operand. `dtype` and `is_sparse` describe the result."""
        self._program, self._network, self._matrices, self._is_sparse = program, network, matrices, is_sparse
        self._result = Value(network.output, dtype, slot=0)
        self._options, self._memory = program.settings.sparse, program.memory
        self._slots = {place: slot for slot, place in enumerate((at for at, a in enumerate(matrices) if not a), 1)}
        self._carriers: list[Support] = []  # of the operands that have both indices of a sparse result
        self._holes = Holes(program, are_everywhere=network.is_empty)
        self._root: Node | None = None
        self._parent: Node | None = None  # of the node that is being lowered

    def run(self, order: Order, folds: bool) -> None:
        """Adds the steps of `order` to the program. With `folds`, what depends on constants alone is done once."""
        program, self._root = self._program, order.root
        values: dict[Node, list[Value]] = {}
        folded: list[Value] = []
        for node, parent in order.root.walk():
            if self._holes.are_everywhere and not self._is_sparse:
                values = {order.root: [program.zeros(self._result.labels, self._result.dtype)]}
                break
            groups = [values.pop(child) for child in node.inputs]
            program.is_folding = folds and node.is_constant and bool(parent)
            sums_holes = node.kind == "dense" and self._holes.among(_summed_labels(node))
            if sums_holes:  # it needs its two inputs as they are, and no third beside them
                self._parent = node
                pairs = zip(node.inputs, groups, strict=True)
                groups = [[self._contract(child, group)] if len(group) > 1 else group for child, group in pairs]
            inputs = [value for group in groups for value in group]
            is_dense = node.kind == "dense" or (node.kind == "operand" and not self._matrices[node.place])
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
            folded += values[node] * program.is_folding
            self._memory.keep_only({value.block for group in (folded, *values.values()) for value in group})
        (last,), program.is_folding = values[order.root], False
        if last.slot != 0:
            (self._finish_sparse if self._is_sparse else self._finish_dense)(last)
        if not self._is_sparse and not self._holes.are_everywhere:
            self._holes.clear_result(self._result, _dense_labels(order.root))
        self._memory.keep_only(())

    def _goal(self, node: Node) -> Value | None:
        return self._result if node is self._root and not self._is_sparse else None

    def _contract(self, node: Node, values: Sequence[Value]) -> Value:
        """Contracts `values` into a dense value with the node's labels."""
        program, goal = self._program, self._goal(node)
        if goal and takes(goal, *values):
            # NumPy multiplies straight into the result if the operand with its rows comes first.
            values = sorted(values, key=lambda value: not set(value.labels) & set(goal.labels[:1]))
            return program.contract(values, goal)
        labels = dict.fromkeys(label for value in values for label in value.labels if label in node.labels)
        in_order = (self._parent or node).with_sparse_labels_first(labels)
        return program.contract(values, program.new(in_order, program.dtype_for(*values)))

    def _dense_operand(self, node: Node) -> Value:
        slot = self._slots[node.place]
        return Value(self._network.axes[node.place], self._program.arrays[slot].dtype, slot)

    def _operand(self, node: Node) -> Value:
        program, matrix, labels = self._program, self._matrices[node.place], self._network.axes[node.place]
        if not matrix:
            value = self._dense_operand(node)
            others = tuple(label for label in labels if label not in node.labels)
            if len(set(labels)) < len(labels) or program.size(others) != 1:
                return self._contract(node, [value])
            return program.relabelled(value, tuple(label for label in labels if label in node.labels))
        if matrix._view.transposed:
            matrix, labels = matrix.T, labels[::-1]
        if labels[0] == labels[1]:
            matrix, labels = matrix._diagonal_part(), (labels[0], program.twin_of(labels[0]))
        support = Support.of(self._memory, labels, program.pattern_of(matrix))
        if self._is_sparse and set(labels) == set(self._result.labels):
            self._carriers.append(support)
        return self._summed(node, Value((program.entry_label(support),), matrix.dtype, support=support, matrix=matrix))

    def _dense(self, node: Node, *values: Value) -> Value:
        return self._contract(node, [self._holes.cleared(value, _summed_labels(node)) for value in values])

    def _multiply(self, node: Node, a: Value, x: Value) -> Value:
        program, holes, support = self._program, self._holes, a.support
        assert support
        (column,), (row,) = (labels := node.inputs[0].labels) - node.labels, labels & node.labels
        if (idle := holes.entries_in(support, [column])) is not None:
            a, x = holes.made_finite(a, idle), holes.cleared(x, [column])
        y = multiply(program, program.matrix_of(a, row), (row,), column, x, self._goal(node))
        return y if node is self._root else holes.note(y, support, (row,), idle)

    def _product(self, node: Node, a: Value, b: Value) -> Value:
        program, is_result = self._program, node is self._root and self._is_sparse
        assert a.support and b.support
        # A result has its rows given. Anything else takes the way round that transposes least.
        swaps = self._result.labels[0] in b.support.labels if is_result else b.support.labels[1] not in node.labels
        a, b = (b, a) if swaps else (a, b)
        assert a.support and b.support
        (inner,) = set(a.support.labels) - node.labels
        row, column = (next(label for label in each.labels if label != inner) for each in (a.support, b.support))
        left, right = program.matrix_of(a, row), program.matrix_of(b, inner)
        call = SparseResultCall(SparseProduct(self._memory.room), (left, right), None, 1, 0, self._options)
        title, inputs = "a product of two sparse matrices", [(row, inner), (inner, column)]
        flops = 2.0 * a.support.count * b.support.count / max(program.extents[inner], 1)
        if is_result:
            return self._deliver(title, call, inputs, flops)
        computation = program.computation(call, program.dtype_for(a, b), needs_pattern=True)
        self._memory.count(computation.kernel.pattern.nbytes)
        return program.compute(
            title, computation, inputs, Support.of(self._memory, (row, column), computation.kernel.pattern), flops
        )

    def _sample(self, node: Node, mask: Value, u: Value, w: Value) -> Value:
        mask, u, w = self._clear_of_holes(node, mask, u, w)
        program, support = self._program, mask.support
        assert support
        row, column = support.labels
        u, w = (u, w) if row in u.labels else (w, u)
        inner = tuple(label for label in program.in_memory_order(w) if label != column)
        slots = program.view(u, [(row,), inner]), program.view(w, [(column,), inner])
        first, second = (describe(program.arrays[slot], "U or V") for slot in slots)
        operands = program.matrix_of(mask, row), first, second.transposed()
        call = SparseResultCall(SAMPLED, operands, None, 1, 0, self._options)
        computation = program.computation(call, program.dtype_for(u, w))
        flops = 2.0 * support.count * program.size(inner)
        sampled = program.compute("a sampled product", computation, [u.labels, w.labels], support, flops, *slots)
        return self._entrywise(node, mask, sampled)

    def _mask(self, node: Node, mask: Value, u: Value, w: Value) -> Value:
        program, support = self._program, mask.support
        assert support and u.support
        row, column = support.labels
        u, w = (u, w) if row in u.support.labels else (w, u)
        mask = self._holes.fit_for_product(mask, u, w, is_last=node is self._root)
        support = mask.support
        assert support
        a, b = program.matrix_of(u, row), program.matrix_of(w, column)
        call = SparseResultCall(Masked(support.pattern), (a, b), None, 1, 0, self._options)
        computation = program.computation(call, program.dtype_for(u, w))
        flops = 2.0 * support.count * min(each.nnz / max(each.shape[0], 1) for each in (a, b))
        masked = program.compute("a masked product", computation, [u.labels, w.labels], support, flops)
        return self._entrywise(node, mask, masked)

    def _entrywise(self, node: Node, a: Value, b: Value) -> Value:
        """Multiplies two matrices with the same pattern, entry by entry."""
        program, support, title = self._program, a.support, "a product of each entry's values"
        assert support
        call = program.entrywise_call([program.matrix_of(each, support.labels[0]) for each in (a, b)])
        inputs = [a.labels, b.labels]
        is_result = node is self._root and self._is_sparse and not self._holes.are_everywhere
        if is_result and support.labels == self._result.labels and self._fills(support):
            return self._deliver(title, call, inputs, support.count)
        computation = program.computation(call, program.dtype_for(a, b))
        return self._summed(node, program.compute(title, computation, inputs, support, support.count))

    def _join(self, node: Node, a: Value, b: Value) -> Value:
        """Brings both values to the entries at which they meet, and contracts them there."""
        program, (a, b) = self._program, self._clear_of_holes(node, a, b)
        assert a.support
        support, first, second = a.support.meet(b.support) if b.support else (a.support, None, None)
        if all(each.is_matrix for each in node.inputs) and first is None and second is None:
            if not node.labels and node.sparse is None and all(map(program.can_read_in_place, (a, b))):
                values = [replace(program.read_in_place(each), labels=a.labels) for each in (a, b)]
                return self._holes.note(self._contract(node, values), support, ())
            return self._entrywise(node, a, b)
        values = [self._at(program.with_array(a), support, first), self._at(program.with_array(b), support, second)]
        if node.sparse is None and not node.labels & set(support.labels):
            return self._holes.note(self._contract(node, values), support, ())
        dense = dict.fromkeys(label for value in values for label in value.labels if label in node.labels)
        joined = program.new((program.entry_label(support), *dense), program.dtype_for(a, b), support)
        return self._summed(node, program.contract(values, joined))

    def _clear_of_holes(self, node: Node, *inputs: Value) -> list[Value]:
        """Gives the inputs without the entries that would meet a hole, and with zeros in the holes that are summed."""
        dense, summed = _dense_labels(node), _summed_labels(node)
        dense_only = summed.difference(*(each.sparse or () for each in node.inputs))
        return [self._holes.cleared(self._holes.outside(value, dense), dense_only) for value in inputs]

    def _at(self, value: Value, support: Support, places: Array | None) -> Value:
        """Gives `value` at the entries of `support`. `places` has its own entry for each, unless they are the same."""
        program, entry = self._program, value.labels[:1] if value.support else ()
        picked = tuple(label for label in program.in_memory_order(value) if label in support.labels)
        if places is None and not picked:
            return replace(value, labels=(program.entry_label(support), *value.labels[1:])) if entry else value
        if places is None and entry:
            places = Support.whole(self._memory, entry[0], support.count).coordinates[entry[0]]
        return program.gather(value, entry + picked, support.flat_index(picked, places), support)

    def _summed(self, node: Node, value: Value) -> Value:
        """Sums a sparse value over the labels that the node drops."""
        assert value.support
        kept = tuple(label for label in value.support.labels if label in node.labels)
        if node.sparse is not None and kept == value.support.labels:
            return value
        summed = self._sum_over_entries(node, value, kept)
        return summed if summed.support or node is self._root else self._holes.note(summed, value.support, kept)

    def _sum_over_entries(self, node: Node, value: Value, kept: Term) -> Value:
        program, support, goal = self._program, value.support, self._goal(node)
        assert support
        affordable = 4 * max(support.count, program.size(kept) if node.sparse is None else 0)
        is_matrix = len(support.labels) == 2 and len(value.labels) == 1
        if is_matrix and len(kept) == 1 and max(support.extents.values()) <= affordable:
            ((column,), matrix) = set(support.labels) - node.labels, program.matrix_of(value, kept[0])
            sums = multiply(program, matrix, kept, column, program.ones(column), None if node.sparse else goal)
            return self._at(sums, support.projected(kept), None) if node.sparse else sums
        if node.sparse is not None:
            return self._onto(value, support.projected(kept))
        return self._spread(value, kept, goal) if kept else self._contract(node, [program.with_array(value)])

    def _onto(self, value: Value, support: Support) -> Value:
        program = self._program
        assert value.support
        summing, entry = value.support.summing_onto(support, program.real_dtype), program.entry_label(support)
        summed = multiply(program, summing, (entry,), value.labels[0], program.with_array(value), None)
        return replace(summed, support=support)

    def _spread(self, value: Value, labels: Term, goal: Value | None) -> Value:
        """Sums a sparse value into an array over `labels` and its dense ones."""
        program = self._program
        assert value.support
        summing = value.support.summing_into_array(labels, program.real_dtype)
        return multiply(program, summing, labels, value.labels[0], program.with_array(value), goal)

    def _finish_dense(self, value: Value) -> None:
        program, result = self._program, self._result
        if value.support:
            labels = tuple(label for label in result.labels if label in value.support.labels)
            value = self._spread(value, labels, result)
        if value.slot != 0 and takes(result, value):
            program.contract([value], result)
        elif value.slot != 0:  # a half, which is rounded once
            total, place = program.new(result.labels, common_dtype([result.dtype, value.dtype])), program.settings.place
            program.add(Convert(place, 0, total.slot), [result.labels], result.labels, is_last=True)
            program.contract([value], total, is_last=True)
            program.add(Convert(place, total.slot, 0), [result.labels], result.labels, is_last=True)

    @cached_property
    def _target(self) -> Support:
        return reduce(lambda first, second: first.meet(second).support, self._carriers)

    def _fills(self, support: Support) -> bool:
        """Says whether `support` has every entry that the operands in `_carriers` share. It never has more."""
        others = sum(map(bool, self._matrices)) - len(self._carriers)
        return not self._carriers or not others or support.count == self._target.count

    def _finish_sparse(self, value: Value) -> None:
        program, labels = self._program, self._result.labels
        assert value.support
        support = value.support
        if self._holes.are_everywhere:
            value = program.zeros(value.labels, value.dtype, support)
        for label in value.labels[1:]:  # along which a sparse operand is broadcast
            support, places, _ = support.meet(Support.whole(self._memory, label, program.extents[label]))
            value = self._at(value, support, places)
        if not self._fills(support):
            value = self._onto(value, self._target)
        call = program.entrywise_call([program.matrix_of(value, labels[0])])
        self._deliver("a copy of the values", call, [value.labels], 0)

    def _deliver(self, title: str, call: SparseResultCall, inputs: Sequence[Term], flops: float) -> Value:
        program, result = self._program, self._result
        step = Compute(title, program.computation(call, result.dtype), (), 0)
        program.add(step, inputs, result.labels, flops, is_last=True)
        return result


def _summed_labels(node: Node) -> Labels:
    return frozenset(label for each in node.inputs for label in each.labels) - node.labels


def _dense_labels(node: Node) -> Labels:
    """Gives the labels along which an input is dense, and so may have holes."""
    return frozenset(label for each in node.inputs for label in each.dense)
