"""One call of a product or a solve. It starts with no analysis, and the second of its kind leaves a fast call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plait._core.options import DEFAULTS, Options
from plait._errors import InvalidValueError, OutOfMemoryError, PlaitError
from plait._execution.call import Call
from plait._execution.dense_results.auto_plan import CallHistory, history_from
from plait._execution.dense_results.fast_call import fast_call_for, from_the_left
from plait._execution.dense_results.gpu_product import GpuProduct
from plait._execution.dense_results.operation import DenseResultOperation
from plait._execution.dense_results.prepared import PreparedProduct
from plait._execution.dense_results.product import HostProduct, Product
from plait._execution.dense_results.shared_product import SharedProduct
from plait._matrix.matrix import SparseMatrix
from plait._matrix.plan_cache import Key, PlanCache, signature
from plait._matrix.siblings import Sibling
from plait._problems.dense_results import OperandLayouts
from plait._problems.layouts import is_column_major, layout_of, packed, shape_of
from plait._runtime.arrays import Dense
from plait._runtime.devices import CPU
from plait._runtime.numbers.scalars import REALS
from plait._runtime.places import Place

_EARLY_CALLS = 17  # a prime, so that calls which take turns all come to leave a fast call


def repeated(operation: DenseResultOperation, a: Any, x: Any, out: Any, alpha: Any, beta: Any, options: Options) -> Any:
    """Gives the result if a call of this signature has left a fast call, and otherwise None."""
    if type(a) is not SparseMatrix or not (name := _name_of_fast_call(operation, alpha, beta, options)):
        return None
    return a._plans.repeat(name, a._any_view, x, out, 1.0 if alpha == 1 else alpha, beta or 0.0, options.stream)


def _name_of_fast_call(operation: DenseResultOperation, alpha: Any, beta: Any, options: Options) -> Hashable:
    """Gives None if such calls have no fast call."""
    if type(alpha) not in REALS or type(beta) not in REALS or options.device is not None or options.allocator:
        return None
    return operation.name if options is DEFAULTS else (operation.name, options.backend, options.deterministic)


class DenseResultCall(Call):
    """`view` multiplies from the left: if the user's x stands on the left, it and `x` and `y` are transposes."""

    operation: DenseResultOperation

    def __init__(
        self,
        operation: DenseResultOperation,
        operands: Sequence[SparseMatrix | Dense],
        out: Dense | None,
        alpha: Any,
        beta: Any,
        options: Options,
    ) -> None:
        self._operands = operands
        super().__init__(operation, operands, out, alpha, beta, options)
        (x,), view = self.dense.values(), self.matrices[0]._view
        self.flipped = operation.from_left and len(x.shape) == 2
        self.view = view.transpose() if operation.from_left else view
        self.x, self.y = (x.transposed(), out and out.transposed()) if self.flipped else (x, out)
        self._name = _name_of_fast_call(operation, alpha, beta, options)

    def _checked_out(self, out: Dense) -> Dense:
        if out.shape != self.shape:
            work = self.operation.spelled_shapes(self._operands)
            raise InvalidValueError(f"out has shape {out.shape}, but {work} gives {self.shape}")
        return out

    def layouts(self, *, planned: bool) -> OperandLayouts:
        x, y, width = self.x, self.y, shape_of(self.x)[1]
        # One product serves vectors of any stride, and on the host any width.
        if not planned and (width == 1 or self.device == CPU):
            return OperandLayouts.of_vectors(x.dtype, self.dtype)
        x_layout = layout_of(x)
        y_layout = layout_of(y) if y else packed((self.view.shape[0], width), self.dtype, is_column_major(x_layout))
        return OperandLayouts(x.dtype, self.dtype, width, x_layout, y_layout)

    def product(
        self, place: Place, layouts: OperandLayouts, options: Options, *, tune: bool = False, **traits: float
    ) -> Product:
        """`traits` are flags of `DenseResultProblem`."""
        view = self.view
        self._require_memory(place, layouts)
        kind, traits["deterministic"] = GpuProduct if place.gpu else HostProduct, options.deterministic
        with view.storage.lock:  # the values must not change between the kernel's reading and its following them
            storage = view.storage.on(place)
            product = kind(self.operation, view, storage, place, layouts, options.backend, tune, **traits)
            storage.followers.add(product)
            return product

    def _require_memory(self, place: Place, layouts: OperandLayouts) -> None:
        elements = self.view.shape[0] * shape_of(self.x)[1]
        place.require_memory(elements * layouts.y_dtype.itemsize, f"a result of {elements} elements")

    def _history(self, place: Place, layouts: OperandLayouts) -> tuple[CallHistory, PlanCache]:
        """Finds or starts the history of such calls, and gives the cache that it belongs in too."""
        view, options, cache = self.view, self.options, self.matrices[0]._plans
        of_view = view.transposed, view.conjugated, view.parts
        key = self.operation.problem_type, *of_view, layouts, self.device, options.backend, options.deterministic
        if not place.allocator and (history := cache.histories.get(key)):
            return history, cache
        if cache.shared and self._can_share(place):
            with suppress(OutOfMemoryError):  # another back end may need less
                return self._shared_history(cache.shared, key, place, layouts), cache.shared
        with view.storage.lock:
            history = history_from(self.product(place, layouts, options), self)
            return history if place.allocator else cache.remember(key, history, view.storage.nbytes), cache

    def _can_share(self, place: Place) -> bool:
        """Only plait's own kernels, which `auto` tries first, can be told another address of the values."""
        is_native = self.options.backend in ("auto", "native") and self.device == self.view.storage.device
        return is_native and self.operation.shares_products and not place.allocator

    def _shared_history(self, shared: PlanCache, key: Key, place: Place, layouts: OperandLayouts) -> CallHistory:
        view, sibling = self.view, self.view.storage
        assert isinstance(sibling, Sibling)
        if history := shared.histories.get(key):
            return history
        self._require_memory(place, layouts)
        with sibling.lock:
            stand_in = sibling.stand_in()
            task = self.operation, view.on(stand_in), stand_in, place, layouts
            product = SharedProduct(*task, "native", False, deterministic=self.options.deterministic)
            return shared.remember(key, CallHistory(product), sibling.nbytes)

    def counted(self, place: Place, calls: int, may_review: bool = True) -> tuple[CallHistory, PlanCache]:
        """Adds that many such calls to their history, which moves on to a better product if they repay one."""
        history, cache = self._history(place, self.layouts(planned=False))
        history.calls += calls
        if history.wants_review(self) and may_review:
            with self.view.storage.lock, suppress(PlaitError):  # the first product still works
                if history.wants_review(self):  # or another thread was quicker
                    history.review(self, place)
        return history, cache

    def run(self) -> Any:
        view, place = self.view, self.place_for(self.options)
        capturing = bool(place.gpu and place.gpu.is_capturing(place.stream))
        if capturing:  # nothing may be allocated, and the graph needs a product that the matrix keeps
            place = replace(place, allocator=None)
        history, cache = self.counted(place, 1, may_review=not capturing)
        # A graph would pin the plan, and the user has no way to close it.
        product = history.first if capturing else history.current
        alpha, out = self.operation.with_scale(self.alpha, view.scale), self.out and self.out.source
        arguments = self.x, self.y, alpha, self.beta, place.stream
        with place.in_order():
            if isinstance(product, SharedProduct):
                result = product.run_on(view.storage, *arguments)
            else:
                result = product.run(*arguments)
        history.general_calls = count = history.general_calls + 1
        # One call may be the only one, and some signatures never get a fast call.
        if self._name and (1 < count < _EARLY_CALLS or not count % _EARLY_CALLS) and history.may_skip_reviews(self):
            self._leave_fast_call(cache, history, out)
        return out if self.out else result.T if self.flipped else result

    def _leave_fast_call(self, cache: PlanCache, history: CallHistory, out: Any) -> None:
        (matrix,), (x,) = self.matrices, self.dense.values()
        key, address = signature(self._name, matrix._view, x.source, out)
        by_address = bool(history.first.gpu and address)
        if key not in cache.fast_calls:
            fast = fast_call_for(history.first, self.x, self.y, by_address=by_address)
            if fast := from_the_left(fast, by_address=by_address) if self.flipped else fast:
                cache.add_fast_call(key, history, fast, by_address)

    def prepare(self, tune: bool, mutable: bool, room: float = math.inf) -> PreparedProduct:
        (matrix,), place, layouts = self.matrices, self.place_for(self.options), self.layouts(planned=True)
        with replace(place, allocator=None).allocating("making a plan"):  # what belongs to the matrix is no workspace
            matrix._make_writable(place)
            product = self.product(
                place, layouts, self.options, tune=tune, planned=True, may_capture=True, mutable=mutable, room=room
            )
            place.wait()
        product.outlives_its_owner, product.claims = True, matrix._claims()
        return PreparedProduct(product, self)
