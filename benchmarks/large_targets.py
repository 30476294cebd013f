"""The targets for large sparse matrices, and how a run of sparse_large.py fares against each."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from large_records import (
    ALL_SPMM,
    ODD_WIDTHS,
    OTHER_TYPES,
    REAL,
    SDDMM,
    SPMM,
    SPMV32,
    SPMV64,
    TENTH_OF,
    TUNED,
    UNTUNED,
    Record,
    Run,
    Work,
)
from packaging.version import Version

from plait._bench.contenders import GPU_BASELINES
from plait._bench.matrices import SUITE

LOWEST_SPEEDUP = 0.97
_NEWEST = Version("12.9")  # from here on the second of two targets holds
_REAL_MATRICES = 12
_FEW_VALUES = ("poisson7", "heisenberg")
_BASELINES = {each.name for group in GPU_BASELINES.values() for each in group}

Figure = Callable[[Run, Record], float | None]  # None: it was not measured, or a result was wrong


def best_baseline(record: Record) -> str | None:
    return min(
        (name for name in record.results if name in _BASELINES and record.seconds(name)),
        key=record.seconds,
        default=None,
    )


def baseline_seconds(record: Record) -> float | None:
    name = best_baseline(record)
    return record.seconds(name) if name else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _cost(record: Record, plan: str, field: str) -> float | None:
    costs = record.costs.get(plan)
    return getattr(costs, field) if costs and costs.follows_new_values else None


def speedup(run: Run, record: Record) -> float | None:
    return record.speedup()


def untuned_over_tuned(run: Run, record: Record) -> float | None:
    return _ratio(record.seconds(UNTUNED), record.seconds(TUNED))


def planning(run: Run, record: Record, plan: str) -> float | None:
    return _ratio(_cost(record, plan, "plan_seconds"), baseline_seconds(record))


def updating(run: Run, record: Record, plan: str, field: str) -> float | None:
    return _ratio(_cost(record, plan, field), baseline_seconds(record))


def memory(run: Run, record: Record, plan: str, field: str) -> float | None:
    return _ratio(_cost(record, plan, field), record.matrix_bytes)


def growth(run: Run, record: Record, plan: str, seconds_of: Callable[[Record, str], float | None]) -> float | None:
    """For ten times the entries: some generators can only double their size."""
    tenth = run.find(TENTH_OF[record.work], record.matrix)
    ratio = tenth and _ratio(seconds_of(record, plan), seconds_of(tenth, plan))
    return ratio * 10 * tenth.nnz / record.nnz if tenth and ratio else None


def _worse_plan(figure: Callable[..., float | None], **keywords: object) -> Figure:
    def worse(run: Run, record: Record) -> float | None:
        tuned, untuned = (figure(run, record, plan, **keywords) for plan in (TUNED, UNTUNED))
        return None if tuned is None or untuned is None else max(tuned, untuned)

    return worse


@dataclass(frozen=True)
class Limit:
    heading: str
    meaning: str
    at_most: float
    figure: Figure


COST_LIMITS = [
    Limit("Untuned planning", "in cuSPARSE products", 100, partial(planning, plan=UNTUNED)),
    Limit("Tuned planning", "in cuSPARSE products", 500, partial(planning, plan=TUNED)),
    Limit("`set_values`, scaled", "in cuSPARSE products", 5, _worse_plan(updating, field="set_values_seconds")),
    Limit("`set_values`, shifted", "in cuSPARSE products", 5, _worse_plan(updating, field="shifted_values_seconds")),
    Limit("Memory held", "over the matrix's bytes", 1.3, _worse_plan(memory, field="workspace_bytes")),
    Limit("Peak of planning", "over the matrix's bytes", 4, _worse_plan(memory, field="peak_bytes")),
    Limit(
        "Growth of planning",
        "for ten times the entries",
        12,
        _worse_plan(growth, seconds_of=partial(_cost, field="plan_seconds")),
    ),
    Limit("Growth of a product", "for ten times the entries", 12, _worse_plan(growth, seconds_of=Record.seconds)),
]


@dataclass(frozen=True)
class Goal:
    """A geometric mean of speed-ups."""

    title: str
    works: list[Work]
    against_older: float
    against_newest: float
    left_out: tuple[str, ...] = ()


GOALS = [
    Goal("SpMV float64", [SPMV64], 1.6, 1.5),
    Goal("SpMV float32", [SPMV32], 1.35, 1.3),
    Goal("SpMV float64, the eight matrices with all-different values", [SPMV64], 1.3, 1.25, _FEW_VALUES),
    Goal("SpMM float32, 8, 32 and 128 columns", SPMM, 2.4, 1.55),
    *(Goal(work.title, [work], 1.55, 1.55) for work in ODD_WIDTHS),
    *(Goal(work.title, [work], 1.3, 1.3) for work in OTHER_TYPES),
    Goal("SDDMM float32, 32 and 128 columns", SDDMM, 1.3, 1.2),
    Goal("SpMV float64, real matrices", [REAL], 1.25, 1.25),
]


@dataclass(frozen=True)
class Verdict:
    target: str
    text: str
    is_missed: bool = False


def _figures(run: Run, works: list[Work], figure: Figure, left_out: tuple[str, ...] = ()) -> dict[str, float]:
    """By the name of the case."""
    figures = {}
    for record in run.of(*works):
        if record.matrix not in left_out and (value := figure(run, record)) is not None:
            kind = " x ".join(str(each) for each in (record.work.columns, record.work.dtype) if each)
            figures[f"`{record.matrix}`" + f" at {kind}" * (len(works) > 1)] = value
    return figures


def _verdict(target: str, run: Run, text: str, is_met: bool, measured: int, expected: int) -> Verdict:
    """Only a whole run at full size can meet a target."""
    doubts = [f"{measured} of {expected} cases"] * (measured < expected) + [f"size {run.size:g}"] * (run.size != 1)
    word = "**missed**" if not is_met else "open" if doubts else "met"
    return Verdict(target, f"{text}: {', '.join([word, *doubts])}", not is_met)


def _cases_of(works: list[Work]) -> int:
    return sum(_REAL_MATRICES if work == REAL else len(SUITE) for work in works)


def _of_mean(run: Run, goal: Goal) -> Verdict:
    target = f"{goal.title}: geometric mean"
    if not (figures := _figures(run, goal.works, speedup, goal.left_out)):
        return Verdict(target, "not measured")
    at_least = goal.against_newest if Version(run.cusparse) >= _NEWEST else goal.against_older
    mean, expected = statistics.geometric_mean(figures.values()), _cases_of(goal.works) - len(goal.left_out)
    return _verdict(target, run, f"{mean:.2f} for {at_least}", mean >= at_least, len(figures), expected)


def _of_worst(
    target: str, run: Run, works: list[Work], figure: Figure, bound: float, worst_of: Callable[..., str] = max
) -> Verdict:
    if not (figures := _figures(run, works, figure)):
        return Verdict(target, "not measured")
    worst = worst_of(figures, key=figures.get)
    misses = sum(value > bound if worst_of is max else value < bound for value in figures.values())
    text = f"{figures[worst]:.{2 if bound < 100 else 0}f} ({worst}{f', the worst of {misses}' * (misses > 1)})"
    return _verdict(target, run, text, not misses, len(figures), _cases_of(works))


def verdicts(run: Run) -> Iterator[Verdict]:
    yield from (_of_mean(run, goal) for goal in GOALS)
    groups = {"SpMV": [SPMV64, SPMV32], "SpMM": ALL_SPMM, "SDDMM": SDDMM}
    for name, works in groups.items():
        yield _of_worst(f"{name}: none below {LOWEST_SPEEDUP}", run, works, speedup, LOWEST_SPEEDUP, min)
    for name, works in {**groups, "SpMV, real matrices": [REAL]}.items():
        yield _of_worst(f"{name}: `tune=False` at most 1.1 times the tuned time", run, works, untuned_over_tuned, 1.1)
    for limit in COST_LIMITS:
        target = f"{limit.heading}, {limit.meaning}: at most {limit.at_most}"
        yield _of_worst(target, run, groups["SpMV"], limit.figure, limit.at_most)
    failed = sum(bool(record.problems) for record in run.records)
    text = f"**missed** in {failed} of {len(run.records)} cases" if failed else f"met in {len(run.records)} cases"
    yield Verdict("No failure and no wrong result", text, bool(failed))
