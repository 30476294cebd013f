"""A request whose order is settled, and the `Route` that runs it on operands of each layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from plait._core.progress import Progress
from plait._einsum.order.tree import Order
from plait._einsum.parse.request import Request, model_of
from plait._einsum.schedule.report import StageReport
from plait._einsum.schedule.sliced import SlicedSchedule
from plait._runtime.arrays import Dense, describe
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import Factor


class Slices(Protocol):
    sliced_schedule: SlicedSchedule
    workspace_bytes: int

    @property
    def reports(self) -> list[StageReport]: ...


class Route(ABC):
    """A route runs every call whose operands have one signature. It holds none of the operands."""

    is_provisional = False  # sliced only because memory is short now, so not worth keeping

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def __call__(
        self,
        operands: Sequence[Any],
        addresses: list[int],
        out: Any,
        alpha: Factor,
        beta: Factor,
        stream: int | None,
        allocator: Allocator | None,
        progress: Progress,
    ) -> Any:
        """Runs one call. `addresses` are those of the operands and of any `out`; the route may change the list.

        An outline's route may give `NotImplemented` instead, having changed nothing.
        """


class Contraction(ABC):
    def __init__(self, request: Request, order: Order, *, constants: int = 0, model: Dense | None = None) -> None:
        """The last `constants` operands are a plan's own. `model` stands in for them, to give the result its kind."""
        self.request, self.order, self.constants = request, order, constants
        self._visible, self._model = len(request.dtypes) - constants, model

    def model_place(self, operands: Sequence[Dense]) -> int | None:
        """Gives the position of the operand whose kind the result takes, for `model_at`."""
        visible = operands[: self._visible]
        model = model_of([*visible, *([self._model] if self._model else [])])
        return next((place for place, operand in enumerate(visible) if operand is model), None)

    def model_at(self, place: int | None, operands: Sequence[Any]) -> Dense:
        if place is not None:
            return describe(operands[place], "an operand")
        assert self._model
        return self._model

    @abstractmethod
    def route(self, operands: Sequence[Dense], out: Dense | None, plain_scalars: bool, stream: int | None) -> Route: ...
