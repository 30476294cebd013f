"""How many threads a product may use. None of the libraries whose limits it obeys is imported for this."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from plait._runtime.host.control_groups import core_quota
from plait._runtime.host.launcher import number_in, ranks_on_host

_THREAD_VARIABLES = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")

_set_by_threadpoolctl = math.inf


def thread_count() -> int:
    _meet_threadpoolctl()
    return int(min(_allowed(), _set_by_threadpoolctl))


def _allowed() -> int:
    asked = next(filter(None, map(number_in, _THREAD_VARIABLES)), 0) or _share_of_a_rank()
    return max(int(min(asked, _cores(), core_quota(), _set_by_numba())), 1)


def _cores(process: int = 0) -> int:
    return len(os.sched_getaffinity(process)) if sys.platform == "linux" else os.cpu_count() or 1


@cache
def _share_of_a_rank() -> float:
    if (ranks := ranks_on_host()[0]) < 2:
        return math.inf
    cores = _cores()
    with suppress(OSError):  # a launcher that has bound its ranks still has all their cores
        cores = max(cores, _cores(os.getppid()))
    return min(cores, core_quota()) // ranks


def _set_by_numba() -> float:
    """Gives Numba's limit if its threads run, as they do after `set_num_threads`. Asking sooner would start them."""
    parallel: Any = sys.modules.get("numba.np.ufunc.parallel")
    return parallel.get_num_threads() if getattr(parallel, "_is_initialized", False) else math.inf


def _meet_threadpoolctl() -> None:
    if hasattr(threadpoolctl := sys.modules.get("threadpoolctl"), "register"):
        _register(threadpoolctl)


@cache
def _register(threadpoolctl: Any) -> None:
    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "plait"
        filename_prefixes = ("_sparsetools",)  # it finds pools by a shared library, and this one of SciPy's is loaded

        def get_num_threads(self) -> int:
            return thread_count()

        def set_num_threads(self, count: int) -> None:
            global _set_by_threadpoolctl
            _set_by_threadpoolctl = max(count, 1) if count < _allowed() else math.inf

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


_meet_threadpoolctl()
