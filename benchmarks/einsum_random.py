"""Seeded random contractions of two tensors on a GPU. Needs 20 GB free, PyTorch and a tensor extra.

The peers are cuTENSOR, by its own call and by nvmath's, and PyTorch. All are prepared beforehand and give a C-ordered
result, which is checked element by element. "Rule" is the kernel of a first call, as a plan that is not tuned runs it;
"Alone" is the same without cuTENSOR. "Loop" is single calls, after 1,500 of them.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ml_dtypes
import numpy as np
from contractions import microseconds, timed, without_cutensor
from random_contractions import contractions
from tables import ceiling, print_table, verdict

from plait._bench.contenders import Contender
from plait._bench.einsum.case import EinsumCase
from plait._bench.einsum.contenders import CUTENSOR, NVMATH, ONE_CALL, PLAN, TORCH, planned_with
from plait._bench.measure import Pace
from plait._core.timing import batch_seconds
from plait._runtime.devices import open_gpu
from plait._runtime.places import Place

TYPES = {np.dtype(each).name: np.dtype(each) for each in ("f8", "c16", "f4", "c8", ml_dtypes.bfloat16)}
PACE = Pace(warm_up_seconds=2e-3, batch_seconds=6e-3, rounds=5)
LOOP_CALLS = 1500
PEERS = [CUTENSOR, NVMATH, TORCH]
RULE = planned_with("Rule", tune=False)
ALONE = without_cutensor("Alone", RULE)


def after_a_while(case: EinsumCase, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    call, detail = ONE_CALL.prepare(case, cleanup)
    batch_seconds(call, case.place.wait, 1)
    batch_seconds(call, case.place.wait, LOOP_CALLS)
    return call, detail


LOOP = Contender("Loop", after_a_while, is_plait=True)
OURS = [RULE, ALONE, PLAN, LOOP]


def one_type(name: str, options: argparse.Namespace, place: Place) -> list[bool]:
    runs, rows = [], []
    for number, drawn in enumerate(contractions(options.seed, options.cases)):
        case = EinsumCase(drawn.subscripts, drawn.shapes[:2], TYPES[name], place, str(drawn))
        ours = OURS if number % options.cases < options.loops else OURS[:-1]
        runs.append(run := timed(case, [*PEERS, *ours], PACE))
        peer = min((run[each.name] for each in PEERS if run[each.name].seconds), key=lambda peer: peer.seconds)
        times = [microseconds(run[each.name]) if each in ours else "-" for each in OURS]
        gain = f"{run[PLAN.name].speedup:.2f} ({run[PLAN.name].detail})"
        rows.append([case.name, peer.contender, microseconds(peer), *times, gain])
    print_table([name, "Best peer", "Its time", *(each.name for each in OURS), "Plan over the peer"], rows)

    def speedups(contender: Contender) -> list[float]:
        return [run[contender.name].speedup for run in runs]

    means = {each.name: statistics.geometric_mean(speedups(each)) for each in OURS[:-1]}
    print(f"{name}, means over the best peer:", ", ".join(f"{who} {mean:.2f}" for who, mean in means.items()))
    met = [verdict("plan, mean", means[PLAN.name], 1.2)] if name in ("float64", "complex128") else []
    met += [
        verdict("plan, lowest", min(speedups(PLAN)), 0.95),
        verdict("rule, lowest", min(speedups(RULE)), 0.7),
        verdict("rule without cuTENSOR, lowest", min(speedups(ALONE)), 0.7),
    ]
    if loops := [run[LOOP.name].seconds / run[PLAN.name].seconds for run in runs if LOOP.name in run]:
        met.append(ceiling("loop's time over the plan's, highest", max(loops), 1.1))
    print(flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=[*TYPES], help=f"among {', '.join(TYPES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=3, help="of each of the five kinds")
    parser.add_argument("--loops", type=int, default=1, help="of those cases also run as a loop, which takes longest")
    options = parser.parse_args()
    print(f"{open_gpu().name}; seed {options.seed}; times in us\n")
    met = [each for name in options.types for each in one_type(name, options, Place.on(open_gpu().index))]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
