"""Lets optional work stop before a slow step, such as a compilation, that it has no time for."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """The next step would take `seconds`, which is more than is left. It is no `PlaitError`, so that none hides it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@contextmanager
def allowing(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def require_time(seconds: float) -> None:
    if time.monotonic() + seconds > _deadline.get():
        raise OutOfTime(seconds)
