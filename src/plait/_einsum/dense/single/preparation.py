"""Checks a single call, and prepares what it is asked for: an outline, a route of its own, or a tuned one."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._core.cache import BoundedCache
from plait._einsum.dense.contraction import Contraction, Route
from plait._einsum.dense.gpu.contraction import GpuContraction
from plait._einsum.dense.host.contraction import HostContraction, HostRoute
from plait._einsum.dense.single.gpu_outline import GpuOutline, TooManyModes
from plait._einsum.dense.single.outline import HostOutline, Outline
from plait._einsum.dense.single.shapes import IrregularStrides, Shapes
from plait._einsum.order.choice import ONE_CALL, choose_order
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import model_of, pool_framework_of
from plait._einsum.parse.signature import describe_all, scalars_for
from plait._problems.network import UNIT
from plait._runtime.arrays import describe
from plait._runtime.devices import CPU
from plait._runtime.numbers.contraction_types import LIBRARY_CODES
from plait._runtime.numbers.scalars import are_plain

contractions = BoundedCache[Contraction](256)  # so that other strides do not search for the order again


class Preparation:
    def __init__(self, subscripts: Subscripts, operands: Sequence[Any], keywords: Keywords) -> None:
        options, out = keywords.options(TENSOR_BACKENDS), keywords.out
        self._operands, self._out = describe_all(operands), None if out is None else describe(out, "out")
        self.request = request = keywords.request(subscripts, self._operands, self._out, options)
        self._are_plain = are_plain(*scalars_for(request, keywords.alpha, keywords.beta, bool(self._out)))
        self._options, self._progress, self._model = options, keywords.progress, model_of(self._operands)
        self.place = options.place(request.device, self._model, *self._operands, self._out)
        self.search_seconds = 0.0
        if self._out:
            self._out.framework.prepare_to_write(self._out)
        else:
            request.require_room_for_result(self._model)

    @property
    def is_captured(self) -> bool:
        return bool(self.place.gpu and self.place.gpu.is_capturing(self.place.stream))

    def _contraction(self) -> Contraction:
        request = self.request
        if not (contraction := contractions.get(request)):
            limit, start = request.limit(bool(self._out), pool_framework_of(self._model)), time.monotonic()
            order = choose_order(request, limit, ONE_CALL, self._progress)
            self.search_seconds = time.monotonic() - start
            contraction = HostContraction(request, order) if request.device == CPU else GpuContraction(request, order)
            contractions.put(request, contraction)
        return contraction

    def route(self, *, beside_capture: bool = False) -> Route:
        """Gives the call's own route. Making it queues nothing, so `beside_capture` it takes the default stream."""
        stream = 0 if beside_capture else self._options.stream
        return self._contraction().route(self._operands, self._out, self._are_plain, stream)

    def tuned_route(self) -> Route:
        contraction = self._contraction()
        assert isinstance(contraction, GpuContraction)
        contraction.tune(self._operands, self._out, self._are_plain, self.place)
        return self.route()

    def outline(self, kinds: Sequence[Any], own_route: Route | None) -> Outline | None:
        """Gives an outline, unless the operands or options are unusual. On the CPU it needs the call's own route."""
        request, arrays = self.request, [*self._operands, *filter(None, [self._out])]
        if request.deterministic or request.memory_limit is not None or request.network.is_empty:
            return None
        if any(each.device != request.device or each.framework.is_immutable for each in arrays):
            return None
        if (contraction := self._contraction()).order.sliced:
            return None
        with suppress(IrregularStrides, TooManyModes):
            if isinstance(own_route, HostRoute) and not own_route.is_provisional:
                return HostOutline(contraction, Shapes(request.network, arrays, kinds), own_route)
            if isinstance(contraction, GpuContraction) and self._suits_cublas() and not self.is_captured:
                layouts, framework = contraction.layouts(self._operands, self._out), pool_framework_of(self._model)
                if layouts and framework and all(each.framework is framework for each in arrays):
                    return GpuOutline(contraction, Shapes(request.network, arrays, kinds), layouts, framework)
        return None

    def _suits_cublas(self) -> bool:
        request, network = self.request, self.request.network
        pairs = zip(network.axes, network.terms, strict=True)
        has_diagonal = any(len(axes) - axes.count(UNIT) > len(term) for axes, term in pairs)
        is_floating = request.types.operands.name in LIBRARY_CODES
        return (
            request.backend == "auto"
            and is_floating
            and self._are_plain
            and not (has_diagonal or self._options.allocator)
        )
