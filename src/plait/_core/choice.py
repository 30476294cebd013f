"""Back ends offer candidates or decline with a reason; this picks one, by rule or by timing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from plait._core.problem import Problem
from plait._errors import InvalidValueError, OutOfMemoryError, PlaitError
from plait._runtime.host.allowance import OutOfTime

Kernel = TypeVar("Kernel")

# A later candidate must win by more than the noise of a short timing.
_CLEAR_WIN = 0.99


@dataclass(frozen=True)
class Candidate(Generic[Kernel]):
    name: str
    build: Callable[[], Kernel]
    last_resort: bool = False  # right, but likely slow here: by rule, every other back end goes first
    unless_asked: str = ""  # why `auto` passes it over


@dataclass(frozen=True)
class Declined:
    reason: str
    name: str = ""  # of the one candidate that is declined; empty for the whole back end


Offers: TypeAlias = Iterable[Candidate[Kernel] | Declined]

_NEEDS_A_GPU = Declined("it runs on a GPU, and the work is on the CPU; move the matrix, or pass device='cuda'")
_NEEDS_THE_HOST = Declined("it runs on the CPU, and the work is on a GPU")


@dataclass(frozen=True)
class Backend(Generic[Kernel]):
    """Each entry of `table` lists the candidates for a problem, first the one that it would take by rule."""

    on_gpu: bool
    table: Mapping[type[Problem], Callable[[Any], Offers[Kernel]]]

    def offers(self, problem: Problem) -> Offers[Kernel]:
        if problem.on_gpu != self.on_gpu:
            return [_NEEDS_A_GPU if self.on_gpu else _NEEDS_THE_HOST]
        entry = self.table.get(type(problem))
        return entry(problem) if entry else [Declined(f"it has no {problem.name}")]


def only(name: str, build: Callable[[Any], Kernel]) -> Callable[[Any], Offers[Kernel]]:
    """Gives the entry of a table whose one candidate is built from the problem."""
    return lambda problem: [Candidate(name, lambda: build(problem))]


@dataclass(frozen=True)
class Choice:
    backend: str
    name: str
    notes: tuple[str, ...]  # what became of each candidate


def check_backend_name(asked: object, backends: Iterable[str]) -> None:
    if asked != "auto" and asked not in [*backends]:
        raise InvalidValueError(f"backend={asked!r} is unknown; choose from auto, {', '.join(backends)}")


def choose(
    problem: Problem,
    backends: Mapping[str, Backend[Kernel]],
    asked: str,
    *,
    seconds_of: Callable[[Kernel], float] | None = None,
    repeatable: bool = False,
) -> tuple[Kernel, Choice]:
    """Gives the first candidate that builds, or with `seconds_of` the fastest.

    `repeatable` forbids passing over one for lack of memory, which would change the bits from run to run.
    """
    notes: list[str] = []
    failure: PlaitError | None = None
    best: tuple[float, Kernel, str, str] | None = None

    def is_settled() -> bool:
        return bool(best) and not seconds_of

    for backend, offer in _offers(problem, backends if asked == "auto" else {asked: backends[asked]}, is_settled):
        label = f"{backend} {offer.name if offer else ''}".rstrip()
        if isinstance(offer, Declined):
            notes.append(f"{label}: declined: {offer.reason}")
            continue
        if offer and offer.unless_asked and asked == "auto":
            notes.append(f"{label}: passed over: {offer.unless_asked}")
            continue
        if not offer or is_settled():
            notes.append(f"{label}: not tried")
            continue
        try:
            kernel = offer.build()
            seconds = seconds_of(kernel) if seconds_of else 0.0
        except OutOfTime:
            if not seconds_of:  # by rule, the next candidate may be far worse
                raise
            notes.append(f"{label}: not compiled yet")
            continue
        except (OutOfMemoryError, RuntimeError) as error:
            if not isinstance(error, PlaitError) or repeatable:
                raise
            # Its traceback would keep the candidate's arrays alive.
            failure = type(error)(str(error))
            notes.append(f"{label}: failed: {error}")
            continue
        notes.append(f"{label}: {seconds * 1e6:.1f} us" if seconds_of else f"{label}: taken by rule")
        if not best or seconds < _CLEAR_WIN * best[0]:
            best = seconds, kernel, backend, offer.name
        del kernel
    if not best:
        kind = type(failure) if failure else InvalidValueError
        advice = "" if asked == "auto" else "\nbackend='auto' takes any back end that can."
        raise kind(f"backend={asked!r} cannot compute {problem}:\n  " + "\n  ".join(notes) + advice)
    return best[1], Choice(best[2], best[3], tuple(notes))


def _offers(
    problem: Problem, backends: Mapping[str, Backend[Kernel]], is_settled: Callable[[], bool]
) -> Iterator[tuple[str, Candidate[Kernel] | Declined | None]]:
    """Gives each back end's offers. None stands for one that was not asked, since asking may load its library."""
    last_resorts = []
    for name, backend in backends.items():
        for offer in [None] if is_settled() else backend.offers(problem):
            if isinstance(offer, Candidate) and offer.last_resort:
                last_resorts.append((name, offer))
            else:
                yield name, offer
    yield from last_resorts
