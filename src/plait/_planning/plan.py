"""`plait.plan` and what it returns."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

from plait._errors import InvalidTypeError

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
        """The memory that the plan holds beyond the matrix's own."""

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


_planners: dict[Callable[..., Any], Callable[..., Plan]] = {}


def planned_by(planner: Callable[..., Plan]) -> Callable[[Operation], Operation]:
    def register(operation: Operation) -> Operation:
        _planners[operation] = planner
        return operation

    return register


def plan(
    operation: Callable[..., Any], /, *operands: Any, tune: bool = True, mutable: bool = False, **options: Any
) -> Plan:
    """Prepares `operation(*operands, **options)` for many calls. The dense operands are only examples.

    `tune` times the candidates and keeps the fastest; `deterministic=True` overrides it.
    `mutable` picks an encoding that takes any new values, for a plan that is captured in a CUDA graph.
    """
    if not callable(operation) or operation not in _planners:
        raise InvalidTypeError(
            f"plan takes one of plait's operations first, but got a {type(operation).__name__}; "
            "write plait.plan(plait.multiply, A, x)"
        )
    try:
        inspect.signature(operation).bind(*operands, **options)
    except TypeError as error:
        raise InvalidTypeError(f"plan takes the arguments of {operation.__name__}: {error}") from None
    return _planners[operation](*operands, tune=tune, mutable=mutable, **options)
