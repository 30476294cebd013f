"""The option `progress=`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from plait._errors import InvalidTypeError

Progress: TypeAlias = bool | Callable[[str, int, int], object]


def check_progress(progress: Any) -> None:
    if not callable(progress) and not isinstance(progress, bool | None):
        raise InvalidTypeError(f"progress={progress!r} is neither True, False nor a function of (task, done, total)")


@contextmanager
def reporting(progress: Progress, task: str) -> Iterator[Callable[[int, int], object]]:
    """Gives a function that reports progress, and takes how much is done and the total."""
    if callable(progress):
        yield partial(progress, task)
    elif not progress:
        yield lambda done, total: None
    else:
        from rich.console import Console
        from rich.progress import Progress as Bars

        with Bars(console=Console(stderr=True)) as bars:
            bar = bars.add_task(task, total=None)
            yield lambda done, total: bars.update(bar, completed=done, total=total)
