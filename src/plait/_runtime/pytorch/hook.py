"""Hands a call to `plait._frameworks.torch` when it needs a gradient, or when `torch.compile` is tracing it.

The compiler reads this module's code too, so it holds nothing that could break a graph.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from plait._errors import InvalidTypeError
from plait._imports import when_imported
from plait._runtime.pytorch.private import TRACER, frame_watcher

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


# Both are set once the tracer is imported. Until then nothing can be compiled.
_compiler: Any = None
_frame_watcher: Callable[[], object] = bool


def _meet_tracer(tracer: object) -> None:
    global _compiler, _frame_watcher
    torch = sys.modules["torch"]
    with suppress(AttributeError):  # an old PyTorch is refused where plait needs it, and not in its own import
        _compiler = torch.compiler.is_dynamo_compiling and torch.compiler
        _frame_watcher = frame_watcher()


when_imported(TRACER, _meet_tracer)


def is_traced() -> bool:
    return _compiler is not None and _compiler.is_dynamo_compiling()


def is_watched() -> bool:
    """Says whether the compiler traces this call, or has skipped it and would trace the functions that it calls."""
    return _compiler is not None and (_compiler.is_dynamo_compiling() or bool(_frame_watcher()))


def needs_gradient(*arguments: Any) -> bool:
    if torch := sys.modules.get("torch"):
        for argument in arguments:
            if getattr(argument, "requires_grad", False) is True:
                return torch.is_grad_enabled()
    return False


def pytorch() -> Any:
    import plait._frameworks.torch as hooks

    return hooks


def _raise_if_arguments_do_not_fit(error: TypeError) -> None:
    """Raises plait's own error if the arguments did not fit, which Python finds before it enters the function."""
    if error.__traceback__ and not error.__traceback__.tb_next:
        raise InvalidTypeError(str(error)) from None


def differentiable(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(operation)
    def call(*operands: Arguments.args, **options: Arguments.kwargs) -> Result:
        if is_watched() or needs_gradient(*operands, *options.values()):
            return pytorch().call(operation, operands, options)
        try:
            return operation(*operands, **options)
        except TypeError as error:
            _raise_if_arguments_do_not_fit(error)
            raise

    return call


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `torch.compile` end its graph at a call of `function`, and not try to turn its NumPy into PyTorch."""

    @wraps(function)
    def call(*operands: Arguments.args, **options: Arguments.kwargs) -> Result:
        if is_watched():
            return pytorch().outside_the_graph(function, operands, options)
        try:
            return function(*operands, **options)
        except TypeError as error:
            _raise_if_arguments_do_not_fit(error)
            raise

    return call
