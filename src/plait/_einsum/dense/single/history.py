"""When calls have repaid a better route: first another outline, then a route of their own, and then a tuned one.

Times are estimated from the sizes, since a call on a GPU returns before its work is done.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from plait._core.cost_model import CALL_SECONDS
from plait._einsum.dense.contraction import Route
from plait._einsum.dense.gpu.routes import DirectRoute
from plait._einsum.dense.gpu.tuning import tuning_seconds
from plait._einsum.dense.single.gpu_outline import GpuOutline
from plait._einsum.dense.single.outline import Outline
from plait._einsum.dense.single.preparation import Preparation
from plait._einsum.dense.single.shapes import numbers_of
from plait._errors import PlaitError
from plait._runtime.devices import CPU
from plait._runtime.host.allowance import OutOfTime, allowing

_SECONDS_AN_OPERAND = 7e-4  # of preparing a route or an outline, beside the search for an order
_MOST_OUTLINES = 6
# The work between two outlines, in the time of making one. It doubles whenever the new one has no new order.
_LEAST_WORK, _MOST_WORK = 4, 64
_CALLS_AFTER_CAPTURE = 16
_MOST_UNDERESTIMATE = 4  # of a call's time. Any more on the clock is taken to be other work.


class Expression:
    """This holds what calls share if they differ only in their extents and strides."""

    def __init__(self) -> None:
        self.outlines: list[Outline] = []  # the latest first. Threads share it, so it is replaced and never changed.
        self.unspent_seconds = 0.0  # that its calls have taken, less what improving them has
        self.preparing_seconds = 0.0
        self.lock = threading.RLock()  # held while one of its histories changes its route
        self._work_seconds, self._work_between_outlines = 0.0, _LEAST_WORK

    def outlined(self, kinds: Sequence[Any]) -> History | None:
        """Starts the history of a new signature on the outline that suits it best, or gives None if none does."""
        if not (best := self._best_for(kinds)):
            return None
        seconds, outline, sizes = best
        self._work_seconds += seconds
        if not (route := outline.route_for(sizes)):
            return None
        if seconds < outline.host_seconds:
            seconds = outline.host_seconds
        return History(self, route, seconds, self.preparing_seconds // (outline.saved_share * seconds))

    def start(self, call: Preparation, kinds: Sequence[Any]) -> History:
        """Starts the history of a signature that no outline suits."""
        is_first, own_route = not self.outlines, call.route() if call.request.device == CPU else None
        if outline := None if self._best_for(kinds) else call.outline(kinds, own_route):
            self._add(outline, numbers_of(kinds))
            self.preparing_seconds = call.search_seconds + _SECONDS_AN_OPERAND * len(call.request.dtypes)
        if own_route or not outline or not (history := self.outlined(kinds)):
            history = History(self, own_route or call.route(), 0.0, math.inf)
            history.note_prepared()
        elif is_first:  # most expressions keep their extents, so the first need not repay its route
            assert isinstance(outline, GpuOutline)
            if outline.is_poor:
                history.prepare(call)
            else:
                history.review_after(0 if history.seconds > 2 * outline.host_seconds else 1)
        return history

    def _best_for(self, kinds: Sequence[Any]) -> tuple[float, Outline, list[int]] | None:
        """Gives the quickest outline that fits, with its time and the sizes, unless the work has repaid another."""
        numbers, best, is_near = numbers_of(kinds) if self.outlines else [], None, False
        for outline in self.outlines:
            if sizes := outline.shapes.sizes_for(numbers):
                seconds = outline.seconds(sizes)
                if not best or seconds < best[0]:
                    best = seconds, outline, sizes
                is_due = self._work_seconds + seconds > self._work_between_outlines * self.preparing_seconds
                is_near = is_near or not is_due or outline.is_near(sizes)
                if len(outline.path) < 2:  # there is no other order
                    break
        return best if is_near else None

    def _add(self, new: Outline, numbers: list[int]) -> None:
        others = [each for each in self.outlines if each.path != new.path or not each.shapes.sizes_for(numbers)]
        if len(others) < len(self.outlines):
            self._work_between_outlines = min(2 * self._work_between_outlines, _MOST_WORK)
        elif len(new.path) < 2:
            self._work_between_outlines = _MOST_WORK
        self.outlines, self._work_seconds = [new, *others[: _MOST_OUTLINES - 1]], 0.0


class History:
    """A history holds the route of the calls with one signature, and counts them down to the next review."""

    __slots__ = ("_calls", "_expression", "_since", "calls_to_review", "is_prepared", "route", "seconds")

    def __init__(self, expression: Expression, route: Route, seconds: float, calls: float) -> None:
        """`seconds` is the time of one call."""
        self._expression, self.route, self.seconds, self.is_prepared = expression, route, seconds, False
        self._calls = self.calls_to_review = calls
        self._since = math.inf

    def review_after(self, calls: float) -> None:
        self._calls = self.calls_to_review = calls
        self._since = time.monotonic()

    def note_prepared(self) -> None:
        self.is_prepared, route = True, self.route
        slices = route.slices if isinstance(route, DirectRoute) else None
        if not slices or route.request.deterministic or route.request.devices or route.request.network.is_empty:
            return self.review_after(math.inf)
        self.seconds = max(sum(slices.least_seconds) * slices.sliced_schedule.slicing.count, CALL_SECONDS)
        return self.review_after(tuning_seconds(slices.least_seconds) // self.seconds + 1)

    def prepare(self, call: Preparation) -> None:
        """Gives the calls a route of their own, however long that takes."""
        with self._expression.lock:
            self.route = call.route(beside_capture=call.is_captured)
            self.note_prepared()

    def review(self, call: Preparation) -> None:
        """Improves the route, unless another thread is at it or has just done so."""
        if self._expression.lock.acquire(blocking=False):
            try:
                if self.calls_to_review <= 0:
                    self._improve(call)
            finally:
                self._expression.lock.release()

    def _improve(self, call: Preparation) -> None:
        """Takes the next better route, as far as the time of the expression's calls pays for its kernels."""
        expression, start, calls = self._expression, time.monotonic(), self._calls
        seconds = min(max((start - self._since) / max(calls, 1), self.seconds), _MOST_UNDERESTIMATE * self.seconds)
        expression.unspent_seconds += calls * seconds
        if call.is_captured:
            self.review_after(_CALLS_AFTER_CAPTURE)
            return
        self.review_after(2 * calls + 1)  # should this fail, and so that other threads go on meanwhile
        route = None
        # After an error, the route that it has still works.
        with allowing(expression.unspent_seconds) as allowance, suppress(OutOfTime, PlaitError):
            route = call.tuned_route() if self.is_prepared else call.route()
        taken = time.monotonic() - start
        expression.unspent_seconds -= taken
        if route and not route.is_provisional:
            self.route = route
            if self.is_prepared:
                self.review_after(math.inf)
            else:
                self.note_prepared()
        if allowance.lacked:
            self.review_after(max(allowance.lacked + taken - expression.unspent_seconds, taken) // seconds + 1)
