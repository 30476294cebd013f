"""The results as a table, and as a chart."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from plait._bench.measure import Timing, mean_speedups


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1e6, "us") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def print_table(console: Console, results: Sequence[Timing], work: str, baseline: str) -> None:
    console.print(Text(f"{work}. Speed-up is over {baseline}; GB/s counts each operand and the result once."))
    for _, group in groupby(results, key=lambda result: result.subject):
        rows = [*group]
        console.print(Text(f"\n{rows[0].heading}", style="bold"))
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in ("time", "GB/s", "speed-up", "error", "plan time", "calls to repay"):
            table.add_column(heading, justify="right")
        for result in rows:
            if result.seconds is not None:
                table.add_row(*_cells(result), style=None if result.correct else "red")
        console.print(table)
        for result in rows:
            if result.seconds is None:
                console.print(Text(f"{result.contender} did not run: {result.detail}", style="yellow"))
    if means := mean_speedups(results):
        console.print(f"\nGeometric mean of the speed-ups over {baseline}", style="bold")
        for contender, mean in means.items():
            console.print(Text(f"  {contender:<20}{mean:5.2f}x"))


def _cells(result: Timing) -> list[str]:
    return [
        result.contender,
        format_seconds(result.seconds),
        f"{result.gigabytes_per_second:,.1f}",
        f"{result.speedup:.2f}x" if result.speedup else "",
        f"{result.error:.0e}" if result.correct else "WRONG",
        format_seconds(result.plan_seconds),
        f"{result.calls_to_repay:,}" if result.calls_to_repay else "",
    ]


def save_chart(path: Path, results: Sequence[Timing], work: str, baseline: str) -> None:
    from matplotlib.figure import Figure

    subjects = [*dict.fromkeys(result.subject for result in results)]
    contenders = [*mean_speedups(results)]
    figure = Figure(figsize=(max(7.0, 2.5 + len(subjects)), 4.5), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / max(len(contenders), 1)
    for slot, contender in enumerate(contenders):
        shown = [result for result in results if result.contender == contender and result.speedup]
        offset = (slot + 0.5) * width - 0.4
        positions = [subjects.index(result.subject) + offset for result in shown]
        axes.bar(positions, [result.speedup for result in shown], width, label=contender)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(subjects)), subjects, rotation=20, ha="right", parse_math=False)
    axes.set(ylabel=f"speed-up over {baseline}", title=work)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=130)
