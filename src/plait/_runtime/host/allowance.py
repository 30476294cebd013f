"""Lets optional work stop before a slow step, such as a compilation, that it has no time for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class OutOfTime(Exception):
    """The next step would take longer than is left. This is no `PlaitError`, so that no fallback hides it."""


@dataclass
class Allowance:
    deadline: float
    lacked: float = 0.0  # the seconds of the latest step that it refused


_current = ContextVar[Allowance | None]("allowance", default=None)


@contextmanager
def allowing(seconds: float) -> Iterator[Allowance]:
    token = _current.set(allowance := Allowance(time.monotonic() + seconds))
    try:
        yield allowance
    finally:
        _current.reset(token)


def require_time(seconds: float) -> None:
    if (allowance := _current.get()) and time.monotonic() + seconds > allowance.deadline:
        allowance.lacked = seconds
        raise OutOfTime
