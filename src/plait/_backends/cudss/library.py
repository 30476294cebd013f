"""The copy of cuDSS that the toolchain chose, behind nvmath's `DirectSolver`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from plait._errors import DeviceError, PlaitError
from plait._runtime.cuda.bindings import nvmath_bindings


@dataclass(frozen=True)
class Library:
    api: Any
    solver_class: Any
    title: str
    # cuDSS is not thread-safe. A collection may free a solver on a thread that is within a call.
    lock: threading.RLock = field(default_factory=threading.RLock)

    @contextmanager
    def calling(self) -> Iterator[Any]:
        with self.lock:
            try:
                yield self.api
            except self.api.cuDSSError as error:
                if error.status == self.api.Status.ALLOC_FAILED:
                    raise MemoryError(f"{self.title} has no room for the factors") from None
                raise DeviceError(f"{self.title} reports {error}") from None


@cache
def open_library(architecture: int) -> Library | str:
    """Gives cuDSS for such a GPU, or the reason why there is none."""
    try:
        api, loaded = nvmath_bindings("cudss", architecture, lambda api: api.get_property(0))
        from nvmath.sparse.advanced import DirectSolver
    except (PlaitError, ImportError) as error:
        return str(error)
    return Library(api, DirectSolver, f"cuDSS {loaded.version}")
