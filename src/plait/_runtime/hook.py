"""Hands a call to `plait._frameworks` when it needs a gradient, is being compiled, or is under a transform.

PyTorch's compiler reads this module's code too, so it holds nothing that could break a graph.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from plait._errors import InvalidTypeError, PlaitError
from plait._imports import when_imported
from plait._runtime.jax_private import trace_watcher
from plait._runtime.pytorch.private import TRACER, frame_watcher, transforms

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

_is_transforming: Callable[[], bool] = bool  # it is set as PyTorch is imported


def _meet_transforms(module: object) -> None:
    global _is_transforming
    with suppress(AttributeError):
        _is_transforming = transforms().are_active


when_imported("torch.func", _meet_transforms)

_is_jax_tracing: Callable[[], bool] = bool  # it is set as JAX is imported


def _meet_jax(module: object) -> None:
    global _is_jax_tracing
    with suppress(PlaitError):  # such a JAX is refused where plait meets a tracer, and not in its own import
        _is_jax_tracing = trace_watcher()


when_imported("jax", _meet_jax)


def is_traced() -> bool:
    return _compiler is not None and _compiler.is_dynamo_compiling()


def is_watched() -> bool:
    """Says whether the compiler traces this call, or has skipped it and would trace the functions that it calls."""
    return _compiler is not None and (_compiler.is_dynamo_compiling() or bool(_frame_watcher()))


def is_intercepted() -> bool:
    """Says whether the call is watched, or is under a transform of `torch.func` or of JAX."""
    is_compiled = _compiler is not None and (_compiler.is_dynamo_compiling() or bool(_frame_watcher()))
    return is_compiled or _is_transforming() or _is_jax_tracing()


def is_jax_tracing() -> bool:
    return not is_traced() and _is_jax_tracing()


def is_transforming() -> bool:
    return _is_transforming()


def needs_gradient(*arguments: Any) -> bool:
    """A tensor that a transform has wrapped always counts, since it may hide one that needs a gradient."""
    if torch := sys.modules.get("torch"):
        if _is_transforming() and pytorch().any_transformed(arguments):
            return True
        for argument in arguments:
            if getattr(argument, "requires_grad", False) is True:
                return torch.is_grad_enabled()
    return False


def is_followed(*arguments: Any) -> bool:
    """Says whether one needs PyTorch's gradient, or is traced by JAX."""
    return jax_hooks().any_traced(arguments) if is_jax_tracing() else needs_gradient(*arguments)


def framework() -> Any:
    """Gives the hooks for a call that is intercepted or followed. Both frameworks' have the names used on this."""
    return jax_hooks() if is_jax_tracing() else pytorch()


def jax_hooks() -> Any:
    import plait._frameworks.jax as hooks

    return hooks


def pytorch() -> Any:
    import plait._frameworks.torch as hooks

    return hooks


_untraced_pytorch = cache(pytorch)  # the import takes microseconds, but the compiler cannot read a cache


def _raise_if_arguments_do_not_fit(error: TypeError) -> None:
    """Raises plait's own error if the arguments did not fit, which Python finds before it enters the function."""
    if error.__traceback__ and not error.__traceback__.tb_next:
        raise InvalidTypeError(str(error)) from None


def differentiable(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(operation)
    def call(*operands: Arguments.args, **options: Arguments.kwargs) -> Result:
        if is_intercepted():
            return framework().call(operation, operands, options)
        if needs_gradient(*operands, *options.values()):
            result = (hooks := _untraced_pytorch()).fast_step(operation.__name__, operands, options)
            return hooks.call(operation, operands, options) if result is None else result
        try:
            return operation(*operands, **options)
        except TypeError as error:
            _raise_if_arguments_do_not_fit(error)
            raise

    return call


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `torch.compile` end its graph at a call of `function`, and not try to turn its NumPy into PyTorch.

    It also keeps the transforms of `torch.func` and of JAX away from a call that has nothing that they follow.
    """

    @wraps(function)
    def call(*operands: Arguments.args, **options: Arguments.kwargs) -> Result:
        if is_intercepted():
            if is_jax_tracing():
                return jax_hooks().call_untraced(function, operands, options)
            return pytorch().outside_the_graph(pytorch().on_constants, (function, operands, options), {})
        try:
            return function(*operands, **options)
        except TypeError as error:
            _raise_if_arguments_do_not_fit(error)
            raise

    return call
