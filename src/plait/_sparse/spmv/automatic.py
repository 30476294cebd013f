"""The one-call product: no analysis at first, and a plan by rule once enough calls have gone by to repay it."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from plait._errors import PlaitError
from plait._runtime.arrays import Dense, DType, describe
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.memory import Allocator
from plait._runtime.places import Place, operands_stream
from plait._sparse.dtypes import plain_scalar, product_dtype
from plait._sparse.spmv.operands import PLAIN_REALS, check_shapes, result_dtype, work_device
from plait._sparse.spmv.product import Product, prepare
from plait._sparse.spmv.shortcut import Shortcut, shortcut_for
from plait._sparse.view import View

# A rough model of an H100; being off by a factor only moves the call at which the plan is built.
_BYTES_A_SECOND = 2e12
_SHORTEST_SECONDS = 3e-6
_BUILD_SECONDS = 1e-3
# For a plain and a transposed product: the plan's cost and its saving a call, in products, and the peak
# memory of building it, in matrices.
_BUILD_PRODUCTS = (12, 60)
_SAVED_PRODUCTS = (0.3, 1.0)
_PEAK_MATRICES = (2, 5)
# Following new values costs about this many calls' savings.
_CALLS_TO_REPAY_NEW_VALUES = 10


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

    def times(self, view: View, x: Any) -> Any:
        """`multiply` with no options."""
        key = view.transposed, view.conjugated, view.dtype, type(x), getattr(x, "dtype", None)
        if known := self._shortcuts.get(key):
            loop, shortcut = known
            if (
                loop.calls < loop.plan_at
                and (result := shortcut(loop.current, x, None, view.scale, 0, None)) is not None
            ):
                loop.calls += 1
                return result
        source = describe(x, "x")
        result = self.multiply(view, source)
        if not known:
            y_dtype = product_dtype(view.dtype, source.dtype)
            if loop_found := self._loops.get(_key(view, source, y_dtype, view.storage.device, "auto", False)):
                self._shortcuts[key] = loop_found, shortcut_for(loop_found.first, source)
        return result

    def multiply(
        self,
        view: View,
        x: Dense,
        y: Dense | None = None,
        alpha: Any = 1,
        beta: Any = 0,
        backend: str = "auto",
        device: object = None,
        stream: int | None = None,
        allocator: Allocator | None = None,
        deterministic: bool = False,
    ) -> Any:
        check_shapes(view, x, y)
        y_dtype = result_dtype(view, x, y, alpha, beta)
        work = work_device(device, view.storage.device, x, y)
        if type(alpha) not in PLAIN_REALS or type(beta) not in PLAIN_REALS:
            alpha, beta = plain_scalar(alpha, "alpha"), plain_scalar(beta, "beta")

        gpu, capturing = None if work == CPU else open_gpu(work), False
        if gpu:
            stream = operands_stream(gpu, x, y) if stream is None else stream
            capturing = gpu.is_capturing(stream)
        if capturing:
            allocator = None  # nothing may be allocated, and the graph needs a product that the matrix keeps

        key = _key(view, x, y_dtype, work, backend, deterministic)
        loop = None if allocator else self._loops.get(key)
        if loop is None:
            with view.storage.lock:
                place = Place(gpu, stream or 0, allocator)
                first = prepare(view, place, x.dtype, y_dtype, backend, deterministic=deterministic)
                loop = _Loop(first, _calls_to_repay(view) if gpu and not deterministic else math.inf)
                if not allocator:
                    loop = self._loops.setdefault(key, loop)
        loop.calls += 1
        if loop.calls >= loop.plan_at and not capturing:
            self._plan(loop, view, Place(gpu, stream or 0), x.dtype, y_dtype, backend)
        # A graph would pin the plan, and the user has no way to close it.
        product = loop.first if capturing else loop.current
        return product.run(x, y, alpha * view.scale, beta, stream)

    def _plan(self, loop: _Loop, view: View, place: Place, x_dtype: DType, y_dtype: DType, backend: str) -> None:
        assert place.gpu
        with view.storage.lock, suppress(PlaitError):  # the first product still works
            if loop.calls < loop.plan_at:  # another thread was quicker
                return
            loop.plan_at = 2 * loop.calls  # when to try again
            if place.gpu.free_bytes() > _PEAK_MATRICES[view.transposed] * view.storage.nbytes:
                loop.current = prepare(view, place, x_dtype, y_dtype, backend, planned=True)
                loop.plan_at = math.inf

    def before_new_values(self) -> None:
        """Drops the plans that ran too seldom on the old values to be worth updating."""
        for loop in [*self._loops.values()]:
            if loop.current is loop.first or loop.calls < _CALLS_TO_REPAY_NEW_VALUES:
                loop.current, loop.plan_at = loop.first, loop.calls_to_repay
            loop.calls = 0

    def forget(self) -> None:
        self._loops, self._shortcuts = {}, {}


def _key(view: View, x: Dense, y_dtype: DType, device: int, backend: str, deterministic: bool) -> tuple[Any, ...]:
    return view.transposed, view.conjugated, x.dtype, y_dtype, device, backend, deterministic


def _calls_to_repay(view: View) -> float:
    seconds = max(view.storage.nbytes / _BYTES_A_SECOND, _SHORTEST_SECONDS)
    cost = _BUILD_SECONDS + _BUILD_PRODUCTS[view.transposed] * seconds
    return cost / (_SAVED_PRODUCTS[view.transposed] * seconds)
