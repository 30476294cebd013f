"""plait's own kernels. They take every step, so a contraction never lacks a back end on a GPU."""

from functools import partial

from plait._planning.choice import Candidate
from plait._tensor.backends.native.tiles import tiles_kernel
from plait._tensor.backends.native.tilings import tilings
from plait._tensor.dtypes import LIBRARY_CODES
from plait._tensor.loops import loop_kernel
from plait._tensor.step import Offers, Step, volume

_TILINGS_OFFERED = 4
_LIBRARY_SECONDS = 1e-5  # about the least that a library's call takes


def offers(step: Step) -> Offers:
    loop = Candidate("loop", partial(loop_kernel, step))
    if not (step.has_reuse and step.groups.rows and step.groups.columns):
        return [loop]
    ranked = tilings(step)[:_TILINGS_OFFERED]
    loop_seconds = volume(step.modes) / 7e11 + min(volume(step.summed), 128) * 4e-8 + 1e-6
    if not ranked or loop_seconds < ranked[0].seconds:
        return [loop, *(Candidate(each.name, partial(tiles_kernel, step, each)) for each in ranked)]
    libraries_win = step.dtype.name in LIBRARY_CODES and ranked[0].seconds > 1.4 * step.least_seconds + _LIBRARY_SECONDS
    tiles = [Candidate(each.name, partial(tiles_kernel, step, each), libraries_win) for each in ranked]
    return tiles if loop_seconds > 10 * ranked[0].seconds else [*tiles, Candidate(loop.name, loop.build, libraries_win)]
