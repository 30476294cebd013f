"""Planned float64 products on the ten generated matrices, against bare cuSPARSE. Needs a GPU with 12 GB free.

Targets: a geometric mean of at least 1.2 times cuSPARSE, none below 0.97, and a planned transpose as fast as
the plain product of a matrix that is stored transposed.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rich.console import Console
from tables import print_table, verdict

import plait
from plait._bench.case import Case
from plait._bench.contenders import BARE_CUSPARSE, PLAN, Contender, planned_with
from plait._bench.measure import mean_speedups
from plait._bench.suite import Suite


def through_transposed_view(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    stored, y = plait.matrix(case.matrix.T), case.poisoned_result()
    plan = cleanup.enter_context(plait.plan(plait.multiply, stored.T, case.operands[1]))
    return lambda: plan(case.operands[1], out=y), ""


def first_call_kernel(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    y = case.poisoned_result()  # deterministic=True keeps the loop from ever building a plan
    return lambda: plait.multiply(case.matrix, case.operands[1], out=y, deterministic=True), ""


UNTUNED = planned_with("untuned", tune=False)
TRANSPOSED = Contender("transposed", through_transposed_view, is_plait=True)
UNPLANNED = Contender("unplanned", first_call_kernel, is_plait=True)


def main() -> int:
    suite = Suite([], "cuda", size=1.0)
    results = suite.run(Console(stderr=True), [PLAN, UNTUNED, TRANSPOSED, UNPLANNED, *BARE_CUSPARSE])
    if failed := [result for result in results if not result.correct]:
        sys.exit(f"failed or wrong: {failed}")
    print(f"{suite.hardware}, cuSPARSE {results[-1].detail}\n")

    rows = []
    for name in dict.fromkeys(result.matrix for result in results):
        tuned, untuned, transposed, unplanned, *bare = (result for result in results if result.matrix == name)
        times = [min(each.seconds for each in bare), tuned.seconds, transposed.seconds, unplanned.seconds]
        cusparse, planned, *others = (f"{seconds * 1e6:.0f}" for seconds in times)
        costs = (f"{result.plan_seconds * 1e3:.1f}" for result in (tuned, untuned))
        rows.append([name, cusparse, planned, f"{tuned.speedup:.2f}", tuned.detail, *others, *costs])
    times = ["cuSPARSE, us", "Plan, us", "Speed-up", "Kernel", "Transposed plan, us", "No plan, us"]
    print_table(["Matrix", *times, "Tuned planning, ms", "Untuned planning, ms"], rows)

    means = mean_speedups(results)
    print(", ".join(f"{each.name}: {means[each.name]:.2f}" for each in (UNTUNED, TRANSPOSED, UNPLANNED)))
    lowest = min(result.speedup for result in results if result.contender == PLAN.name)
    met = [verdict("geometric mean", means[PLAN.name], 1.2), verdict("lowest", lowest, 0.97)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
