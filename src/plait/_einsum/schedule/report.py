"""What `explain()` says of a contraction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from plait._einsum.schedule.sliced import SlicedSchedule
from plait._runtime.memory import format_bytes


class StageReport(NamedTuple):
    backend: str
    description: str
    notes: Sequence[str] = ()  # what became of each candidate


def summary(order: str, flops: float, peak_bytes: int, slices: object) -> list[str]:
    """Gives the lines of `explain()` that come before the steps."""
    return [
        f"Order: {order}",
        f"Flops: {float(flops):.3g}",
        f"Peak memory: {format_bytes(peak_bytes)} at most, beside the operands and the result",
        f"Slices: {slices}",
        "Steps:",
    ]


def describe_stages(sliced_schedule: SlicedSchedule, reports: Sequence[StageReport], peak_bytes: int) -> list[str]:
    schedule, flops = sliced_schedule.schedule, sliced_schedule.stage_flops()
    slicing = sliced_schedule.slicing
    lines = summary(sliced_schedule.order.source, slicing.count * sum(flops), peak_bytes, slicing)
    reasons: set[str] = set()
    for number, (stage, report) in enumerate(zip(schedule.stages, reports, strict=True), 1):
        kernel = f"{report.backend} {report.description}"
        lines.append(f"  {number}. {schedule.formula(stage)}: {kernel}; {float(flops[number - 1]):.3g} flops")
        for note in report.notes:
            # A missing library declines every step, at length.
            is_repeated = note in reasons and ": declined: " in note
            lines.append(f"       {note.partition(': ')[0] + ': declined, as above' if is_repeated else note}")
            reasons.add(note)
    return lines


def main_backend(sliced_schedule: SlicedSchedule, reports: Sequence[StageReport]) -> str:
    """Gives the back end that does the most flops."""
    totals = Counter[str]()
    for flops, report in zip(sliced_schedule.stage_flops(), reports, strict=True):
        totals[report.backend] += flops
    return totals.most_common(1)[0][0]
