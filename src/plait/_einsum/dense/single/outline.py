"""An order and its steps with the extents left open, so that a call on new extents needs no preparation."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from plait._einsum.dense.contraction import Contraction, Route
from plait._einsum.dense.host.contraction import HostRoute
from plait._einsum.dense.single.shapes import Shapes
from plait._einsum.schedule.stages import Schedule
from plait._runtime.memory import fits_on_host

_NEAR = 1.5  # extents that differ by less have much the same best steps


class Outline(ABC):
    """An outline is made for one call. It gives the right result for any that fits its `shapes`."""

    seconds: Callable[[Sequence[int]], float]  # estimates the work of a call from its sizes
    host_seconds = 0.0  # the least that a call takes
    saved_share: float  # of a call's time, by a route of its own

    def __init__(self, contraction: Contraction, shapes: Shapes) -> None:
        self.request, self.path, self.shapes = contraction.request, contraction.order.path, shapes

    @abstractmethod
    def route_for(self, sizes: list[int]) -> Route | None:
        """Gives the route of a call, or None if the call is too large for one that is not its own."""

    def is_near(self, sizes: Sequence[int]) -> bool:
        pairs = zip(self.request.network.extents, sizes, strict=False)
        return all(own < _NEAR * other and other < _NEAR * own for own, other in pairs)

    def _volume(self, labels: Iterable[int]) -> int:
        return math.prod(self.shapes.extents[label] for label in labels)

    def _weighted_sum(self, terms: Iterable[tuple[float, int]]) -> Callable[[Sequence[int]], float]:
        """Gives a function of a call's sizes that adds each term's weight times its size."""
        weights = defaultdict[int, float](float)
        for weight, size in terms:
            weights[self.shapes.sizes.place_of(size)] += weight
        pairs = [*weights.items()]

        def weighted_sum(sizes: Sequence[int]) -> float:
            total = 0.0
            for place, weight in pairs:
                total += weight * sizes[place]
            return total

        return weighted_sum

    def _products_and_elements(self, schedule: Schedule) -> tuple[list[int], list[tuple[int, int]]]:
        """Gives the products of each stage with two inputs, and each tensor's element size and count for each use."""
        stages, values = schedule.stages, schedule.values
        used = [values[value] for stage in stages for value in (*stage.inputs, stage.result)]
        products = [self._volume(schedule.labels_of(stage)) for stage in stages if len(stage.inputs) > 1]
        return products, [(value.dtype.itemsize, self._volume(value.term)) for value in used]


class HostOutline(Outline):
    """The CPU's kernels read their sizes from the arrays, so one call's route serves the others as it is."""

    saved_share = 1 / 32

    def __init__(self, contraction: Contraction, shapes: Shapes, route: HostRoute) -> None:
        super().__init__(contraction, shapes)
        self._route, machine = route, contraction.order.machine
        products, tensors = self._products_and_elements(route.slices.sliced_schedule.schedule)
        self._most_bytes = self._weighted_sum(tensors)
        self.seconds = self._weighted_sum(
            [*((1 / machine.products, each) for each in products), *((1 / machine.elements, n) for _, n in tensors)]
        )

    def route_for(self, sizes: list[int]) -> Route | None:
        return self._route if fits_on_host(2 * self._most_bytes(sizes)) else None  # with a copy of each tensor
