"""What a plan runs: an operation with all done that need be done only once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from plait._core.choice import Choice
from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import Dense, DType, as_array, describe
from plait._runtime.devices import device_name
from plait._runtime.memory import format_bytes

Kind: TypeAlias = tuple[tuple[int, ...], DType, int]  # an array's shape, dtype and device


class Prepared(ABC):
    title: str
    kinds: Mapping[str, Kind]  # of the dense operands that each call brings, by their names in errors
    claims: Sequence[object] = ()  # on its matrices, until it is closed
    # It takes the arguments of `run`, and gives the result, or None if the call must go through `run`.
    fast_call: Callable[..., Any] | None = None

    @abstractmethod
    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        """Checks the arguments, which are as the user gave them, and gives the result."""

    def as_planned(self, operands: Sequence[Any]) -> list[Dense]:
        return [as_planned(operand, *kind) for operand, kind in zip(operands, self.kinds.items(), strict=True)]

    def call_on_arrays(self, call: Callable[..., Any], operand: Any, **options: Any) -> Any:
        """Makes the plan's `call` for a solver, whose one operand and whose `out` are arrays of the planned `kinds`."""
        return call(operand, **options)

    @property
    @abstractmethod
    def backend(self) -> str: ...

    @property
    @abstractmethod
    def workspace_bytes(self) -> int: ...

    @abstractmethod
    def explain(self) -> str: ...

    @abstractmethod
    def close(self) -> None: ...


class _Chosen(Protocol):
    choice: Choice
    kernel: Any  # None once closed

    @property
    def title(self) -> str: ...

    @property
    def workspace_bytes(self) -> int: ...

    def close(self) -> None: ...


Chosen = TypeVar("Chosen", bound=_Chosen)


class OneKernel(Prepared, Generic[Chosen]):
    """This prepared operation holds the one kernel that `choose` picked."""

    def __init__(self, chosen: Chosen, examples: Mapping[str, Dense]) -> None:
        self.chosen, self.title, self.kinds = chosen, chosen.title, kinds_of(examples)

    @property
    def backend(self) -> str:
        return self.chosen.choice.backend

    @property
    def workspace_bytes(self) -> int:
        return self.chosen.workspace_bytes

    def explain(self) -> str:
        choice, kernel = self.chosen.choice, self.chosen.kernel
        lines = [
            self.title,
            f"Chosen: {self.backend} {choice.name}: {kernel.description if kernel else 'closed'}",
            f"Workspace: {format_bytes(self.workspace_bytes)}",
            "Candidates:",
        ]
        return "\n".join([*lines, *(f"  {note}" for note in choice.notes)])

    def close(self) -> None:
        self.chosen.close()


def kinds_of(examples: Mapping[str, Dense]) -> dict[str, Kind]:
    return {name: (each.shape, each.dtype, each.device) for name, each in examples.items()}


def closed_plan() -> InvalidValueError:
    return InvalidValueError("the plan is closed; make a new one with plait.plan")


def as_planned(array: Any, name: str, planned: Kind) -> Dense:
    return require_kind(describe(array if planned[0] else as_array(array), name), name, planned)


def require_kind(found: Dense, name: str, planned: Kind) -> Dense:
    if (found.shape, found.dtype, found.device) == planned:
        return found
    shape, dtype, device = planned
    error = InvalidTypeError if (found.shape, found.device) == (shape, device) else InvalidValueError
    raise error(
        f"the plan takes {name} of shape {shape}, {dtype}, on {device_name(device)}, but this has shape "
        f"{found.shape}, is {found.dtype}, and is on {device_name(found.device)}. Convert it, or make another plan."
    )
