"""`plait.plan` and what it returns."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, TypeVar
from weakref import ref

from plait._core.prepared import Kind, Prepared
from plait._errors import InvalidTypeError, InvalidValueError, PlaitError
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.hook import is_intercepted, is_jax_tracing, jax_hooks, pytorch, untraced

Function = TypeVar("Function", bound=Callable[..., Any])
Refusal: TypeAlias = Callable[[PlaitError, Sequence[Any], Mapping[str, Any]], NoReturn]  # raises for a call's arguments


class Plan(ABC):
    """A plan is an operation prepared once, by `plait.plan`. Several threads and streams may share it."""

    __array_ufunc__ = None  # so that `x @ plan` comes here
    _followed: Sequence[ref[Any]] = ()  # the storages whose new values change its results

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

    def _operand_kinds(self) -> Sequence[Kind]:
        """Describes the dense operands of a call, for a solver that takes the plan as its operator."""
        raise InvalidTypeError("this plan cannot be a solver's operator; pass its matrix")

    def _call_on_arrays(self, operand: Any, **options: Any) -> Any:
        """Runs it as a solver's operator."""
        return self(operand, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __matmul__(self, other: object) -> NoReturn:
        raise InvalidTypeError("a plan has no @; call it with its dense operands, as in plan(x)")

    __rmatmul__ = __matmul__

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a plan cannot be copied or pickled; share this one, or make another with plait.plan")


class LocalPlan(Plan):
    """This is the plan of every operation within one process."""

    def __init__(self, prepared: Prepared, alpha: Any, beta: Any, stream: Any) -> None:
        """`beta` is None if the operation has none."""
        self._prepared, self._count = prepared, len(prepared.kinds)
        self._alpha, self._beta, self._has_beta = alpha, 0.0 if beta is None else beta, beta is not None
        self._stream_owner, self._stream = stream, None if stream is None else stream_handle(stream)  # it stays alive

    def __call__(
        self, *operands: Any, out: Any = None, alpha: Any = None, beta: Any = None, stream: Any = None, **others: Any
    ) -> Any:
        """Takes the dense operands that are not constants. The scalars and the stream default to the planned ones."""
        if others or len(operands) != self._count or (beta is not None and not self._has_beta):
            raise self._mistake(operands, others)
        if is_intercepted():  # as `untraced`, which would add a twentieth to the time of a small product
            options = {"out": out, "alpha": alpha, "beta": beta, "stream": stream}
            if is_jax_tracing():
                return jax_hooks().on_constants(self, operands, options)
            return pytorch().outside_the_graph(pytorch().on_plain_tensors, (self, operands, options), {})
        if alpha is None:
            alpha = self._alpha
        if beta is None:
            beta = self._beta
        stream = self._stream if stream is None else stream_handle(stream)
        if (fast := self._prepared.fast_call) and (result := fast(operands, out, alpha, beta, stream)) is not None:
            return result
        return self._prepared.run(operands, out, alpha, beta, stream)

    def _mistake(self, operands: Sequence[Any], others: Mapping[str, Any]) -> InvalidTypeError:
        if others:
            name = next(iter(others))
            return InvalidTypeError(
                f"a plan got an unexpected keyword argument {name!r}; it takes out, alpha, beta and stream"
            )
        if len(operands) == self._count:
            return InvalidTypeError("this operation has no beta")
        takes = f"{self._count} dense operand{'s' * (self._count != 1)} ({', '.join(self._prepared.kinds)})"
        takes = takes if self._count else "no operands, since it holds its constants and follows its matrices"
        return InvalidTypeError(f"the plan takes {takes}, but got {len(operands)}")

    def _operand_kinds(self) -> Sequence[Kind]:
        if not isinstance(self._beta, int | float) or self._beta:
            raise InvalidValueError("a plan with a beta is no linear operator; make one without")
        return [*self._prepared.kinds.values()]

    def _call_on_arrays(self, operand: Any, **options: Any) -> Any:
        return self._prepared.call_on_arrays(self, operand, **options)

    @property
    def backend(self) -> str:
        return self._prepared.backend

    @property
    def workspace_bytes(self) -> int:
        return self._prepared.workspace_bytes

    def explain(self) -> str:
        return self._prepared.explain()

    def close(self) -> None:
        self._prepared.close()
        self._prepared.claims = ()

    def __repr__(self) -> str:
        return f"<plait.Plan by {self.backend}: {self._prepared.title}>"


class _Planner(NamedTuple):
    make: Callable[..., Plan]
    options: Sequence[str]
    refuse: Refusal | None


_planners: dict[Callable[..., Any], _Planner] = {}


def planned_by(
    planner: Callable[..., Plan], options: Sequence[str] = (), refuse: Refusal | None = None
) -> Callable[[Function], Function]:
    """The planner gets all the operation's arguments by name, `tune`, `mutable`, and any of its own `options`.

    `refuse` raises the error of arguments that do not fit the signature, where other ranks must hear of it.
    """

    def register(operation: Function) -> Function:
        _planners[operation] = _Planner(planner, options, refuse)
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
    planner = _planners.get(operation) if inspect.isfunction(operation) else None  # anything else may have no hash
    if not planner:
        if refuse := getattr(type(operation), "_refuse_as_operation", None):  # where other ranks must hear of it
            refuse(operation)
        raise not_an_operation(operation)
    own_options = {name: options.pop(name) for name in planner.options if name in options}
    try:
        bound = inspect.signature(operation).bind(*operands, **options)
    except TypeError as error:
        mistake = InvalidTypeError(
            f"plan takes the arguments of {operation.__name__}: {error}. They are {parameters_of(operation)}, "
            f"and plan adds {', '.join(['tune', 'mutable', *planner.options])}."
        )
    else:
        bound.apply_defaults()
        made = planner.make(**bound.arguments, **own_options, tune=tune, mutable=mutable)
        made._followed = [ref(view.storage) for each in operands if (view := getattr(each, "_any_view", None))]
        return made
    if planner.refuse:
        planner.refuse(mistake, operands, options)
    raise mistake


def parameters_of(function: Callable[..., Any]) -> str:
    """Spells a signature for an error, without `self` and the annotations."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def not_an_operation(given: object, example: str = "plait.multiply, A, x") -> InvalidTypeError:
    found = f"a {type(given).__name__}"
    if inspect.isroutine(given):
        found = f"the function {given.__name__}, which has no plan"
    if isinstance(given, str) and ("," in given or "->" in given):
        example = f"plait.einsum, {given!r}, *operands"
    return InvalidTypeError(
        f"plan takes one of plait's operations first, and then its arguments, but got {found}; "
        f"write plait.plan({example})"
    )
