"""plait's own kernels. They take every step, so a contraction never lacks a back end on a GPU."""

from functools import partial

from plait._backends.native.contractions.tiles import tiles_kernel
from plait._backends.native.contractions.tilings import tilings
from plait._backends.shared.contractions.loops import loop_kernel
from plait._core.choice import Candidate
from plait._core.cost_model import SHORTEST_LIBRARY_SECONDS
from plait._problems.step import Offers, Step, volume
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, sum_dtype

_TILINGS_OFFERED = 4
_LANES_A_LOOP_PRODUCT = 41  # the loop kernel loads both factors of every product
_CYCLES_A_TERM = 68  # of a sum whose thread waits for its loads


def offers(step: Step) -> Offers:
    build_loop = partial(loop_kernel, step)
    if not (step.has_reuse and step.groups.rows and step.groups.columns):
        return [Candidate("loop", build_loop)]
    ranked, loop_seconds = tilings(step)[:_TILINGS_OFFERED], _loop_seconds(step)
    if not ranked:
        return [Candidate("loop", build_loop, _libraries_win(step, loop_seconds))]
    loop_wins = loop_seconds < ranked[0].seconds
    last_resort = not loop_wins and _libraries_win(step, ranked[0].seconds)
    loop = Candidate("loop", build_loop, last_resort)
    tiles = [Candidate(each.name, partial(tiles_kernel, step, each), last_resort) for each in ranked]
    if loop_wins:
        return [loop, *tiles]
    return tiles if loop_seconds > 10 * ranked[0].seconds else [*tiles, loop]


def _loop_seconds(step: Step) -> float:
    gpu = step.gpu
    products_a_cycle = min(gpu.float_lanes / _LANES_A_LOOP_PRODUCT, gpu.products_a_cycle(sum_dtype(step.dtype)) / 2)
    cycles = volume(step.modes) / products_a_cycle / gpu.multiprocessors
    return (cycles + min(volume(step.summed), 128) * _CYCLES_A_TERM) / gpu.cycles_a_second + 1e-6


def _libraries_win(step: Step, own_seconds: float) -> bool:
    # Where the products and the bytes take about as long, a library hides little of one behind the other.
    likely_seconds = max(1.4 * step.least_seconds, 0.9 * sum(step.least_seconds_of_each))
    return step.dtype.name in LIBRARY_CODES and own_seconds > likely_seconds + SHORTEST_LIBRARY_SECONDS
