"""Cuts a contraction into slices for the ranks, along the indices that repeat the least work."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from opt_einsum.paths import ssa_to_linear

from plait._runtime.devices import CPU
from plait._runtime.launch import blocks_for
from plait._tensor.order.choice import choose_order
from plait._tensor.order.tree import GPU, HOST
from plait._tensor.recipe import Limit, Recipe, for_gpu, for_host
from plait._tensor.request import Request
from plait._tensor.schedule import Value
from plait._tensor.slicing import Slicer, Slicing

_MOST_SLICES_A_RANK = 16  # to even out the load, where the extents have no factor in common with the ranks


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
    operands = [Value(term, dtype) for term, dtype in zip(network.terms, request.dtypes, strict=True)]
    if request.device == CPU:
        recipe = for_host(network, order, operands, request.types, False, limit)
    else:
        recipe = for_gpu(network, order, operands, request.types, "native", limit)
    return Cut(path, _quickest(recipe, Slicer(recipe.schedule, [], HOST if request.device == CPU else GPU), ranks))


def _quickest(recipe: Recipe, slicer: Slicer, ranks: int) -> tuple[int, ...]:
    """Shortens one index at a time. Those that the memory limit slices anyway cost nothing, and so go first."""
    network = recipe.schedule.network

    def slice_seconds(slicing: Slicing) -> float:
        within_limit = Slicing(network, tuple(map(min, slicing.extents, recipe.slicing.extents)))
        return slicer.seconds(within_limit) * math.prod(
            own / whole for own, whole in zip(slicing.extents, network.extents, strict=True)
        )

    def cost_of(finer: Slicing, coarser: Slicing) -> float:
        """The repeated work, for each doubling of the slices."""
        more = finer.count / coarser.count
        return math.log(more * slice_seconds(finer) / slice_seconds(coarser)) / math.log(more)

    tried = [slicing := Slicing(network, network.extents)]
    while slicing.count % ranks and slicing.count < _MOST_SLICES_A_RANK * ranks:
        if not (finer := _finer(slicing, _least_factor(ranks // math.gcd(ranks, slicing.count)))):
            break
        tried.append(slicing := min(finer, key=lambda each: cost_of(each, tried[-1])))
    return min(tried, key=lambda each: blocks_for(each.count, ranks) * slice_seconds(each)).extents


def _finer(slicing: Slicing, factor: int) -> list[Slicing]:
    extents = slicing.extents
    return [
        Slicing(slicing.network, (*extents[:label], blocks_for(extent, factor), *extents[label + 1 :]))
        for label, extent in enumerate(extents)
        if extent > 1
    ]


def _least_factor(number: int) -> int:
    return next(factor for factor in range(2, number + 1) if number % factor == 0)
