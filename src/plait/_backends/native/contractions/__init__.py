"""plait's own kernels. They take every step, so a contraction never lacks a back end on a GPU."""

from functools import partial

from plait._backends.native.contractions.boxes import boxes_kernel
from plait._backends.native.contractions.patches import patches
from plait._backends.native.contractions.tiles import tiles_kernel
from plait._backends.native.contractions.tilings import tilings
from plait._backends.shared.contractions.gemm import products
from plait._backends.shared.contractions.gemm_times import gemm_seconds
from plait._backends.shared.contractions.loops import loop_kernel
from plait._core.choice import Candidate
from plait._core.cost_model import LIBRARY_PENALTY_SECONDS, SHORTEST_LIBRARY_SECONDS
from plait._problems.step import Offers, Step, overlapped, volume
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, accumulator_dtype

_TILINGS_OFFERED, _PATCHES_OFFERED = 4, 2
_HOPELESS = 2.5  # times the best kernel's estimate: each candidate that is timed costs a compilation
# The loop kernel loads both factors of every product: in a short sum, in one with a vector, and in any other.
_LANES_A_LOOP_PRODUCT = (40.0, 58.0, 82.0)
_CYCLES_A_TERM = 12  # of a sum whose thread waits for its loads
_LOOP_START_SECONDS = 3.7e-6


def offers(step: Step) -> Offers:
    if not step.has_reuse or not volume(step.modes):
        return [Candidate("loop", partial(loop_kernel, step))]
    rows, columns, _, _ = step.sizes
    tiled = tilings(step)[:_TILINGS_OFFERED] if rows > 1 and columns > 1 else []
    kernels = [
        (_loop_seconds(step), "loop", partial(loop_kernel, step)),
        *((each.seconds, each.name, partial(tiles_kernel, step, each)) for each in tiled),
        *(
            (seconds, each.name, partial(boxes_kernel, step, each))
            for seconds, each in patches(step)[:_PATCHES_OFFERED]
        ),
    ]
    kernels.sort(key=lambda kernel: kernel[0])
    best = kernels[0][0]
    last_resort = _library_wins(step, best)
    return [Candidate(name, build, last_resort) for seconds, name, build in kernels if seconds <= _HOPELESS * best]


def _loop_seconds(step: Step) -> float:
    gpu, (rows, columns, terms, _) = step.gpu, step.sizes
    lanes = _LANES_A_LOOP_PRODUCT[0 if terms < 8 else 1 if min(rows, columns) == 1 else 2]
    lanes *= (step.dtype.itemsize / 8) ** 0.15
    products_a_cycle = min(gpu.float_lanes / lanes, gpu.products_a_cycle(accumulator_dtype(step.dtype)) / 2)
    cycles = volume(step.modes) / products_a_cycle / gpu.multiprocessors
    busy = overlapped(cycles / gpu.cycles_a_second, 1.1 * step.least_seconds_of_each[1])
    return _LOOP_START_SECONDS + min(terms, 128) * _CYCLES_A_TERM / gpu.cycles_a_second + busy


def _library_wins(step: Step, own_seconds: float) -> bool:
    multiplying, moving = step.least_seconds_of_each
    if step.dtype.name not in LIBRARY_CODES or own_seconds < max(multiplying, 1.5 * moving) + SHORTEST_LIBRARY_SECONDS:
        return False
    if not (product := next(products(step), None)):
        return True
    # Without copies it is the call that the user would make, so it has the benefit of the doubt.
    return gemm_seconds(step, product) * (1 if product.copies else 0.9) + LIBRARY_PENALTY_SECONDS < own_seconds
