"""Turns an order into steps on blocks, for a whole contraction or for one slice of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from plait._backends.for_blocks import BLOCK_BACKENDS
from plait._blocks.layout import BlockLayout, Table
from plait._blocks.sectors import MOST_ELEMENTS
from plait._core.choice import Declined
from plait._einsum.blocks.formula import labels_in_order
from plait._einsum.blocks.matching import Match, match, places_among
from plait._einsum.blocks.request import Request
from plait._einsum.blocks.views import blocks_of, dense_blocks, sliced
from plait._einsum.order.tree import Path
from plait._einsum.schedule.arena import Arena, Need, arrange
from plait._errors import InvalidValueError, OutOfMemoryError
from plait._problems.block_step import Blocks, BlockStep, row_major
from plait._problems.network import Term, distinct
from plait._runtime.arrays import DType
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

Bounds = dict[int, tuple[int, int]]  # of a slice, on the dense axes of some labels
LIBRARIES = ("cublas", "cutensor")


class MissingBlockError(InvalidValueError):
    """The result has terms for a block that `out` lacks."""

    key: tuple[Any, ...]


class Value(NamedTuple):
    """Buffers are numbered: the operands, the result, and then the intermediates."""

    blocks: Blocks
    buffer: int
    size: int  # of the buffer, in elements


class Stage(NamedTuple):
    step: BlockStep
    buffers: tuple[int, ...]  # of its inputs and its output
    is_scaled: bool = False


def scaling(request: Request, place: Place, size: int) -> Stage:
    """Gives the stage that multiplies the whole result by beta: a sum with no terms."""
    result, dtype, one = len(request.dtypes), request.types.result, np.zeros(1, np.int64)
    output = row_major((0,), one[None], np.array([[size]]), frozenset(), dtype)[0]
    nothing = row_major((0, 1), np.zeros((2, 1), np.int64), np.array([[size], [0]]), frozenset(), dtype)[0]
    step = BlockStep(place, (nothing,), output, (one,), np.arange(2), frozenset(), reach=size)
    return Stage(step, (result, result), is_scaled=True)


class Lowering:
    """This lists the stages. Unless `covers_result`, they add to a result that `scaling` must have prepared."""

    def __init__(self, request: Request, place: Place, leaves: Sequence[Blocks], path: Path, bounds: Bounds) -> None:
        formula = self._formula = request.formula
        self._request, self._place, self._bounds, self._units = request, place, bounds, formula.units
        self._counts, self._dtype = [*map(len, formula.sectors)], sum_dtype(request.types.operands)
        self.stages: list[Stage] = []
        self.intermediates: list[Value] = []
        self.layout, self.covers_result = formula.result.layout, False

        sizes = (math.prod(formula.shape_of(each)) for each in formula.operands)
        values = [Value(sliced(formula, each, bounds), at, next(sizes)) for at, each in enumerate(leaves)]
        uses = Counter(label for labels in (*(each.labels for each in leaves), formula.result.axes) for label in labels)
        if path:
            values = [self._fit_to_multiply(each, uses) for each in values]
        last = [values[0]]
        for left, right in path:
            last = [values[left], values[right]]
            if len(values) < 2 * len(leaves) - 2:
                uses.subtract(label for each in last for label in each.blocks.labels)
                kept = {label for each in last for label in each.blocks.labels if uses[label]}
                uses.update(kept)
                values.append(self._intermediate(last, self._in_order(last, kept)))
        self._finish(last)

    @property
    def arena(self) -> Arena:
        """Places the intermediates. Each is written by one stage, and read by one."""
        times: dict[int, list[int]] = {}
        for number, stage in enumerate(self.stages):
            for buffer in stage.buffers:
                times.setdefault(buffer, []).append(number)
        spans = ((each.size * each.blocks.dtype.itemsize, times[each.buffer]) for each in self.intermediates)
        return arrange([Need(nbytes, own[0], own[-1]) for nbytes, own in spans])

    def _fit_to_multiply(self, value: Value, uses: Counter[int]) -> Value:
        """Converts an operand, and sums it over the labels that it alone has."""
        labels = value.blocks.labels
        if value.blocks.dtype == self._dtype and all(uses[label] > 1 or label in self._units for label in labels):
            return value
        return self._intermediate([value], tuple(label for label in labels if uses[label] > 1))

    def _in_order(self, inputs: Sequence[Value], kept: set[int]) -> Term:
        return labels_in_order([each.blocks.labels for each in inputs], [each.size for each in inputs], kept)

    def _intermediate(self, inputs: Sequence[Value], labels: Term, may_pack: bool = True) -> Value:
        found = match([each.blocks for each in inputs], labels, self._counts)
        output, size = self._packed(inputs, labels, found, self._dtype)
        step = self._step(inputs, output, found, size)
        if may_pack and self._is_declined(step):
            return self._through_copies(inputs, {*labels})
        self.intermediates.append(value := Value(output, len(self._request.dtypes) + 1 + len(self.intermediates), size))
        self.stages.append(Stage(step, (*(each.buffer for each in inputs), value.buffer)))
        return value

    def _packed(self, inputs: Sequence[Value], labels: Term, found: Match, dtype: DType) -> tuple[Blocks, int]:
        if math.prod(each.size for each in inputs) > MOST_ELEMENTS < found.extents.prod(axis=0, dtype=float).sum():
            raise OutOfMemoryError(f"{self._formula.title} has a step whose result has over 2^62 elements")
        return row_major(labels, found.coordinates, found.extents, self._units, dtype)

    def _step(self, inputs: Sequence[Value], output: Blocks, found: Match, size: int) -> BlockStep:
        blocks, reach = tuple(each.blocks for each in inputs), max(size, *(each.size for each in inputs))
        deterministic = self._request.deterministic
        return BlockStep(self._place, blocks, output, *found[2:], self._units, deterministic=deterministic, reach=reach)

    def _is_declined(self, step: BlockStep) -> bool:
        """Says whether a library was asked for, and cannot multiply the blocks as they lie."""
        if self._request.backend not in LIBRARIES or len(step.inputs) == 1:
            return False
        return all(isinstance(each, Declined) for each in BLOCK_BACKENDS[self._request.backend].offers(step))

    def _through_copies(self, inputs: Sequence[Value], kept: set[int]) -> Value:
        """Multiplies copies whose blocks are batches of row-major matrices."""
        a, b = (each.blocks.labels for each in inputs)
        batches, terms = ([each for each in a if each in b and (each in kept) == wanted] for wanted in (True, False))
        rows, columns = ([each for each in own if each in kept and each not in batches] for own in (a, b))
        orders = (*batches, *rows, *terms), (*batches, *terms, *columns)
        copies = [self._intermediate([each], labels) for each, labels in zip(inputs, orders, strict=True)]
        return self._intermediate(copies, (*batches, *rows, *columns), may_pack=False)

    def _finish(self, inputs: Sequence[Value]) -> None:
        """Adds the stage that writes the result."""
        formula, types = self._formula, self._request.types
        kept = {*formula.result.axes}
        if types.result != (self._dtype if len(inputs) == 2 else types.operands):
            labels = self._in_order([inputs[0], inputs[-1]], kept)
            inputs = [self._intermediate(inputs, labels)]
        step, size = self._last_step(inputs)
        if self._is_declined(step):
            inputs = [self._through_copies(inputs, kept)]
            step, size = self._last_step(inputs)
        self.covers_result = not self._bounds and (formula.finds_layout or step.output.size == size)
        step = step if self.covers_result else replace(step, adds=True)
        self.stages.append(Stage(step, (*(each.buffer for each in inputs), len(self._request.dtypes)), True))

    def _last_step(self, inputs: Sequence[Value]) -> tuple[BlockStep, int]:
        """Gives the step, and the elements of the result's array."""
        formula, result, dtype = self._formula, self._formula.result, self._request.types.result
        target = blocks_of(formula, result, self._units, dtype) if result.layout else None
        labels = target.labels if target else distinct(result.axes)
        found = match([each.blocks for each in inputs], labels, self._counts)
        if formula.finds_layout:
            output, size = self._packed(inputs, labels, found, dtype)
            table = Table(*output[1:4], np.append(output.offsets, size))
            self.layout = BlockLayout._of([formula.sectors[label] for label in labels], table)
            return self._step(inputs, output, found, size), size
        if target:
            places = places_among(target, found.coordinates, self._counts)
            if (is_missing := places < 0).any():
                self._allow_dropping(labels, found.coordinates[:, is_missing.argmax()].tolist(), int(is_missing.sum()))
                found, places = found.picked(~is_missing), places[~is_missing]
            output = target.picked(places)
        else:
            output = dense_blocks(formula, result, found.coordinates, dtype)
        size = math.prod(formula.shape_of(result))
        return self._step(inputs, sliced(formula, output, self._bounds), found, size), size

    def _allow_dropping(self, labels: Term, numbers: Sequence[int], count: int) -> None:
        formula = self._formula
        if not formula.drops:
            key = tuple(formula.sectors[each]._sorted_keys[numbers[labels.index(each)]] for each in formula.result.axes)
            error = MissingBlockError(
                f"{formula.title} has terms for the block {key!r}{f' and {count - 1} more' * (count > 1)}, which out "
                "lacks. Leave out= away, or give it those blocks: out + 0 * result has them all"
            )
            error.key = key
            raise error
