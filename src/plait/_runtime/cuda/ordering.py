"""Keeps work that shares GPU memory in order across streams, and keeps that memory alive until the work is done.

A stream is its raw handle. Any but the default one, 0, may be destroyed by its owner at any time, so work on it
is marked with an event at once and the handle is never used later.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

from plait._runtime.cuda.driver import Context, beside_captures, check

_NO_TIMING = int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_EXTERNAL = 1  # in a capture: make a graph node that records, or waits for, the event itself at each replay
_MOST_IDLE_MARKS = 64


class Event:
    """An event marks a point in a stream. One that was never recorded counts as passed."""

    __slots__ = ("handle",)

    def __init__(self) -> None:
        self.handle = check(cuda.cuEventCreate(_NO_TIMING))

    def __del__(self, destroy: Any = cuda.cuEventDestroy, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "handle"):
            destroy(self.handle)

    def record(self, stream: int, capturing: bool = False) -> None:
        result = cuda.cuEventRecordWithFlags(self.handle, stream, _EXTERNAL if capturing else 0)
        if result[0]:
            check(result)

    def hold_back(self, stream: int, capturing: bool = False) -> None:
        """Makes later work on `stream` wait for the mark. The host does not wait."""
        result = cuda.cuStreamWaitEvent(stream, self.handle, _EXTERNAL if capturing else 0)
        if result[0]:
            check(result)

    def passed(self) -> bool:
        return bool(cuda.cuEventQuery(self.handle)[0] != cuda.CUresult.CUDA_ERROR_NOT_READY)


def _default_stream_is_barred() -> bool:
    """Says whether touching the default stream would break a blocking stream's capture. This query is safe."""
    return bool(cuda.cuStreamIsCapturing(0)[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)


class Usage:
    """This tracks which streams have work on some arrays. Its owner's lock guards it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.default_stream_used = False
        self.marks: dict[int, Event] = {}  # after the latest work on each other stream
        self.graphs = 0  # captured products that read the arrays, and may be replayed on any stream
        self._last_write: Event | None = None
        self._other_streams_used = False

    def enter(self, stream: int) -> None:
        """Makes `stream` wait for the last write. Call it before queueing work that reads the arrays."""
        if not stream:
            if not self.default_stream_used and self._last_write:
                self._last_write.hold_back(stream)
            self.default_stream_used = True
        elif earlier := self.marks.get(stream, self._last_write):
            earlier.hold_back(stream)  # the handle may belong to a new stream by now

    def leave(self, stream: int) -> None:
        """Marks the end of the work that `enter` announced. Call it after queueing that work."""
        if stream:
            mark = self.marks.get(stream) or self._new_mark(stream)
            mark.record(stream)

    def enter_graph(self) -> None:
        """Counts a graph that reads the arrays. Call it instead of `enter` and `leave` at the work's first capture."""
        if self._last_write:
            with beside_captures():
                check(cuda.cuEventSynchronize(self._last_write.handle))
        self.graphs += 1

    def count_as_graph(self, owner: object) -> None:
        """Does `enter_graph` for work that reads the arrays on any stream, for as long as `owner` lives."""
        self.enter_graph()
        weakref.finalize(owner, self._forget_graph).atexit = False

    def _forget_graph(self) -> None:
        self.graphs -= 1

    def enter_to_write(self, stream: int) -> None:
        """Makes `stream` wait for all work on the arrays. Call it before queueing work that overwrites them."""
        if self.graphs:
            check(cuda.cuCtxSynchronize())
        self.enter(stream)
        for mark in self.marks.values():
            mark.hold_back(stream)
        if stream and self.default_stream_used:
            mark = Event()
            mark.record(0)
            mark.hold_back(stream)

    def leave_written(self, stream: int) -> None:
        self._last_write = Event()
        self._last_write.record(stream)
        self.default_stream_used = not stream
        self.marks = {}
        self.leave(stream)
        if self.graphs:
            check(cuda.cuStreamSynchronize(stream))

    def follow_default_stream(self) -> None:
        """Makes up for a `leave_written(0)` that was left out. Other streams will wait for all that is queued there."""
        self.default_stream_used = True
        with self.context.made_current():
            if not _default_stream_is_barred():
                self.leave_written(0)

    def share(self) -> None:
        """Notes that the arrays have got another owner, whose streams this one does not see."""
        self._other_streams_used = True

    def free_when_done(self, held: object, *, wait: bool = False) -> None:
        """Keeps `held` alive until the work queued so far is done. Later calls into plait let go of it."""
        fence = Fence(self)
        if not fence.passed(wait):
            pending_frees.append((fence, held))

    def free_after(self, owner: object, held: object, pooled: bool) -> Callable[[], object]:
        """Calls `free_when_done` once `owner` is gone. Gives a function that cancels that.

        `__del__` would not do: in a reference cycle, the events and the memory may be finalised before their owner.
        `pooled` memory is reused in stream order, which is enough if only the default stream ever used it.
        """

        def free_when_done() -> None:
            if not pooled or self._other_streams_used:
                self.free_when_done(held)

        finalizer = weakref.finalize(owner, free_when_done)
        finalizer.atexit = False
        return finalizer.detach

    def _new_mark(self, stream: int) -> Event:
        self._other_streams_used = True
        if len(self.marks) >= _MOST_IDLE_MARKS:
            with beside_captures():
                self.marks = {handle: mark for handle, mark in self.marks.items() if not mark.passed()}
        mark = self.marks[stream] = Event()
        return mark


class Fence:
    """A fence ends all work queued so far on some arrays. It is safe in finalisers: no lock, and no broken capture."""

    def __init__(self, usage: Usage) -> None:
        self._context = usage.context
        self._marks = [*usage.marks.values()]
        self._default_stream_unmarked = usage.default_stream_used

    def passed(self, wait: bool = False) -> bool:
        with self._context.made_current(), beside_captures():
            if self._default_stream_unmarked:
                if _default_stream_is_barred():
                    return False
                if cuda.cuStreamQuery(0)[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
                    self._marks.append(Event())
                    self._marks[-1].record(0)
                self._default_stream_unmarked = False
            if wait:
                for mark in self._marks:
                    check(cuda.cuEventSynchronize(mark.handle))
            return all(mark.passed() for mark in self._marks)


pending_frees: deque[tuple[Fence, object]] = deque()


def release_pending(wait: bool = False) -> None:
    if not pending_frees:
        return
    with beside_captures():  # memory from a user's allocator may go straight back to the driver
        for _ in range(len(pending_frees)):
            _release_oldest(wait)


def _release_oldest(wait: bool) -> None:
    try:
        entry = pending_frees.popleft()
    except IndexError:  # another thread was quicker
        return
    if not entry[0].passed(wait):
        pending_frees.append(entry)
