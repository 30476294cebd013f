"""A list of steps on slots, and how it is written: one method for each thing that can be done to a `Value`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from plait._einsum.sparse.lowering.memory import Memory
from plait._einsum.sparse.lowering.steps import Compute, Contract, Gather, Multiply, ReadValues, Reshape, Settings, Step
from plait._einsum.sparse.lowering.support import Support
from plait._execution.sparse_results.call import SparseResultCall
from plait._execution.sparse_results.computation import Computation
from plait._matrix.matrix import SparseMatrix, on_pattern
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._ops.on_pattern import Entrywise, Masked
from plait._problems.network import Network, Term
from plait._runtime.arrays import Array, DType, Framework
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import real_dtype


@dataclass(frozen=True, eq=False)
class Value:
    """A value is an array in a slot, or for a sparse operand a `matrix`. With a `support`, axis 0 counts entries."""

    labels: Term
    dtype: DType
    slot: int = -1
    block: int | None = None
    support: Support | None = None
    matrix: SparseMatrix | None = None


class StepList:
    """These steps work on numbered slots. Slot 0 is the result, and the dense operands follow."""

    def __init__(
        self, network: Network, arrays: list[Any], work: DType, memory: Memory, settings: Settings, is_contiguous: bool
    ) -> None:
        """`arrays` are examples, and `work` is the type of the sums. `is_contiguous` describes the whole result."""
        self._result_is_contiguous = is_contiguous
        self.patterns: list[tuple[Storage, Pattern]] = []  # of the operands, where the work is
        self.arrays, self.memory, self.settings, self.real_dtype = arrays, memory, settings, real_dtype(work)
        self._network, self._given = network, len(arrays)
        self.extents = [*network.extents]
        self._entry_labels: dict[Support, int] = {}
        self._spellings: dict[int, Term] = {}  # of the labels that are not the user's
        self._variable = {*range(self._given)}
        self.taken_as_finite: list[Storage] = []
        self.steps: list[Step] = []
        self.constant_steps: list[Step] = []
        self.is_folding = False  # whether new steps are done only once
        self.merges_operands = self.merges_result = self.writes_in_parts = False

    def prepare(self, alpha: Any, beta: Any, sharers: int) -> None:
        """Prepares the steps, runs the constant ones, and drops the examples. `sharers` lists share the memory."""
        steps, room = [*self.constant_steps, *self.steps], self.memory.room
        if room and self.settings.planned:  # each holds its own
            room = max(room // max(sharers * sum(isinstance(step, Contract | Multiply) for step in steps), 1), 1)
        for step in steps:
            step.prepare(self.arrays, self.settings, room, *((alpha, beta) if step.is_last else (1, 0)))
        for step in self.constant_steps:
            step.run(self.arrays, 1, 0, self.settings.place.stream)
            step.close()
        self.constant_steps = []
        self.arrays = [None if slot in self._variable else array for slot, array in enumerate(self.arrays)]

    def with_given(self, given: Sequence[Any]) -> list[Any]:
        """Gives the arrays of a call that brings this result and these dense operands."""
        return [*given, *self.arrays[self._given :]]

    def run(self, given: list[Any], alpha: Any, beta: Any, stream: int) -> Any:
        arrays = self.with_given(given)
        for step in self.steps:
            if step.is_last:
                step.run(arrays, alpha, beta, stream)
            else:
                step.run(arrays, 1, 0, stream)
        return arrays[0]

    @property
    def lone_step(self) -> Step | None:
        """Gives the only step, if there are no intermediates. A sparse one then need not wait for a workspace."""
        return self.steps[0] if len(self.steps) == 1 and not self.memory.has_intermediates else None

    def lone_product(self, framework: Framework) -> Callable[..., Any] | None:
        step = self.lone_step
        return step.lone(self.arrays, framework) if isinstance(step, Multiply) else None

    def add(self, step: Step, inputs: Sequence[Term], output: Term, flops: float = 0, is_last: bool = False) -> None:
        step.is_last, step.flops = is_last, flops
        if self.settings.kept:
            step.formula = self._network.formula(map(self._spelled, inputs), self._spelled(output))
        (self.constant_steps if self.is_folding else self.steps).append(step)

    def _spelled(self, term: Term) -> Term:
        return tuple(each for label in term for each in self._spellings.get(label, (label,)))

    def _new_label(self, extent: int, stands_for: Term) -> int:
        self._spellings[len(self.extents)] = self._spelled(stands_for)
        self.extents.append(extent)
        return len(self.extents) - 1

    def twin_of(self, label: int) -> int:
        """Makes a second label like `label`, for the columns of a diagonal."""
        return self._new_label(self.extents[label], (label,))

    def part_of(self, label: int, extent: int) -> int:
        """Makes a label for some of the places of another."""
        return self._new_label(extent, (label,))

    def entry_label(self, support: Support) -> int:
        if support not in self._entry_labels:
            self._entry_labels[support] = self._new_label(support.count, support.labels)
        return self._entry_labels[support]

    def size(self, labels: Term) -> int:
        return math.prod(self.extents[label] for label in labels)

    def dtype_for(self, *values: Value) -> DType:
        """Gives the dtype in which to combine `values`. Real values stay real until they meet a complex one."""
        return self._complex_dtype if any(value.dtype.kind == "c" for value in values) else self.real_dtype

    @cached_property
    def _complex_dtype(self) -> DType:
        return common_dtype([self.real_dtype], 1j)

    def fixed(self, array: Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def new(self, labels: Term, dtype: DType, support: Support | None = None, *, lasts: bool = False) -> Value:
        """Makes an intermediate value. One that `lasts` shares its memory with no value of an earlier step."""
        shape = tuple(self.extents[label] for label in labels)
        block, array = self.memory.take(labels, shape, dtype, unused=lasts or self.is_folding)
        return Value(labels, dtype, self.fixed(array), block, support)

    def in_memory_order(self, value: Value) -> Term:
        """Gives the value's labels, slowest first."""
        strides = dict(zip(value.labels, self.arrays[value.slot].strides, strict=True))
        return tuple(sorted(value.labels, key=lambda label: -abs(strides[label])))

    def can_merge(self, value: Value, groups: Sequence[Term]) -> bool:
        """Says whether each group of labels can be one axis of a view."""
        strides = dict(zip(value.labels, self.arrays[value.slot].strides, strict=True))
        longs = [[label for label in group if self.extents[label] > 1] for group in groups]
        pairs = [pair for group in longs for pair in pairwise(group)]
        if pairs and value.slot == 0 and not self._result_is_contiguous:
            return False
        return all(strides[slow] == strides[fast] * self.extents[fast] for slow, fast in pairs)

    def view(self, value: Value, groups: Sequence[Term]) -> int:
        """Gives a slot with an axis for each group, by a copy if need be. Labels in no group must have extent 1."""
        wanted = tuple(label for group in groups for label in group)
        if not self.can_merge(value, groups):
            value = self.contract([value], self.new(wanted, self.dtype_for(value)))
        if tuple(groups) == tuple((label,) for label in value.labels):
            return value.slot
        axes = tuple(map(value.labels.index, (*wanted, *(label for label in value.labels if label not in wanted))))
        slot = self.fixed(None)
        reshape = Reshape(value.slot, axes, tuple(map(self.size, groups)), slot)
        reshape.run(self.arrays, 1, 0, 0)
        if value.slot in self._variable and not self.is_folding:
            self._variable.add(slot)
            self.steps.append(reshape)
            merges = any(sum(self.extents[label] > 1 for label in group) > 1 for group in groups)
            self.merges_operands |= merges and value.slot != 0
            self.merges_result |= merges and value.slot == 0
        return slot

    def contract(self, values: Sequence[Value], into: Value, *, is_last: bool = False) -> Value:
        terms = [value.labels for value in values]
        flops = len(values) * float(self.size(tuple({label for term in terms for label in term}))) * (len(values) < 3)
        step = Contract([value.slot for value in values], terms, into.labels, into.slot)
        self.add(step, terms, into.labels, flops, is_last or into.slot == 0)
        return into

    def gather(self, value: Value, labels: Term, places: Array, support: Support) -> Value:
        """Takes, for each entry of `support`, the element of `value` at its place in `places` along `labels`."""
        others = tuple(label for label in self.in_memory_order(value) if label not in labels)
        source = self.view(value, [labels, *((label,) for label in others)])
        gathered = self.new((self.entry_label(support), *others), self.arrays[source].dtype, support)
        self.add(Gather(self.settings.place, source, places, gathered.slot), [value.labels], gathered.labels)
        return gathered

    def computation(self, call: SparseResultCall, dtype: DType, *, needs_pattern: bool = False) -> Computation:
        settings, call.dtype = self.settings, dtype
        is_own = isinstance(call.operation, Entrywise | Masked)  # which no library has
        options = settings.sparse._replace(backend="auto") if is_own else settings.sparse
        # Planning a sampled product may compile or take memory. For the others it only keeps the pattern.
        planned = settings.planned or (settings.kept and not call.dense) or (needs_pattern and not settings.place.gpu)
        computation = call.computation(options, planned=planned, tune=settings.tune)
        self.memory.count(computation.workspace_bytes)
        return computation

    def compute(
        self, title: str, computation: Computation, inputs: Sequence[Term], support: Support, flops: float, *slots: int
    ) -> Value:
        """Adds a step that computes the values of a sparse result, and gives those."""
        value = self.new((self.entry_label(support),), computation.dtype, support)
        self.add(Compute(title, computation, slots, value.slot), inputs, value.labels, flops)
        return value

    def entrywise_call(self, matrices: list[SparseMatrix]) -> SparseResultCall:
        return SparseResultCall(Entrywise(), matrices, None, 1, 0, self.settings.sparse)

    def with_array(self, value: Value) -> Value:
        if value.slot >= 0:
            return value
        assert value.matrix is not None and value.support
        computation = self.computation(self.entrywise_call([value.matrix]), self.dtype_for(value))
        return self.compute("a copy of the values", computation, [value.labels], value.support, 0)

    def can_read_in_place(self, value: Value) -> bool:
        """Says whether a dense step can read a sparse operand's values in place."""
        view = (
            value.matrix._view
            if value.matrix is not None and not self.settings.place.gpu and not self.is_folding
            else None
        )
        return bool(view and view.is_plain and not view.storage.gpu and value.dtype == self.dtype_for(value))

    def read_in_place(self, value: Value) -> Value:
        assert value.matrix is not None
        step = ReadValues(value.matrix._view.storage, slot := self.fixed(None))
        step.run(self.arrays, 1, 0, 0)
        self._variable.add(slot)
        self.steps.append(step)
        return Value(value.labels, value.dtype, slot)

    def matrix_of(self, value: Value, rows: int) -> SparseMatrix:
        """Gives the matrix of a value with two sparse labels and no others, with `rows` as the label of its rows."""
        assert value.support
        matrix = value.matrix
        if matrix is None:
            matrix = on_pattern(value.support.pattern, self.arrays[value.slot], self.settings.place.stream)
        return matrix if value.support.labels[0] == rows else matrix.T

    def pattern_of(self, matrix: SparseMatrix) -> Pattern:
        view, place = matrix._view, self.settings.place
        storage = view.storage.on(place)
        with storage.reading(place, "preparing a contraction"):
            self.patterns.append((storage, pattern := view.pattern_of_parts(place, storage)))
            if place.gpu:
                storage.usage.share()
        return replace(pattern, is_lent=True) if view.parts and place.allocator else pattern

    def stays_finite(self, value: Value) -> bool:
        """Says whether `value` has no infinity or NaN. Only single calls may count on that, for a sparse operand."""
        if self.settings.planned or value.matrix is None or not abs(value.matrix._view.scale) <= 1:
            return False
        storage, place = value.matrix._view.storage, self.settings.place
        if storage.device != place.device or not storage.is_finite(place):
            return False
        self.taken_as_finite.append(storage)
        return True

    def zeros(self, labels: Term, dtype: DType, support: Support | None = None) -> Value:
        """Gives an array of zeros that takes the memory of a single one."""
        with self.memory.allocating("making a zero", 0) as xp:
            zero = self.memory.hold(xp.zeros((), dtype))
            array = xp.broadcast_to(zero, tuple(self.extents[label] for label in labels)) if labels else zero
        return Value(labels, dtype, self.fixed(array), support=support)

    def ones(self, label: int) -> Value:
        with self.memory.allocating("summing a matrix's rows", self.extents[label] * self.real_dtype.itemsize) as xp:
            ones = self.memory.hold(xp.ones(self.extents[label], self.real_dtype))
        return Value((label,), self.real_dtype, self.fixed(ones))

    def relabelled(self, value: Value, labels: Term) -> Value:
        return replace(value, labels=labels, slot=self.view(value, [(label,) for label in labels]))
