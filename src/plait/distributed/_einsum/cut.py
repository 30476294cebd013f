"""Cuts a contraction into slices for the ranks, along the indices that repeat the least work."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from operator import truediv
from typing import NamedTuple, TypeAlias

from opt_einsum.paths import ssa_to_linear

from plait._einsum.order.choice import choose_order, trial_schedule
from plait._einsum.order.foreign import SlicedPath, Steps
from plait._einsum.parse.request import Request
from plait._einsum.schedule.sliced import Limit
from plait._einsum.schedule.slicing import Slicer, Slicing
from plait._problems.network import Network, size_of
from plait._runtime.cuda.launch import blocks_for

_MOST_SLICES_A_RANK = 16  # to even out the load, where the extents have no factor in common with the ranks
_TURNS_WEIGHT = 1.005  # each doubling of a rank's slices must gain this much
_LABELS_TRIED, _BEAM, _FINALISTS = 16, 4, 6

Extents: TypeAlias = tuple[int, ...]


class Cut(NamedTuple):
    path: Steps | SlicedPath  # as `optimize=` takes it
    extents: Extents  # of a slice, which its rank may slice further, by the order or to keep its memory limit


@lru_cache(64)
def cut_for(request: Request, limit: Limit, calls: int, ranks: int) -> Cut:
    """Chooses the order and the slices. The search depends on the clock, so one rank decides for all."""
    network, order = request.network, choose_order(request, limit, calls, progress=False)
    steps = tuple(map(tuple, ssa_to_linear(order.path))) if order.path else ()
    path = SlicedPath(steps, network.axes, tuple(sorted(order.sliced))) if order.sliced else steps
    if network.is_empty or ranks == 1:
        return Cut(path, network.extents)
    sliced_schedule, machine = trial_schedule(request, order, limit), order.machine
    slicer = Slicer(sliced_schedule.schedule, [], machine)

    @cache
    def slice_seconds(extents: Extents, inner: Extents) -> float:
        """Estimates the time of a slice that runs in parts of at most the extents `inner`."""
        in_parts = Slicing(network, tuple(map(min, extents, inner)))
        return slicer.seconds(in_parts) * math.prod(map(truediv, extents, network.extents))

    def elapsed(slicing: Slicing, inner: Extents) -> float:
        turns, sending = blocks_for(slicing.count, ranks), size_of(network.output, slicing.extents) / machine.elements
        return turns * (slice_seconds(slicing.extents, inner) + sending) * _TURNS_WEIGHT ** math.log2(turns)

    def within_limit(slicing: Slicing) -> Extents:
        if sliced_schedule.slicing.count == 1:
            return network.extents
        smaller = replace(request, network=replace(network, extents=slicing.extents))
        return trial_schedule(smaller, order, limit).slicing.extents

    # What the limit makes of a slice is slow to find. It lies between nothing and what it makes of the whole.
    finalists = []
    for inner in dict.fromkeys((sliced_schedule.slicing.extents, network.extents)):
        tried = _candidates(network, ranks, partial(slice_seconds, inner=inner))
        finalists += heapq.nsmallest(_FINALISTS, tried, key=partial(elapsed, inner=inner))
    return Cut(path, min(finalists, key=lambda each: elapsed(each, within_limit(each))).extents)


def _candidates(network: Network, ranks: int, slice_seconds: Callable[[Extents], float]) -> list[Slicing]:
    """Lists slicings to try. It shortens one index at a time, those first that repeat the least work."""

    def repeated_work(slicing: Slicing) -> float:
        """Measures the work that is repeated for each doubling of the slices."""
        slowdown = slicing.count * slice_seconds(slicing.extents) / slice_seconds(network.extents)
        return math.log(slowdown) / math.log(slicing.count)

    whole = Slicing(network, network.extents)
    tried, beam = {whole.extents: whole}, [whole]
    labels = [label for label, extent in enumerate(network.extents) if extent > 1]
    labels = sorted(labels, key=lambda label: min(map(repeated_work, _finer(whole, label, ranks))))[:_LABELS_TRIED]
    while finer := {each.extents: each for coarse in beam for label in labels for each in _finer(coarse, label, ranks)}:
        tried |= finer
        beam = sorted((each for each in finer.values() if each.count < _MOST_SLICES_A_RANK * ranks), key=repeated_work)
        beam = beam[:_BEAM] + [each for each in beam[_BEAM:] if ranks % each.count == 0][:_BEAM]  # these load evenly
    return [*tried.values()]


def _finer(slicing: Slicing, label: int, ranks: int) -> list[Slicing]:
    extents = slicing.extents
    lengths = {blocks_for(extents[label], factor) for factor in (2, 3, ranks // math.gcd(ranks, slicing.count))}
    return [
        Slicing(slicing.network, (*extents[:label], length, *extents[label + 1 :]))
        for length in sorted(lengths - {extents[label]})
    ]
