"""Triangular solves and sparse products on real matrices, against CuPy. Needs a GPU.

Reads the square matrices among the .npz files in $PLAIT_WORKLOADS/real.

A solve is with the lower triangle, under a diagonal that dominates it, and a sparse product is the matrix's square.
"""

import os
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from tables import print_table, verdict

import plait
from plait._bench.contenders import CUPY, ONE_CALL, PLAN, Contender, one_call_by, planned_with
from plait._bench.suite import Suite


def against_cupy(files: list[Path], operation: str, contenders: dict[str, Contender]) -> dict[str, float]:
    """Prints a table of times, and gives each contender's mean speed-up over the matrices that CuPy gets right."""
    suite = Suite(files, "cuda", operation=operation)
    results = suite.run(Console(stderr=True), [replace(CUPY, is_baseline=True), *contenders.values()])
    if failed := [result for result in results if result.is_plait and not result.correct]:
        sys.exit(f"failed or wrong: {failed}")
    rows = {file.stem: [result for result in results if result.matrix == file.name] for file in files}
    rows = {name: row for name, row in rows.items() if row}  # the suite has said why it left one out
    table = [
        [name, *(f"{each.seconds * 1e6:,.0f}" if each.correct else "fails" for each in row)]
        for name, row in rows.items()
    ]
    columns = [*zip(*(row for row in rows.values() if row[0].correct), strict=True)]
    means = [statistics.geometric_mean(each.speedup for each in column) for column in columns]
    print(f"{operation} on {suite.hardware}; microseconds\n")
    print_table(
        ["Matrix", "CuPy", *contenders], [*table, ["Speed-up, geometric mean", *(f"{mean:.2f}" for mean in means)]]
    )
    return dict(zip(contenders, means[1:], strict=True))


def main() -> int:
    folder = os.environ.get("PLAIT_WORKLOADS")
    files = sorted(Path(folder, "real").glob("*.npz"), key=lambda file: file.name.lower()) if folder else []
    files = [file for file in files if len(set(plait.read_matrix(file).shape)) == 1]
    if not files:
        print("skipped: set PLAIT_WORKLOADS to a folder whose real/ holds .npz matrices")
        return 0
    by_backend = {f"Plan, `{backend}`": planned_with(backend, backend=backend) for backend in ("native", "cusparse")}
    solves = against_cupy(files, "spsv", {"Plan": PLAN, **by_backend})
    by_cusparse = one_call_by("cusparse")
    products = against_cupy(
        files, "spgemm", {"`A @ A`": ONE_CALL, "`plan(out=C)`": PLAN, "One call, `cusparse`": by_cusparse}
    )
    met = [
        verdict("planned solve over CuPy", solves["Plan"], 2.0),
        verdict("A @ A over CuPy", products["`A @ A`"], 1.0),
        verdict("on a reused pattern", products["`plan(out=C)`"], 2.0),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
