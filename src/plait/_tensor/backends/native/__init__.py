"""plait's own kernels. They take every step, so a contraction never lacks a back end on a GPU."""

from functools import partial

import numpy as np

from plait._planning.choice import Candidate
from plait._tensor.backends.native.tiles import tiles_kernel, tilings
from plait._tensor.loops import loop_kernel
from plait._tensor.step import Offers, Step, size_of

_TILINGS_OFFERED = 4
_LONG_SECONDS = 2e-4


def offers(step: Step) -> Offers:
    loop = Candidate("loop", partial(loop_kernel, step))
    if step.inputs != 2 or not step.summed:
        return [loop]
    rows, columns, terms, batches = map(size_of, step.groups)
    if min(rows, columns) == 1 or not terms:
        return [loop]
    ranked = tilings(step)[:_TILINGS_OFFERED]
    reuse = 1 / (1 / rows + 1 / columns + 1 / terms)
    has_tensor_cores = step.dtype in (np.float64, np.complex128) and step.gpu.architecture >= 80
    libraries_win = reuse > 200 and ranked[0].seconds > _LONG_SECONDS if has_tensor_cores else reuse > 24
    tiles = [Candidate(each.name, partial(tiles_kernel, step, each), libraries_win) for each in ranked]
    loop_seconds = rows * columns * terms * batches / 5e11 + min(terms, 128) * 4e-8 + 1e-6
    if loop_seconds > 10 * ranked[0].seconds:
        return tiles
    return [loop, *tiles] if loop_seconds < ranked[0].seconds else [*tiles, Candidate(loop.name, loop.build, True)]
