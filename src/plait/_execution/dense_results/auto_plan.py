"""When a loop of single calls has repaid a better kernel, and which that is."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from plait._backends.threads.code import why_no_numba
from plait._backends.threads.payoff import Work, start_is_repaid
from plait._backends.threads.products import instance_for
from plait._backends.threads.solve import solve_instance
from plait._core.cost_model import FIRST_PRODUCT_SHARE, SHORTEST_KERNEL_SECONDS
from plait._execution.dense_results.product import HostProduct, Product
from plait._matrix.derived.selection import keeps_transpose
from plait._matrix.view import View
from plait._problems.dense_results import SolveProblem
from plait._problems.layouts import shape_of
from plait._runtime.memory import available_host_bytes
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.dense_results.call import DenseResultCall

# A rough model of a GPU; being off by a factor only moves the call at which the plan is built.
_BUILD_SECONDS = 1e-3
# For a plain and a transposed product: the plan's cost and its saving a call, in products, and the peak
# memory of building it, in matrices.
_BUILD_PRODUCTS = (20, 70)
_SAVED_PRODUCTS = (0.3, 1.0)
_PEAK_MATRICES = (2, 5)
_MOST_MATRICES_HELD = 4  # by a layout that nobody asked for
# Following new values costs about this many calls' savings.
_CALLS_TO_REPAY_NEW_VALUES = 10

# On the host: the time to prepare a second product, and for each entry to copy a view's parts and to transpose.
_PREPARING_SECONDS, _PARTS_SECONDS, _TRANSPOSING_SECONDS = 1e-3, 1e-8, 5e-8
_CALLS_BETWEEN_REVIEWS = 16  # with a vector, which otherwise are fast calls


class CallHistory:
    """A history counts the calls of one kind on one matrix. This base keeps its first product."""

    def __init__(self, first: Product) -> None:
        self.first = self.current = first
        self.calls = self.general_calls = 0
        self.review_at = math.inf  # from that call on, none is a fast call

    def wants_review(self, call: DenseResultCall) -> bool:
        return self.calls >= self.review_at

    def may_skip_reviews(self, call: DenseResultCall) -> bool:
        """Says whether it is enough to count the calls like this one, so that they may be fast calls."""
        return True

    def review(self, call: DenseResultCall, place: Place) -> None:
        """May replace `current`. Call with the storage's lock held."""

    def before_new_values(self, in_place: bool) -> None:
        """Drops a product that ran too seldom on the old values to be worth updating, or cannot follow `in_place`."""


class _GpuHistory(CallHistory):
    """A loop on a GPU moves on to a plan."""

    def __init__(self, first: Product, view: View) -> None:
        super().__init__(first)
        assert first.gpu
        seconds = max(view.storage.nbytes / (FIRST_PRODUCT_SHARE * first.gpu.bytes_a_second), SHORTEST_KERNEL_SECONDS)
        cost = _BUILD_SECONDS + _BUILD_PRODUCTS[view.transposed] * seconds
        self._calls_to_repay = self.review_at = cost / (_SAVED_PRODUCTS[view.transposed] * seconds)

    def review(self, call: DenseResultCall, place: Place) -> None:
        assert place.gpu
        self.review_at = 2 * self.calls  # when to try again
        free_bytes, nbytes = place.gpu.free_bytes(), call.view.storage.nbytes
        if free_bytes > _PEAK_MATRICES[call.view.transposed] * nbytes:
            first, room = self.first.choice, min(_MOST_MATRICES_HELD * nbytes, free_bytes / 2)
            planned = call.product(place, self.first.layouts, call.options, planned=True, room=room)
            is_another = (planned.choice.backend, planned.choice.name) != (first.backend, first.name)
            if is_another or planned.kernel.is_refined:  # or it would only double the memory
                self.current = planned
            self.review_at = math.inf

    def before_new_values(self, in_place: bool) -> None:
        cannot_follow = in_place and not self.current.can_refresh
        if self.current is self.first or self.calls < _CALLS_TO_REPAY_NEW_VALUES or cannot_follow:
            self.current, self.review_at = self.first, self._calls_to_repay
        self.calls = 0


class _Missed:
    seconds = 0.0  # that the threads would have saved


class _HostHistory(CallHistory):
    """A loop on the host moves on to the threads. Its calls may have any width."""

    def __init__(self, first: HostProduct, call: DenseResultCall) -> None:
        super().__init__(first)
        view, pattern, changes_externally = call.view, first.parts.pattern, call.view.storage.changes_externally
        self._work_of = partial(Work.of_product, pattern, through_order=view.transposed and changes_externally)
        self._vector = self._work_of(1)
        dtypes = pattern.indices.dtype, first.parts.values.dtype, call.dtype
        self._instance = instance_for(*dtypes, view.transposed and changes_externally)
        self._copies_values = view.transposed or bool(first.workspace_bytes)
        self._transposes = view.transposed and not keeps_transpose(pattern)
        self._cost = pattern.nnz * (_PARTS_SECONDS * bool(view.parts) + _TRANSPOSING_SECONDS * self._transposes)
        self._cost += _PREPARING_SECONDS
        # In training, each step may make a new matrix on the same pattern.
        self._missed = (
            pattern.derive(Place(), ("missed", view.transposed), _Missed, True) if changes_externally else _Missed()
        )
        self._reviewed, self._missed_by_this_matrix = 0, 0.0
        self.review_at = 1 if self._vector.is_worth_sharing else math.inf

    def wants_review(self, call: DenseResultCall) -> bool:
        return self.current is self.first and (self.calls >= self.review_at or len(call.x.shape) == 2)

    def may_skip_reviews(self, call: DenseResultCall) -> bool:
        return len(call.x.shape) == 1 or not self._work_of(call.x.shape[1]).saved_seconds()

    def review(self, call: DenseResultCall, place: Place) -> None:
        missed = self._work_of(shape_of(call.x)[1]).saved_seconds()
        if self._vector.is_worth_sharing:
            missed += max(self.calls - self._reviewed - 1, 0) * self._vector.saved_seconds()
            self._reviewed, self.review_at = self.calls, self.calls + _CALLS_BETWEEN_REVIEWS
        self._missed.seconds += missed
        self._missed_by_this_matrix += missed
        if not missed or not start_is_repaid((self._instance,), missed) or self._missed.seconds < self._cost:
            return
        if self._missed_by_this_matrix < _PREPARING_SECONDS:  # which the pattern's other matrices do not share
            return
        if self._transposes and available_host_bytes() < _PEAK_MATRICES[True] * call.view.storage.nbytes:
            return
        self._cost *= 2  # should this fail, or new values undo it
        self.current = call.product(place, self.first.layouts, call.options._replace(backend="threads"))
        self.review_at = math.inf

    def before_new_values(self, in_place: bool) -> None:
        if not self._copies_values:
            return
        if self.current is self.first or self.calls < _CALLS_TO_REPAY_NEW_VALUES:
            self.current, self._missed.seconds = self.first, 0.0
            self.review_at = 1 if self._vector.is_worth_sharing else math.inf
        self.calls = self._reviewed = 0


class _HostSolveHistory(CallHistory):
    """A loop of solves on the host moves on to the threads' kernel. It needs no copy, so the first is dropped."""

    def __init__(self, first: HostProduct, call: DenseResultCall) -> None:
        super().__init__(first)
        self._triangle = first.parts.pattern
        self._instances = (solve_instance(self._triangle.indices.dtype, first.parts.values.dtype, call.dtype),)
        self._prepares = call.view.storage.changes_externally  # at each call
        if first.choice.backend != "threads":
            self.review_at = _CALLS_BETWEEN_REVIEWS

    def review(self, call: DenseResultCall, place: Place) -> None:
        self.review_at = self.calls + _CALLS_BETWEEN_REVIEWS
        missed = Work.of_solve(self._triangle, shape_of(call.x)[1], self._prepares).saved_seconds()
        if start_is_repaid(self._instances, _CALLS_BETWEEN_REVIEWS * missed):
            self.review_at = 2 * self.calls  # should this fail
            product = call.product(place, self.first.layouts, call.options._replace(backend="threads"))
            self.first, self.current, self.review_at = product, product, math.inf


def history_from(first: Product, call: DenseResultCall) -> CallHistory:
    is_solve, options = call.operation.problem_type is SolveProblem, call.options
    if options.deterministic:
        return CallHistory(first)
    if not isinstance(first, HostProduct):
        return CallHistory(first) if is_solve or call.view.storage.external_values else _GpuHistory(first, call.view)
    if options.backend != "auto" or why_no_numba():
        return CallHistory(first)
    return _HostSolveHistory(first, call) if is_solve else _HostHistory(first, call)
