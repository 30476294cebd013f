"""`plait.plan` and what it returns."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from plait._errors import InvalidTypeError, InvalidValueError
from plait._planning.choice import Choice
from plait._runtime.arrays import Dense, describe
from plait._runtime.devices import device_name
from plait._runtime.memory import format_bytes
from plait._runtime.pytorch_hook import untraced
from plait._runtime.streams import stream_handle

Operation = TypeVar("Operation", bound=Callable[..., Any])


class Plan(ABC):
    """An operation prepared once, by `plait.plan`. Several threads and streams may share it."""

    @abstractmethod
    def __call__(self, *operands: Any, **options: Any) -> Any:
        """Runs the operation on dense operands of the planned shapes, dtypes and devices."""

    @property
    @abstractmethod
    def backend(self) -> str:
        """The name of the back end that runs it."""

    @property
    @abstractmethod
    def workspace_bytes(self) -> int:
        """The memory that the plan holds beyond its operands' own."""

    @abstractmethod
    def explain(self) -> str:
        """The problem, the kernel that was chosen, and what became of every other candidate."""

    @abstractmethod
    def close(self) -> None:
        """Waits for the plan's queued work and frees its memory. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Prepared(Protocol):
    """What a `ChosenPlan` runs."""

    title: str
    choice: Choice
    kernel: Any  # None once closed

    @property
    def workspace_bytes(self) -> int: ...

    def close(self) -> None: ...


class ChosenPlan(Plan):
    """A plan that holds the one kernel that `choose` picked."""

    def __init__(self, prepared: Prepared, stream: Any) -> None:
        self._prepared = prepared
        self._stream = stream  # keeps it alive
        self._stream_handle = None if stream is None else stream_handle(stream)

    @property
    def backend(self) -> str:
        return self._prepared.choice.backend

    @property
    def workspace_bytes(self) -> int:
        return self._prepared.workspace_bytes

    def explain(self) -> str:
        prepared, kernel = self._prepared, self._prepared.kernel
        return "\n".join(
            [
                prepared.title,
                f"Chosen: {self.backend} {prepared.choice.name}: {kernel.description if kernel else 'closed'}",
                f"Workspace: {format_bytes(self.workspace_bytes)}",
                "Candidates:",
                *(f"  {note}" for note in prepared.choice.notes),
            ]
        )

    def close(self) -> None:
        self._prepared.close()

    def __repr__(self) -> str:
        return f"<plait.Plan by {self.backend}: {self._prepared.title}>"


def closed_plan() -> InvalidValueError:
    return InvalidValueError("the plan is closed; make a new one with plait.plan")


def as_planned(array: Any, name: str, planned: tuple[Any, ...]) -> Dense:
    """`planned` is a shape, a dtype and a device."""
    found = describe(array, name)
    if (found.shape, found.dtype, found.device) == planned:
        return found
    shape, dtype, device = planned
    error = InvalidTypeError if (found.shape, found.device) == (shape, device) else InvalidValueError
    raise error(
        f"the plan takes {name} of shape {shape}, {dtype}, on {device_name(device)}, but this has shape "
        f"{found.shape}, is {found.dtype}, and is on {device_name(found.device)}. Convert it, or make another plan."
    )


_planners: dict[Callable[..., Any], tuple[Callable[..., Plan], Sequence[str]]] = {}


def planned_by(planner: Callable[..., Plan], options: Sequence[str] = ()) -> Callable[[Operation], Operation]:
    """The planner gets all the operation's arguments by name, `tune`, `mutable`, and any of its own `options`."""

    def register(operation: Operation) -> Operation:
        _planners[operation] = planner, options
        return operation

    return register


@untraced
def plan(
    operation: Callable[..., Any], /, *operands: Any, tune: bool = True, mutable: bool = False, **options: Any
) -> Plan:
    """Prepares `operation(*operands, **options)` for many calls. The dense operands are only examples.

    `tune` times the candidates and keeps the fastest; `deterministic=True` overrides it.
    `mutable` picks an encoding that takes any new values, for a plan that is captured in a CUDA graph.
    For `einsum`, `constants` lists the places of the operands that never change: they are copied in, and contracted
    with each other once.
    """
    if not callable(operation) or operation not in _planners:
        raise InvalidTypeError(
            f"plan takes one of plait's operations first, but got a {type(operation).__name__}; "
            "write plait.plan(plait.multiply, A, x)"
        )
    planner, own_names = _planners[operation]
    own_options = {name: options.pop(name) for name in own_names if name in options}
    try:
        bound = inspect.signature(operation).bind(*operands, **options)
    except TypeError as error:
        raise InvalidTypeError(f"plan takes the arguments of {operation.__name__}: {error}") from None
    bound.apply_defaults()
    return planner(**bound.arguments, **own_options, tune=tune, mutable=mutable)
