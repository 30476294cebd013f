"""plait's own kernels. They take every step, so a contraction never lacks a back end on a GPU."""

from functools import partial

from plait._backends.native.contractions.boxes import boxes_kernel
from plait._backends.native.contractions.patches import patches
from plait._backends.native.contractions.tiles import tiles_kernel
from plait._backends.native.contractions.tilings import tilings
from plait._backends.shared.contractions.gemm import routes
from plait._backends.shared.contractions.loops import loop_kernel
from plait._core.choice import Candidate
from plait._core.cost_model import LIBRARY_PENALTY_SECONDS, SHORTEST_LIBRARY_SECONDS
from plait._problems.step import Offers, Step, overlapped, volume
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, sum_dtype

_TILINGS_OFFERED, _PATCHES_OFFERED = 4, 2
_HOPELESS = 2.5  # times the best kernel's estimate: each candidate that is timed costs a compilation


def offers(step: Step) -> Offers:
    if not step.has_reuse:
        return [Candidate("loop", partial(loop_kernel, step))]
    rows, columns, _, _ = step.sizes
    tiled = tilings(step)[:_TILINGS_OFFERED] if rows > 1 and columns > 1 else []
    kernels = [
        (_loop_seconds(step), "loop", partial(loop_kernel, step)),
        *((each.seconds, each.name, partial(tiles_kernel, step, each)) for each in tiled),
        *((seconds, each.name, partial(boxes_kernel, step, each)) for seconds, each in patches(step)[:_PATCHES_OFFERED]),
    ]
    kernels.sort(key=lambda kernel: kernel[0])
    best = kernels[0][0]
    last_resort = _cublas_wins(step, best)
    return [Candidate(name, build, last_resort) for seconds, name, build in kernels if seconds <= _HOPELESS * best]


P = dict(size=0.15, base=3.7, long=82.0, short=39.0, vec=58.0, term=5.8, mem=1.1, out=3.6)


def _loop_seconds(step: Step) -> float:
    gpu, (rows, columns, terms, batches) = step.gpu, step.sizes
    lanes = P["short"] if terms < 8 else P["vec"] if min(rows, columns) == 1 else P["long"]
    products_a_cycle = min(gpu.float_lanes / lanes / (step.dtype.itemsize / 8) ** P["size"], gpu.products_a_cycle(sum_dtype(step.dtype)) / 2)
    cycles = (volume(step.modes) / products_a_cycle + rows * columns * batches * P["out"] / gpu.float_lanes) / gpu.multiprocessors
    busy = overlapped(cycles / gpu.cycles_a_second, P["mem"] * step.least_seconds_of_each[1])
    return busy + min(terms, 128) * P["term"] / gpu.cycles_a_second + P["base"] * 1e-6


def _cublas_wins(step: Step, own_seconds: float) -> bool:
    if step.dtype.name not in LIBRARY_CODES or own_seconds < 1.3 * step.least_seconds + SHORTEST_LIBRARY_SECONDS:
        return False
    return any(route.seconds + LIBRARY_PENALTY_SECONDS < own_seconds for route in routes(step))
