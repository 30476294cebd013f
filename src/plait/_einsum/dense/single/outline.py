"""An order and its steps with the extents left open, so that a call on new extents needs no preparation."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from operator import mul

from plait._einsum.dense.contraction import Contraction, Route
from plait._einsum.dense.host.contraction import HostRoute
from plait._einsum.dense.single.shapes import Shapes
from plait._einsum.schedule.stages import Schedule
from plait._runtime.memory import fits_on_host

_NEAR = 1.5  # extents that differ by less have much the same best steps


class Outline(ABC):
    """An outline is made for one call. It gives the right result for any that fits its `shapes`."""

    seconds: Callable[[Sequence[int]], float]  # estimates the work of a call from its sizes, without Python's part

    def __init__(self, contraction: Contraction, shapes: Shapes) -> None:
        self.request, self.path, self.shapes = contraction.request, contraction.order.path, shapes

    @abstractmethod
    def route_for(self, sizes: list[int]) -> Route | None:
        """Gives the route of a call, or None if the call is too large for one that is not its own."""

    @abstractmethod
    def saving(self, sizes: list[int], seconds: float) -> tuple[float, float]:
        """Estimates the whole time of a call whose work takes `seconds`, and what a route of its own may save."""

    def is_near(self, sizes: Sequence[int]) -> bool:
        pairs = zip(self.request.network.extents, sizes, strict=False)
        return all(own < _NEAR * other and other < _NEAR * own for own, other in pairs)

    def _volume(self, labels: Iterable[int]) -> int:
        return math.prod(self.shapes.extents[label] for label in labels)

    def _weighted_sum(self, terms: Iterable[tuple[float, int]]) -> Callable[[Sequence[int]], float]:
        """Gives a function of a call's sizes that adds each term's weight times its size."""
        pairs = [*terms]
        weights, pick = [weight for weight, _ in pairs], self.shapes.sizes.picker(size for _, size in pairs)
        return lambda sizes: sum(map(mul, weights, pick(sizes)))

    def _products_and_elements(self, schedule: Schedule) -> tuple[list[int], list[tuple[int, int]]]:
        """Gives the products of each stage with two inputs, and each tensor's element size and count for each use."""
        stages, values = schedule.stages, schedule.values
        used = [values[value] for stage in stages for value in (*stage.inputs, stage.result)]
        products = [self._volume(schedule.labels_of(stage)) for stage in stages if len(stage.inputs) > 1]
        return products, [(value.dtype.itemsize, self._volume(value.term)) for value in used]


class HostOutline(Outline):
    """The CPU's kernels read their sizes from the arrays, so one call's route serves the others as it is."""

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

    def saving(self, sizes: list[int], seconds: float) -> tuple[float, float]:
        return seconds, seconds / 32
