"""The V-cycle, as an operator of the engine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from plait._backends.shared.multigrid import Kind, Step
from plait._linalg.engine.operator import Apply, Operator
from plait._linalg.multigrid.hierarchy import Level
from plait._linalg.multigrid.parts import prepared
from plait._linalg.multigrid.smoothing import Smoother
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place

_STEPS_A_LEVEL = 6
_LARGE_AGGREGATE = 6  # nodes


def _steps(levels: Sequence[Level], smoother: Smoother, b: Array, y: Array, spare: Sequence[Array]) -> Iterator[Step]:
    """The sweeps after the coarse correction mirror those before it, so the cycle is Hermitian where A is."""
    (a, weights, p, r, inverse), *coarser = levels
    if inverse:
        yield Step(Kind.PRODUCT, inverse, b, y)
        return
    (first, second), (work, *spare) = smoother.sweeps, spare
    yield Step(Kind.TWO_SWEEPS, a, b, y, b, weights, second, first)
    if p and r:
        coarse_b, coarse_y, *spare = spare
        yield Step(Kind.RESIDUAL, a, y, work, b)
        yield Step(Kind.PRODUCT, r, work, coarse_b)
        yield from _steps(coarser, smoother, coarse_b, coarse_y, spare)
        are_large = p.pattern.shape[0] >= _LARGE_AGGREGATE * p.pattern.shape[1]
        yield Step(Kind.ADD, p, coarse_y, y, factor=smoother.of_correction if are_large else 1.0)
    yield Step(Kind.SWEEP, a, y, work, b, weights, second)
    yield Step(Kind.SWEEP, a, work, y, b, weights, first)


def spare_lengths(levels: Sequence[Level]) -> list[int]:
    """Gives the lengths of the vectors that a cycle works in."""
    return [level.a.shape[0] for level in levels for _ in range(3)][2:]


class Cycle(Operator):
    """It serves one recording. Between runs it holds no level, so that an update frees the old ones."""

    fits_a_graph = has_many_threaded_steps = True

    def __init__(
        self,
        model: Operator,
        current: Callable[[Place], tuple[Sequence[Level], Hashable]],
        smoother: Smoother,
        depth: int,
    ) -> None:
        """`current` gives the levels, and a mark that changes with them."""
        self.shape, self.dtype, self.device, self.passes = (
            model.shape,
            model.dtype,
            model.device,
            _STEPS_A_LEVEL * depth,
        )
        self._current, self._smoother = current, smoother
        self._spare: list[Array] = []
        self._mark: Hashable = None
        self._prepared: dict[tuple[int, int], list[Callable[[Any], object]]] = {}

    @contextmanager
    def ready(self, place: Place, dtype: DType, calls: int) -> Iterator[tuple[Apply, Hashable]]:
        self._place, (self._levels, mark) = place, self._current(place)
        self._spare = self._spare or [place.xp.empty(length, dtype) for length in spare_lengths(self._levels)]
        if mark != self._mark:
            self._prepared, self._mark = {}, mark
        try:
            yield self.apply, mark
        finally:
            self._levels = ()
            if not place.gpu:  # its steps hold arrays, and a GPU's only addresses
                self._prepared = {}

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        if (key := (id(x), id(y))) not in self._prepared:  # a machine keeps its arrays
            steps = _steps(self._levels, self._smoother, x, y, self._spare) if self._levels else []
            self._prepared[key] = [prepared(self._place, each) for each in steps]
        for step in self._prepared[key]:
            step(stream)
