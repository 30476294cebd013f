"""The memory for a contraction's intermediates: borrowed for one call, or held by a plan."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from plait._core.prepared import closed_plan
from plait._core.stream_order import StreamOrder
from plait._errors import OutOfMemoryError
from plait._problems.step import SCRATCH_ALIGNMENT, rounded_up
from plait._runtime.arrays import StreamFramework
from plait._runtime.places import Place

BYTE = np.dtype(np.uint8)


class Shortage(OutOfMemoryError):
    """A workspace cannot be allocated, and nothing has been written yet. Thinner slices may still fit."""


def allocate(place: Place, nbytes: int, framework: StreamFramework | None = None) -> tuple[int, Any]:
    """Gives an address aligned for any library, and its memory's owner, which the stream's work may outlast.

    A single call passes its operands' `framework`, so that two pools do not compete.
    """
    gpu, doing = place.gpu, "allocating a contraction's workspace"
    assert gpu
    if not nbytes:
        return 0, None
    try:
        if framework and not place.allocator:
            gpu.refuse_capture(place.stream, doing)
            memory, address = framework.empty(gpu, (nbytes,), BYTE, place.stream)
            return address, memory
        with place.allocating(doing) as xp:
            memory = xp.empty(nbytes + SCRATCH_ALIGNMENT * bool(place.allocator), BYTE)  # pools align to it anyway
    except MemoryError as error:
        raise Shortage(str(error if isinstance(error, OutOfMemoryError) else gpu.out_of_memory(doing, error))) from None
    return rounded_up(memory.data.ptr), memory


def with_borrowed(place: Place, framework: StreamFramework | None, nbytes: int, queue: Callable[[int], None]) -> None:
    """Calls `queue` with a workspace's address."""
    address, memory = allocate(place, nbytes, framework)
    try:
        queue(address)
    finally:
        if place.gpu and place.allocator:
            place.gpu.hold_until_done(memory, place.stream)


class HeldWorkspace:
    """A plan holds this workspace. Runs on different streams take turns in it."""

    def __init__(self, place: Place, constants: list[Any]) -> None:
        assert place.gpu
        self._gpu, self._allocator = place.gpu, place.allocator
        self._lock = threading.RLock()
        self._held: dict[str, Any] = {"constants": constants, "captured": []}
        self._address = self.nbytes = 0
        self._is_open, self._usage = True, place.gpu.new_usage()
        self._order = StreamOrder(self, place, self._held, self._usage, exclusive=True)
        self._note_work(place.stream)  # to which the pool will give the constants back

    def hold(self, memory: Any) -> None:
        """Keeps it as the constants are kept. The work that fills it must be done, or on the first stream."""
        with self._lock:
            if not self._is_open:
                raise closed_plan()
            self._held["constants"].append(memory)

    def reserve(self, nbytes: int, stream: int) -> int:
        """Grows the workspace to at least `nbytes`, and gives its address."""
        if nbytes > self.nbytes:
            doing = "a call whose operands are not laid out as planned"
            self._gpu.refuse_capture(stream, doing)
            if self._order.is_captured:
                self._held["captured"].append(self._held.get("memory"))
            else:
                self._usage.free_when_done(self._held.pop("memory", None), wait=True)
                self.nbytes = 0
            self._address, self._held["memory"] = allocate(Place(self._gpu, stream, self._allocator), nbytes)
            self.nbytes = nbytes
            self._note_work(stream)  # the pool may have given it to work that is still queued there
        return self._address

    def run(self, nbytes: int, stream: int, capturing: bool, queue: Callable[[int], None]) -> None:
        with self._lock:
            if not self._is_open:
                raise closed_plan()
            address = self.reserve(nbytes, stream)
            if not (nbytes or self._held["constants"]):
                return queue(0)
            if capturing:
                self._order.keep_for_graph(self)
            self._order.enter(stream, capturing)
            try:
                queue(address)
            finally:
                self._order.leave(stream, capturing)

    def _note_work(self, stream: int) -> None:
        self._order.enter(stream, False)
        self._order.leave(stream, False)

    def close(self) -> None:
        with self._lock, self._gpu.made_current():
            if self._is_open:
                self._is_open = False
                self._order.close(None)
                self._held.clear()
                self.nbytes = 0
                self._gpu.release_pending()
