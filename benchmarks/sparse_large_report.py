"""Tables by matrix, verdicts and a chart, from one or two files of sparse_large.py. Needs no GPU.

The exit status is 1 if a target is missed. docs/performance.md has the means, and its chart is made so:

    PLAIT_CUSPARSE_PATH=/path/to/newest/libcusparse.so.12 python benchmarks/sparse_large.py run.json --brief
    python benchmarks/sparse_large_report.py run.json --chart docs/sparse_large.svg
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from large_records import (
    ALL_SPMM,
    REAL,
    SDDMM,
    SPMV32,
    SPMV64,
    TRANSPOSED,
    TUNED,
    UNPLANNED,
    UNTUNED,
    Record,
    Run,
    Work,
)
from large_targets import COST_LIMITS, Limit, baseline_seconds, best_baseline, verdicts
from packaging.version import Version
from sliced_ell import BARE_SELL
from tables import print_table

_NO_FIGURE = "-"


@dataclass(frozen=True)
class Column:
    heading: str
    run: Run
    work: Work
    cell: Callable[[Record], str]
    speedup_of: str | None = None  # the contender whose geometric mean ends the column

    def of(self, matrix: str) -> str:
        record = self.run.find(self.work, matrix)
        return self.cell(record) if record else _NO_FIGURE

    def mean(self) -> str:
        speedups = [record.speedup(self.speedup_of) for record in self.run.of(self.work)] if self.speedup_of else []
        return format_speedup(statistics.geometric_mean(speedups)) if speedups and all(speedups) else ""


def format_speedup(speedup: float | None) -> str:
    return _NO_FIGURE if not speedup else f"**{speedup:.2f}**" if round(speedup, 2) < 1 else f"{speedup:.2f}"


def format_time(seconds: float | None) -> str:
    return f"{seconds * 1e6:.0f}" if seconds else _NO_FIGURE


def speedups_of(contender: str, heading: str, run: Run, work: Work) -> Column:
    return Column(heading, run, work, lambda record: format_speedup(record.speedup(contender)), contender)


def against(run: Run, work: Work, heading: str) -> Column:
    def cell(record: Record) -> str:
        return f"{format_speedup(record.speedup())} ({format_time(baseline_seconds(record))})"

    return Column(heading, run, work, cell, TUNED)


def kernel_of(record: Record) -> str:
    return record.results[TUNED].detail.removeprefix("native ") if record.seconds(TUNED) else _NO_FIGURE


def baseline_of(record: Record) -> str:
    return (best_baseline(record) or _NO_FIGURE).removeprefix("cuSPARSE ")


def product_columns(runs: list[Run], work: Work) -> list[Column]:
    last = ([run for run in runs if run.of(work)] or runs)[-1]
    columns = [
        Column("Plan, us", last, work, lambda record: format_time(record.seconds(TUNED))),
        Column("Kernel", last, work, kernel_of),
        *(against(run, work, f"Over {run.cusparse} (us)") for run in runs if run.of(work)),
        Column("Its algorithm", last, work, baseline_of),
        speedups_of(UNTUNED, "`tune=False`", last, work),
    ]
    others = {TRANSPOSED: "Transposed", UNPLANNED: "No plan", BARE_SELL.name: "cuSPARSE's SELL"}
    return columns + [speedups_of(*each, last, work) for each in others.items() if work == SPMV64]


def cost_column(run: Run, work: Work, limit: Limit) -> Column:
    def cell(record: Record) -> str:
        if (figure := limit.figure(run, record)) is None:
            return _NO_FIGURE
        text = f"{figure:.{2 if limit.at_most < 5 else 1 if limit.at_most < 100 else 0}f}"
        return f"**{text}**" if figure > limit.at_most else text

    return Column(limit.heading, run, work, cell)


def print_by_matrix(title: str, columns: list[Column]) -> None:
    matrices = dict.fromkeys(record.matrix for column in columns for record in column.run.of(column.work))
    rows = [[matrix, *(column.of(matrix) for column in columns)] for matrix in matrices]
    if any(means := [column.mean() for column in columns]):
        rows.append(["Geometric mean", *means])
    if matrices:
        print(f"### {title}\n")
        print_table(["Matrix", *(column.heading for column in columns)], rows)


def print_absences(run: Run) -> None:
    lines = []
    for record in run.records:
        for remark in record.problems + record.absences:
            lines.append(f"- `{record.matrix}`, {record.work.title}: {' '.join(remark.split())}")
    if lines:
        print(f"### Left out or wrong, with cuSPARSE {run.cusparse}\n", *lines, "", sep="\n")


def print_report(runs: list[Run]) -> bool:
    """Gives whether no target is missed."""
    by_target = [*zip(*map(verdicts, runs), strict=True)]
    print(f"On {' and '.join(dict.fromkeys(run.hardware for run in runs))}.\n")
    headings = ["Target", *(f"cuSPARSE {run.cusparse}" for run in runs)]
    print_table(headings, [[row[0].target, *(verdict.text for verdict in row)] for row in by_target])
    print(
        "Figures without a unit are speed-ups over cuSPARSE's best CSR algorithm in the same run, whose time is in\n"
        "brackets. Losses are bold. Columns that name no version are from the run with the newest.\n"
    )
    for work in (SPMV64, SPMV32, REAL, *ALL_SPMM, *SDDMM):
        print_by_matrix(work.title, product_columns(runs, work))
    for work in (SPMV64, SPMV32):
        if costed := [run for run in runs if any(record.costs for record in run.of(work))]:
            print_by_matrix(f"Costs of {work.title}", [cost_column(costed[-1], work, limit) for limit in COST_LIMITS])
    if any(record.costs for run in runs for record in run.records):
        print(
            "Costs are in their targets' units, and bold where they miss them. From `set_values` on, each is the\n"
            "worse of the tuned and the untuned plan. Memory is beyond the matrix's own.\n"
        )
    for run in runs:
        print_absences(run)
    return not any(verdict.is_missed for row in by_target for verdict in row)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="one for each version of cuSPARSE")
    parser.add_argument("--chart", type=Path, help="also draw the speed-ups to this SVG file")
    options = parser.parse_args()
    if len(options.files) > 2:
        parser.error("it takes one file or two")
    try:
        runs = sorted(map(Run.load, options.files), key=lambda run: Version(run.cusparse))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"it reads the files that sparse_large.py writes, but met {error!r}")
    is_met = print_report(runs)
    if options.chart:
        from large_chart import save_chart

        save_chart(options.chart, runs)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
