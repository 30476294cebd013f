"""The copy of cuTENSOR that the toolchain chose, with one handle for each GPU."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from plait._errors import DeviceError, PlaitError
from plait._runtime.cuda.bindings import binary_of, nvmath_bindings

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

IDENTITY, ADD, CONJUGATE = 1, 3, 9
_DEFAULT_ALGORITHM, _NO_JIT, _DEFAULT_WORKSPACE, _REQUIRED_WORKSPACE = -1, 0, 2, 0


@dataclass(frozen=True)
class Library:
    api: Any
    title: str
    binary: ctypes.CDLL
    handle: int
    lock: threading.Lock = field(default_factory=threading.Lock)  # neither planning nor contracting is thread-safe

    def precision(self, is_double: bool) -> int:
        """Gives cuTENSOR's compute descriptor, which is an exported variable and not an enumeration."""
        name = "CUTENSOR_COMPUTE_DESC_64F" if is_double else "CUTENSOR_COMPUTE_DESC_32F"
        return ctypes.c_void_p.in_dll(self.binary, name).value or 0

    def plan(self, operation: int, room: float = math.inf) -> tuple[int, int]:
        """Gives a plan for the operation, and the workspace that it needs. Some plans ignore `room`."""
        api, handle, needed = self.api, self.handle, ctypes.c_uint64()
        preference = api.create_plan_preference(handle, _DEFAULT_ALGORITHM, _NO_JIT)
        try:
            wanted = api.estimate_workspace_size(handle, operation, preference, _DEFAULT_WORKSPACE)
            plan = api.create_plan(handle, operation, preference, min(wanted, room))
        finally:
            api.destroy_plan_preference(preference)
        api.plan_get_attribute(handle, plan, _REQUIRED_WORKSPACE, ctypes.addressof(needed), ctypes.sizeof(needed))
        return plan, needed.value

    @contextmanager
    def calling(self) -> Iterator[Any]:
        with self.lock:
            try:
                yield self.api
            except self.api.cuTENSORError as error:
                raise DeviceError(f"{self.title} reports {error}") from None


@cache
def open_library(gpu: Gpu) -> Library | str:
    """Gives cuTENSOR with a handle for this GPU, or the reason why there is none."""
    try:
        api, loaded = nvmath_bindings("cutensor", gpu.architecture, lambda api: api.get_version())
    except PlaitError as error:
        return str(error)
    title = f"cuTENSOR {loaded.version}"
    try:
        return Library(api, title, binary_of(loaded), api.create())
    except api.cuTENSORError as error:
        return f"{title} does not start on this GPU: {error}"
