"""The one-call product: no analysis at first, and a plan by rule once enough calls have gone by to repay it."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plait._errors import PlaitError
from plait._planning.options import DEFAULTS, Options
from plait._runtime.places import Place
from plait._sparse.dense_result.call import Call, with_scale
from plait._sparse.dense_result.problem import Form
from plait._sparse.dense_result.product import Product
from plait._sparse.dense_result.shortcut import Shortcut, shortcut_for
from plait._sparse.view import View

# A rough model of an H100; being off by a factor only moves the call at which the plan is built.
_BYTES_A_SECOND = 2e12
_SHORTEST_SECONDS = 3e-6
_BUILD_SECONDS = 1e-3
# For a plain and a transposed product: the plan's cost and its saving a call, in products, and the peak
# memory of building it, in matrices.
_BUILD_PRODUCTS = (20, 70)
_SAVED_PRODUCTS = (0.3, 1.0)
_PEAK_MATRICES = (2, 5)
# Following new values costs about this many calls' savings.
_CALLS_TO_REPAY_NEW_VALUES = 10
# Each width and layout of x is a kind of its own, and each kind may hold a copy of the values.
_FEWEST_KINDS, _MOST_KINDS = 4, 12
_MOST_MATRICES_KEPT = 3  # beyond the fewest kinds


class _Loop:
    """The calls of one kind on one matrix."""

    def __init__(self, first: Product, calls_to_repay: float) -> None:
        self.first = self.current = first
        self.calls = 0
        self.calls_to_repay = self.plan_at = calls_to_repay


class AutomaticProducts:
    """What a matrix and its views remember between calls."""

    def __init__(self) -> None:
        self._loops: dict[tuple[Any, ...], _Loop] = {}
        self._shortcuts: dict[tuple[Any, ...], tuple[_Loop, Shortcut]] = {}

    def repeat(self, view: View, x: Any) -> Any:
        """`view @ x` if a call of its kind has left a shortcut, and otherwise None."""
        if known := self._shortcuts.get(_shortcut_key(view, x)):
            loop, shortcut = known
            if (
                loop.calls < loop.plan_at
                and (result := shortcut(loop.current, x, None, view.scale, 0, None)) is not None
            ):
                loop.calls += 1
                return result
        return None

    def run(self, call: Call, options: Options) -> Any:
        view, place, form = call.view, call.place(options), call.form(planned=False)
        capturing = bool(place.gpu and place.gpu.is_capturing(place.stream))
        if capturing:  # nothing may be allocated, and the graph needs a product that the matrix keeps
            place = replace(place, allocator=None)

        key = (
            view.transposed,
            view.conjugated,
            view.parts,
            call.solves,
            form,
            call.device,
            options.backend,
            options.deterministic,
        )
        loop = None if place.allocator else self._loops.get(key)
        if loop is None:
            with view.storage.lock:
                can_gain = place.gpu and not (call.solves or options.deterministic or call.live)
                loop = _Loop(call.prepare(place, form, options), _calls_to_repay(view) if can_gain else math.inf)
                if not place.allocator:
                    loop = self._remember(key, loop, view.storage.nbytes)
        loop.calls += 1
        if loop.calls >= loop.plan_at and not capturing:
            self._plan(loop, call, place, form, options)
        # A graph would pin the plan, and the user has no way to close it.
        product = loop.first if capturing else loop.current
        result = product.run(call.x, call.y, with_scale(call.alpha, view.scale, call.solves), call.beta, place.stream)
        if options is DEFAULTS and len(call.x.shape) == 1 and call.may_take_shortcut:
            self._leave_shortcut(view, call, loop)
        return result

    def _remember(self, key: tuple[Any, ...], loop: _Loop, matrix_bytes: int) -> _Loop:
        loop = self._loops.setdefault(key, loop)
        latest_first = [(old, kept) for old, kept in reversed(self._loops.items()) if not kept.first.captured]
        held = 0
        for count, (old, kept) in enumerate(latest_first, 1):
            held += sum(each.workspace_bytes for each in {kept.first, kept.current})
            if count > (_MOST_KINDS if held <= _MOST_MATRICES_KEPT * matrix_bytes else _FEWEST_KINDS):
                del self._loops[old]
                self._shortcuts = {}
        return loop

    def _leave_shortcut(self, view: View, call: Call, loop: _Loop) -> None:
        if (key := _shortcut_key(view, call.x.source)) not in self._shortcuts:
            self._shortcuts[key] = loop, shortcut_for(loop.first, call.x)

    def _plan(self, loop: _Loop, call: Call, place: Place, form: Form, options: Options) -> None:
        assert place.gpu
        view = call.view
        with view.storage.lock, suppress(PlaitError):  # the first product still works
            if loop.calls < loop.plan_at:  # another thread was quicker
                return
            loop.plan_at = 2 * loop.calls  # when to try again
            if place.gpu.free_bytes() > _PEAK_MATRICES[view.transposed] * view.storage.nbytes:
                planned = call.prepare(place, form, options, planned=True)
                if planned.kernel.description != loop.first.kernel.description:  # or it would only double the memory
                    loop.current = planned
                loop.plan_at = math.inf

    def before_new_values(self, *, in_place: bool = False) -> None:
        """Drops the plans that ran too seldom on the old values to be worth updating, or cannot follow `in_place`."""
        for loop in [*self._loops.values()]:
            cannot_follow = in_place and not loop.current.can_refresh
            if loop.current is loop.first or loop.calls < _CALLS_TO_REPAY_NEW_VALUES or cannot_follow:
                loop.current, loop.plan_at = loop.first, loop.calls_to_repay
            loop.calls = 0

    def forget(self) -> None:
        self._loops, self._shortcuts = {}, {}


def _shortcut_key(view: View, x: Any) -> tuple[Any, ...]:
    return view.transposed, view.conjugated, view.parts, view.dtype, type(x), getattr(x, "dtype", None)


def _calls_to_repay(view: View) -> float:
    seconds = max(view.storage.nbytes / _BYTES_A_SECOND, _SHORTEST_SECONDS)
    cost = _BUILD_SECONDS + _BUILD_PRODUCTS[view.transposed] * seconds
    return cost / (_SAVED_PRODUCTS[view.transposed] * seconds)
