"""Cuts a contraction into slices for the ranks, along the indices that repeat the least work."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from operator import truediv
from typing import NamedTuple

from opt_einsum.paths import ssa_to_linear

from plait._runtime.devices import CPU
from plait._runtime.launch import blocks_for
from plait._tensor.order.choice import choose_order, trial_recipe
from plait._tensor.order.tree import GPU, HOST
from plait._tensor.recipe import Limit, Recipe
from plait._tensor.request import Request
from plait._tensor.slicing import Slicer, Slicing

_MOST_SLICES_A_RANK = 16  # to even out the load, where the extents have no factor in common with the ranks
_TURNS_WEIGHT = 1.005  # each doubling of a rank's slices must gain this much
_LABELS_TRIED, _BEAM = 16, 4


class Cut(NamedTuple):
    path: list[tuple[int, ...]]  # as `optimize=` takes it
    extents: tuple[int, ...]  # of a slice, which its rank may slice further to keep its memory limit


@lru_cache(64)
def cut_for(request: Request, limit: Limit, calls: int, ranks: int) -> Cut:
    """The search for an order depends on the clock, so one rank decides for all."""
    network, order = request.network, choose_order(request, limit, calls, progress=False)
    path = [*map(tuple, ssa_to_linear(order.path))] if order.path else []
    if network.is_empty or ranks == 1:
        return Cut(path, network.extents)
    recipe = trial_recipe(request, order, limit)
    return Cut(path, _quickest(recipe, Slicer(recipe.schedule, [], HOST if request.device == CPU else GPU), ranks))


def _quickest(recipe: Recipe, slicer: Slicer, ranks: int) -> tuple[int, ...]:
    """Shortens one index at a time. Those that the memory limit slices anyway cost nothing, and so go first."""
    network = recipe.schedule.network

    @cache
    def slice_seconds(extents: tuple[int, ...]) -> float:
        within_limit = Slicing(network, tuple(map(min, extents, recipe.slicing.extents)))
        return slicer.seconds(within_limit) * math.prod(map(truediv, extents, network.extents))

    def slowdown(slicing: Slicing, turns: int) -> float:
        return turns * slice_seconds(slicing.extents) / slice_seconds(network.extents)

    def repeated_work(slicing: Slicing) -> float:
        """For each doubling of the slices."""
        return math.log(slowdown(slicing, slicing.count)) / math.log(slicing.count)

    def elapsed(slicing: Slicing) -> float:
        turns = blocks_for(slicing.count, ranks)
        return slowdown(slicing, turns) * _TURNS_WEIGHT ** math.log2(turns)

    best = Slicing(network, network.extents)
    beam, labels = [best], [label for label, extent in enumerate(network.extents) if extent > 1]
    labels = sorted(labels, key=lambda label: min(map(repeated_work, _finer(best, label, ranks))))[:_LABELS_TRIED]
    while finer := {each.extents: each for coarse in beam for label in labels for each in _finer(coarse, label, ranks)}:
        best = min([best, *finer.values()], key=elapsed)
        beam = sorted((each for each in finer.values() if each.count < _MOST_SLICES_A_RANK * ranks), key=repeated_work)
        beam = beam[:_BEAM]
    return best.extents


def _finer(slicing: Slicing, label: int, ranks: int) -> list[Slicing]:
    extents = slicing.extents
    lengths = {blocks_for(extents[label], factor) for factor in (2, 3, ranks // math.gcd(ranks, slicing.count))}
    return [
        Slicing(slicing.network, (*extents[:label], length, *extents[label + 1 :]))
        for length in sorted(lengths - {extents[label]})
    ]
