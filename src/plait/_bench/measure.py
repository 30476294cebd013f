"""Times contenders on a case: warmed up, taking turns, by the wall clock, with each result checked."""

from __future__ import annotations

import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from plait._bench.contenders import Contender
from plait._bench.workload import Workload
from plait._core.timing import batch_seconds
from plait._errors import InvalidValueError

_WARM_UP_CALLS = 4000


@dataclass(frozen=True)
class Pace:
    warm_up_seconds: float
    batch_seconds: float
    rounds: int


THOROUGH = Pace(0.08, 0.02, rounds=5)  # its warm-up is long enough for `A @ x` to build its plan


@dataclass(kw_only=True)
class Timing(ABC):
    contender: str
    is_plait: bool
    detail: str = ""
    seconds: float | None = None  # None: it did not run, and `detail` says why
    gigabytes_per_second: float | None = None
    speedup: float | None = None
    error: float | None = None  # None beside `correct=False`: a NaN or an infinity where none belongs
    correct: bool | None = None
    plan_seconds: float | None = None
    calls_to_repay: int | None = None

    @property
    @abstractmethod
    def subject(self) -> str:
        """Gives the name of what was timed."""

    @property
    @abstractmethod
    def heading(self) -> str: ...

    def judge(self, deviation: float, is_correct: bool, nbytes: int) -> None:
        assert self.seconds
        self.error, self.correct = deviation if math.isfinite(deviation) else None, is_correct
        self.gigabytes_per_second = nbytes / self.seconds / 1e9


@dataclass
class Result(Timing):
    operation: str
    matrix: str
    rows: int
    columns: int
    nnz: int
    dtype: str

    @property
    def subject(self) -> str:
        return self.matrix

    @property
    def heading(self) -> str:
        return f"{self.matrix}: {self.rows:,} x {self.columns:,}, {self.nnz:,} entries, {self.dtype}"


def measure(
    case: Workload, contenders: Sequence[Contender], pace: Pace = THOROUGH, rehearse: bool = True
) -> list[Result]:
    def judge(result: Timing, found: Any) -> None:
        result.judge(*case.check(found, result.is_plait))

    matrix, contenders = case.matrix, [each for each in contenders if each.enters(case)]
    subject = case.operation, case.name, *matrix._view.shape, matrix.nnz, str(matrix.dtype)
    results = [Result(*subject, contender=each.name, is_plait=each.is_plait) for each in contenders]
    try:
        take_turns(case, contenders, results, judge, rehearse, pace, case.spoil_shared_result)
    except Exception as error:  # a fault on the GPU fails all that follows it, so the first to drop out is the lead
        for result in [each for each in results if each.seconds is None][:2]:
            error.add_note(f"{result.contender}: {result.detail}")
        raise
    return results


def take_turns(
    case: Any,
    contenders: Sequence[Contender],
    results: Sequence[Timing],
    judge: Callable[[Timing, Any], None],
    rehearse: bool,
    pace: Pace = THOROUGH,
    before_check: Callable[[], None] = lambda: None,
) -> None:
    """Fills in `results`. With `rehearse`, the time to plan leaves out what happens once in a process."""
    with ExitStack() as cleanup:
        running: dict[int, tuple[Callable[[], Any], int, list[float]]] = {}

        @contextmanager
        def dropping_out(number: int) -> Iterator[None]:
            try:
                yield
            except Exception as error:  # whatever another library raises, the rest are still worth timing
                running.pop(number, None)
                result = results[number]
                result.seconds, result.detail = None, f"{type(error).__name__}: {error}"
                if result.is_plait and not isinstance(error, InvalidValueError):  # which is how a back end declines
                    result.correct = False

        for number, contender in enumerate(contenders):
            with dropping_out(number):
                call = _prepare(case, contender, results[number], cleanup, rehearse)
                running[number] = call, _warm_up(call, case.place.wait, pace), []
        for _ in range(pace.rounds):
            for number, (call, calls, timings) in [*running.items()]:
                with dropping_out(number):
                    timings.append(batch_seconds(call, case.place.wait, calls))
        for number, (call, _, timings) in [*running.items()]:
            with dropping_out(number):
                before_check()
                found, results[number].seconds = call(), statistics.median(timings)
                judge(results[number], found)
    _compare(results, [result for each, result in zip(contenders, results, strict=True) if each.is_baseline])


def _prepare(case: Any, contender: Contender, result: Timing, cleanup: ExitStack, rehearse: bool) -> Callable[[], Any]:
    if contender.plans and rehearse:
        with ExitStack() as rehearsal:
            contender.prepare(case, rehearsal)
    case.place.wait()
    start = time.perf_counter()
    call, result.detail = contender.prepare(case, cleanup)
    case.place.wait()
    if contender.plans:
        result.plan_seconds = time.perf_counter() - start
    return call


def _warm_up(call: Callable[[], Any], wait: Callable[[], None], pace: Pace) -> int:
    """Warms the call up, and gives the number of calls in a batch."""
    batch_seconds(call, wait, 1)
    calls = total = 0
    seconds = pace.batch_seconds
    while total < _WARM_UP_CALLS and total * seconds < pace.warm_up_seconds:
        calls = 2 * calls or 1
        seconds = batch_seconds(call, wait, calls)
        total += calls
    return math.ceil(pace.batch_seconds / seconds)


def _compare(results: Sequence[Timing], baselines: list[Timing]) -> None:
    baseline = min((each.seconds for each in baselines if each.seconds and each.correct), default=None)
    for result in results:
        if baseline and result.seconds and result.correct:
            result.speedup = baseline / result.seconds
            if result.plan_seconds and result.seconds < baseline:
                result.calls_to_repay = math.ceil(result.plan_seconds / (baseline - result.seconds))


def mean_speedups(results: Iterable[Timing]) -> dict[str, float]:
    """Gives the geometric mean of each contender's speed-ups."""
    speedups: dict[str, list[float]] = {}
    for result in results:
        if result.speedup:
            speedups.setdefault(result.contender, []).append(result.speedup)
    return {contender: statistics.geometric_mean(values) for contender, values in speedups.items()}
