"""Contractions on a GPU, in float64. Needs 60 GB free, PyTorch, a tensor extra and PLAIT_WORKLOADS.

Arguments choose among: tccg, networks, bandwidth, tiny. Each part prints its targets.

Every contender is prepared beforehand and gives a C-ordered result, which is checked element by element against
opt_einsum's on CuPy. cuTENSOR and cuTensorNet are the libraries' own calls, with their default algorithms, their
preferred workspaces and no autotuning. nvmath plans cuTENSOR differently, so the target takes the faster of the two in
each case. PyTorch runs a network through a prepared opt_einsum expression, and fails on
lm_batch_likelihood_brackets_4_4d. Planning includes the search for an order.
"""

import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from contractions import NETWORKS, cases, microseconds, timed, without_cutensor
from tables import print_table, verdict

import plait
from plait._bench.contenders import Contender
from plait._bench.einsum.case import EinsumCase
from plait._bench.einsum.contenders import CUPY, CUTENSOR, CUTENSORNET, NVMATH, ONE_CALL, PLAN, TORCH
from plait._core.timing import quick_seconds
from plait._runtime.devices import open_gpu
from plait._runtime.places import Place


def on_tensors(case: EinsumCase, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    import torch

    return partial(plait.einsum, case.subscripts, *map(torch.from_dlpack, case.operands)), ""


WITHOUT = without_cutensor("No cuTENSOR", PLAN)
ON_TENSORS = Contender("plait einsum on tensors", on_tensors, is_plait=True)


def table(place: Place, prefixes: list[str], contenders: list[Contender]) -> list[dict[str, Any]]:
    runs = [timed(case, contenders) for case in cases(prefixes, place)]
    rows = [
        [
            (plan := run[PLAN.name]).name,
            *map(microseconds, run.values()),
            plan.detail,
            f"{plan.speedup:.2f}",
            f"{plan.plan_seconds:.2f}",
        ]
        for run in runs
    ]
    print_table(["Case", *(each.name for each in contenders), "Back end", "Over the best peer", "Planning, s"], rows)
    return runs


def mean_ratio(runs: list[dict[str, Any]], ours: Contender, *peers: Contender) -> float:
    """Over the fastest of `peers` in each case."""
    ratios = (min(run[peer.name].seconds for peer in peers) / run[ours.name].seconds for run in runs)
    return statistics.geometric_mean(ratios)


def tccg(place: Place) -> list[bool]:
    runs = table(place, ["tccg"], [PLAN, WITHOUT, ONE_CALL, CUTENSOR, NVMATH, CUTENSORNET, TORCH, CUPY])
    print(f"single calls over cuTENSOR: {mean_ratio(runs, ONE_CALL, CUTENSOR, NVMATH):.2f}")
    return [
        verdict("over cuTENSOR", mean_ratio(runs, PLAN, CUTENSOR, NVMATH), 1.1),
        verdict("lowest over the best peer", min(run[PLAN.name].speedup for run in runs), 0.95),
        verdict("without cuTENSOR, over PyTorch", mean_ratio(runs, WITHOUT, TORCH), 1.3),
    ]


def networks(place: Place) -> list[bool]:
    runs = table(place, [*NETWORKS], [PLAN, ONE_CALL, CUTENSORNET, TORCH])
    print(f"single calls over cuTensorNet: {mean_ratio(runs, ONE_CALL, CUTENSORNET):.2f}")
    return [verdict("over cuTensorNet", mean_ratio(runs, PLAN, CUTENSORNET), 1.5)]


def bandwidth(place: Place) -> list[bool]:
    """The floor is the time of the operands' and the result's bytes at the speed of a large copy."""
    source, target = (place.xp.ones(2**27) for _ in range(2))
    rate = (
        2
        * source.nbytes
        / quick_seconds(partial(target.data.copy_from_device_async, source.data, source.nbytes), place.wait)
    )
    print(f"copy: {rate / 1e12:.2f} TB/s\n")
    runs = table(place, ["rowdot", "hadamard", "batched-outer"], [PLAN, ONE_CALL, CUTENSORNET, TORCH])
    plans = [run[PLAN.name] for run in runs]
    return [verdict(f"{plan.name}, floor over time", plan.gigabytes_per_second * 1e9 / rate, 0.667) for plan in plans]


def tiny(place: Place) -> list[bool]:
    case = EinsumCase("abc,cd->abd", [(4, 4, 4), (4, 4)], np.dtype(float), place)
    run = timed(case, [ONE_CALL, ON_TENSORS, PLAN, NVMATH, TORCH, CUPY])
    print_table([*run], [[*map(microseconds, run.values())]])
    return [
        verdict(f"{each.name}, 20 us over time", 20e-6 / run[each.name].seconds, 1) for each in (ONE_CALL, ON_TENSORS)
    ]


def main() -> int:
    parts = {part.__name__: part for part in (tccg, networks, bandwidth, tiny)}
    place = Place.on(open_gpu().index)
    print(f"{open_gpu().name}; times in us\n")
    met = [each for name in sys.argv[1:] or parts for each in parts[name](place)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
