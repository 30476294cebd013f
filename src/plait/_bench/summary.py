"""The few lines on which `plait bench` ends: how plait did against each peer, and whether all results were right."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

from plait._bench.contenders import VALUES_ONLY

_Times: TypeAlias = dict[str, float]  # the seconds that each subject took


class Outcome(Protocol):
    contender: str
    is_plait: bool
    seconds: float | None
    correct: bool | None

    @property
    def subject(self) -> str: ...


def subjects(results: Sequence[Outcome]) -> str:
    first, *others = dict.fromkeys(result.subject for result in results)
    return f"{1 + len(others)} matrices" if others else first


def speeds(results: Sequence[Outcome], plain_call: str) -> list[str]:
    """Compares two of plait's rows with each other library: the fastest row, and that of a call with no options.

    A library counts with the fastest of its rows on each subject. plait gets no such choice, since a user has none.
    """
    right = [each for each in results if each.correct is not False and each.contender != VALUES_ONLY.name]
    ours = _best_times((each.contender, each) for each in right if each.is_plait)
    peers = _best_times((re.split("[ ,]", each.contender)[0], each) for each in right if not each.is_plait)
    ranking = sorted(ours, key=lambda name: (-len(ours[name]), statistics.geometric_mean(ours[name].values())))
    lines = [_comparison(name, ours[name], peers) for name in ranking if name in (ranking[0], plain_call)]
    return [line for line in lines if line] or ["no comparison, which needs a right result from both plait and a peer"]


def _best_times(named: Iterable[tuple[str, Outcome]]) -> dict[str, _Times]:
    best: dict[str, _Times] = {}
    for name, result in named:
        if result.seconds:
            times = best.setdefault(name, {})
            times[result.subject] = min(result.seconds, times.get(result.subject, result.seconds))
    return best


def _comparison(name: str, ours: _Times, peers: dict[str, _Times]) -> str:
    speedups = {
        peer: [theirs[subject] / ours[subject] for subject in shared]
        for peer, theirs in peers.items()
        if (shared := ours.keys() & theirs.keys())
    }
    if not speedups:
        return ""
    means = ", ".join(f"{statistics.geometric_mean(each):.2f}x {peer}" for peer, each in speedups.items())
    worst = f" on average; {min(map(min, speedups.values())):.2f}x at worst" if len(ours) > 1 else ""
    return f"{name}: {means}{worst}"


def checks(results: Sequence[Outcome]) -> str:
    wrong = [each.contender for each in results if each.correct is False]
    absent = sum(each.seconds is None and each.correct is not False for each in results)
    checked = len(results) - absent
    if wrong:
        verdict = f"{len(wrong)} of {checked} WRONG or failed, from {'; '.join(dict.fromkeys(wrong))}"
    else:
        verdict = f"all {checked} right" if checked else "none to check"
    return verdict + f"; {absent} gave none, for the reasons above" * bool(absent)
