"""Keeps what a sparse operand does not store from touching anything, once an intermediate is dense.

A hole is a place along a label at which the contraction has no term, as at an empty row. A dense intermediate has a
number there all the same, and its product with an infinity would be NaN. An intermediate becomes dense in one sparse
label at a time, so a set of holes for each label describes them all.

While a label is kept, whatever stands in its holes stays in them. So only three things need care: a sum over the label,
a sparse value that has the label, and the result. Matrices without empty rows or columns need no step for this.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from plait._einsum.sparse.lowering.hole_steps import CopyWithZeros, IfBeta, Put, PutZeros
from plait._einsum.sparse.lowering.step_list import StepList, Value
from plait._einsum.sparse.lowering.steps import Contract, Gather
from plait._einsum.sparse.lowering.support import Support
from plait._execution.sparse_results.call import SparseResultCall
from plait._matrix.derived.selection import Rule, Selection
from plait._matrix.matrix import from_view
from plait._matrix.pattern import Gaps
from plait._matrix.plan_cache import PlanCache
from plait._ops.on_pattern import Masked
from plait._problems.network import Term, distinct
from plait._runtime.arrays import Array

_DOING = "finding where a contraction has no terms"
_COUNT = np.dtype(np.float32)


class Holes:
    def __init__(self, lowered: StepList, are_everywhere: bool) -> None:
        self._lowered, self._memory, self._place = lowered, lowered.memory, lowered.settings.place
        self.are_everywhere = are_everywhere  # then the result is zero
        self._gaps: dict[int, Gaps] = {}
        self._zeroed: dict[int, int] = {}  # for a label, a slot that has zeros in all its holes

    def among(self, labels: Iterable[int]) -> list[int]:
        """Gives those of the labels that have holes."""
        return [label for label in labels if label in self._gaps]

    def note(self, value: Value, support: Support, labels: Term, left_out: Array | None = None) -> Value:
        """Notes the holes of the dense `value`, the sum of `support` onto at most one label, and gives it back."""
        self.are_everywhere |= not support.count
        for label in labels:
            if not (gaps := support.gaps(label, left_out)):
                continue
            if (known := self._gaps.get(label, gaps)) is gaps:
                self._zeroed[label] = value.slot
            else:
                self._zeroed.pop(label, None)
                with self._memory.allocating(_DOING, known.nbytes + gaps.nbytes):
                    gaps = self._memory.hold(Gaps.where(known.mask | gaps.mask))
            self._gaps[label] = gaps
            self.are_everywhere |= len(gaps) == support.extents[label]
        return value

    def cleared(self, value: Value, labels: Collection[int]) -> Value:
        """Gives `value` with zeros in its holes along those labels. Only an operand is copied for that."""
        lowered = self._lowered
        for label in self.among(label for label in distinct(value.labels) if label in labels):
            if self._zeroed.get(label) == value.slot:
                continue
            if len(own := distinct(value.labels)) < len(value.labels):  # an operand's diagonal
                value = lowered.contract([value], lowered.new(own, lowered.dtype_for(value)))
            if value.block is None:
                value = self._copy_with_zeros(value, label)
            else:
                self._put_zeros(value, label, self._gaps[label].places)
        return value

    def _copy_with_zeros(self, value: Value, label: int) -> Value:
        lowered = self._lowered
        value = lowered.relabelled(value, lowered.in_memory_order(value))
        copy, zero = lowered.new(value.labels, value.dtype), lowered.arrays[lowered.zeros((), value.dtype).slot]
        step = CopyWithZeros(self._place, value.slot, self._gaps[label], copy.slot, value.labels.index(label), zero)
        lowered.add(step, [value.labels], copy.labels)
        return copy

    def _put_zeros(self, value: Value, label: int, places: Array) -> None:
        zero = self._lowered.zeros((), value.dtype)
        step = PutZeros(self._place, zero.slot, places, value.slot, value.labels.index(label))
        self._lowered.add(step, [value.labels], value.labels)

    def entries_in(self, support: Support, labels: Collection[int]) -> Array | None:
        """Marks the entries that lie in a hole along one of those labels, or gives None if no entry does."""
        own = self.among(label for label in support.labels if label in labels)
        marks = [found for label in own if (found := support.entries_in(label, self._gaps[label])) is not None]
        if len(marks) < 2:
            return marks[0] if marks else None
        with self._memory.allocating(_DOING, support.count):
            return reduce(or_, marks)

    def outside(self, value: Value, labels: Collection[int]) -> Value:
        """Gives a sparse value without its entries in the holes along those labels, and a dense one as it is."""
        idle = self.entries_in(value.support, labels) if value.support else None
        return value if idle is None else self._without(value, idle)

    def _without(self, value: Value, idle: Array) -> Value:
        assert value.support
        support, places = value.support.without(idle)
        return self._lowered.gather(self._lowered.with_array(value), value.labels[:1], places, support)

    def made_finite(self, matrix: Value, idle: Array) -> Value:
        """Gives `matrix` with no infinity or NaN at the marked entries. Its pattern, and all known of that, stays."""
        if self._lowered.stays_finite(matrix):
            return matrix
        if matrix.matrix is not None and self._lowered.settings.planned:  # a view is copied only when the values change
            assert matrix.support
            with self._memory.allocating(_DOING, len(idle)):
                rules = self._memory.hold(idle.view(np.uint8) * np.uint8(Rule.ONE))
            view = matrix.matrix._view.selecting(Selection(matrix.support.pattern, rules=rules))
            return replace(matrix, matrix=from_view(view, PlanCache(), ()))
        matrix = self._lowered.with_array(matrix)
        with self._memory.allocating(_DOING, 0) as xp:
            places = self._memory.hold(xp.flatnonzero(idle))
        self._put_zeros(matrix, matrix.labels[0], places)
        return matrix

    def fit_for_product(self, mask: Value, u: Value, w: Value, is_last: bool) -> Value:
        """Gives the mask without the entries where `u` times `w` has no term. `u` has its rows, `w` its columns.

        The product is zero there. If nothing is multiplied later, it is enough that the mask is finite there.
        """
        lowered, support = self._lowered, mask.support
        if is_last and lowered.stays_finite(mask):
            return mask
        assert support and u.support and w.support
        a, b = (
            each.ones(_COUNT) if each.labels[0] == label else each.ones(_COUNT).T
            for each, label in zip((u.support, w.support), support.labels, strict=True)
        )
        options = lowered.settings.sparse._replace(backend="auto")
        counting = SparseResultCall(Masked(support.pattern), (a, b), None, 1, 0, options).computation(options)
        with self._memory.allocating(_DOING, counting.workspace_bytes + 5 * support.count) as xp:
            counting.write_values([], counts := xp.empty(support.count, _COUNT), self._place.stream)
            idle = counts == 0
            if not idle.any():
                return mask
        return self.made_finite(mask, idle) if is_last else self._without(mask, idle)

    def clear_result(self, result: Value, labels: Collection[int]) -> None:
        """Adds to a finished list the steps that leave beta * out, and no more, in the holes along those labels."""
        lowered, place, restoring = self._lowered, self._place, []
        for label in self.among(label for label in result.labels if label in labels):
            places, axis = self._gaps[label].places, result.labels.index(label)
            self._put_zeros(result, label, places)
            # The old numbers are set aside, so that the last step can still write straight to the result.
            part = lowered.part_of(label, len(places))
            term = tuple(part if each == label else each for each in result.labels)
            old = lowered.new(term, result.dtype, lasts=True)
            lowered.steps.insert(0, IfBeta(Gather(place, 0, places, old.slot, axis)))
            scaling = Contract([lowered.zeros(term, result.dtype).slot], [term], term, old.slot)
            restoring += [IfBeta(scaling), IfBeta(Put(place, old.slot, places, 0, axis))]
        lowered.steps += restoring
