"""Cuts a contraction of block tensors into slices whose intermediates fit a limit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from plait._blocks.layout import BlockLayout
from plait._einsum.blocks.lowering import Bounds, Lowering, Stage, scaling
from plait._einsum.blocks.request import Request
from plait._einsum.order.tree import Path
from plait._einsum.parse.request import ALWAYS_FITS
from plait._einsum.schedule.arena import Arena
from plait._errors import OutOfMemoryError
from plait._problems.block_step import Blocks
from plait._runtime.memory import format_bytes
from plait._runtime.numbers.halves import is_half
from plait._runtime.places import Place

_MOST_HALVINGS = 12
MOST_SLICES = 1 << _MOST_HALVINGS


class Slice(NamedTuple):
    stages: list[Stage]
    arena: Arena


class Schedule(NamedTuple):
    layout: BlockLayout | None  # of the result
    shape: tuple[int, ...]  # of its array
    slices: list[Slice]
    labels: list[int]  # that are sliced


def schedule_for(
    request: Request, place: Place, leaves: Sequence[Blocks], path: Path, free_bytes: Callable[[int], int]
) -> Schedule:
    """`free_bytes` gives what is free beside a new result of so many bytes: the limit, if the request has none."""
    whole = Lowering(request, place, leaves, path, {})
    formula = request.formula._replace(result=request.formula.result._replace(layout=whole.layout), finds_layout=False)
    shape, arena, limit = formula.shape_of(formula.result), whole.arena, request.memory_limit
    if 0 in shape:
        return Schedule(whole.layout, shape, [], [])
    if limit is None and arena.nbytes > ALWAYS_FITS:
        limit = free_bytes(request.formula.finds_layout * shape[0] * request.dtype.itemsize if shape else 0)
    if limit is None or arena.nbytes <= limit:
        slices, labels = [Slice(whole.stages, arena)], list[int]()
    else:
        slices, labels = _sliced(request._replace(formula=formula), place, leaves, path, whole, limit)
    if labels or not whole.covers_result:
        slices = slices or [Slice([], Arena([], 0))]
        slices[0].stages.insert(0, scaling(request, place, math.prod(shape)))
    if limit is not None:  # what is left may serve as scratch memory
        room = limit - max(each.arena.nbytes for each in slices)
        for stages, _ in slices:
            stages[:] = (stage._replace(step=replace(stage.step, room=room)) for stage in stages)
    return Schedule(whole.layout, shape, slices, labels)


def _sliced(
    request: Request, place: Place, leaves: Sequence[Blocks], path: Path, whole: Lowering, limit: int
) -> tuple[list[Slice], list[int]]:
    """Halves the range of one label after another, as long as a slice is too large."""
    formula, slices, labels = request.formula, list[Slice](), dict[int, None]()
    refusal = (
        f"{formula.title} needs {format_bytes(whole.arena.nbytes)} for its intermediates, and no {MOST_SLICES} slices "
        f"fit in {format_bytes(limit)}; {'free some memory' if request.memory_limit is None else 'raise memory_limit'}"
    )
    if whole.arena.nbytes > limit * MOST_SLICES:
        raise OutOfMemoryError(refusal)
    waiting: list[tuple[Arena, int, Bounds, Lowering]] = [(whole.arena, 0, {}, whole)]
    while waiting:
        arena, halvings, bounds, lowered = waiting.pop()
        if not len(lowered.stages[-1].step.factors[0]):
            continue
        if arena.nbytes <= limit:
            slices.append(Slice(lowered.stages, arena))
            continue
        ranges = {label: bounds.get(label, (0, each._total)) for label, each in enumerate(formula.sectors)}
        if halvings == _MOST_HALVINGS or (label := _best_to_halve(request, lowered, ranges)) is None:
            raise OutOfMemoryError(refusal)
        (low, high), labels[label], halves = ranges[label], None, []
        for half in (low, (low + high) // 2), ((low + high) // 2, high):
            own = Lowering(request, place, leaves, path, narrower := {**bounds, label: half})
            halves.append((own.arena, halvings + 1, narrower, own))
        waiting += sorted(halves, key=lambda each: each[0].nbytes)  # the larger is next, so that a refusal comes soon
    return slices, [*labels]


def _best_to_halve(request: Request, lowered: Lowering, ranges: Bounds) -> int | None:
    """Gives the longest of the labels that the most bytes have. A result in halves takes no sum over slices."""
    shares = Counter[int]()
    for value in lowered.intermediates:
        shares.update(dict.fromkeys(value.blocks.labels, value.size))
    allowed = request.formula.result.axes if is_half(request.types.result) else shares
    lengths = {label: high - low for label, (low, high) in ranges.items() if high - low > 1 and label in allowed}
    return max((label for label in lengths if shares[label]), key=lambda at: (shares[at], lengths[at]), default=None)
