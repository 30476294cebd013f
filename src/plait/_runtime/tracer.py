"""What plait must do before the tracer of `torch.compile` meets one of its matrices."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_TRACER = "torch._dynamo"
_waiting: list[Callable[[ModuleType], None]] = []


def when_imported(prepare: Callable[[ModuleType], None]) -> None:
    """Calls it with the tracer, now or later: importing that takes seconds, and most programs never need it."""
    if tracer := sys.modules.get(_TRACER):
        return prepare(tracer)
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.append(prepare)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _TRACER else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                execute(module)
                for prepare in _waiting:
                    prepare(module)

            spec.loader.exec_module = execute_and_prepare
        return spec


def trace_matmul_of(kind: type, tracer: Any) -> None:
    """The tracer calls a class's own `+` and `*`, but not its `@`. So one private method gets a wrapper.

    `__torch_function__` is no way round: the tracer then turns `A @ x` into `x @ A` (PyTorch 2.11 to 2.13).
    If a later PyTorch moves the method, `@` ends the graph, and is still right.
    """
    try:
        call_builtin = tracer.variables.BuiltinVariable.call_function
    except AttributeError:
        return

    def call(builtin: Any, *arguments: Any, **options: Any) -> Any:
        function = getattr(builtin, "fn", None)
        if (function is operator.matmul or function is operator.imatmul) and len(arguments) == 3:
            frame, operands, _ = arguments
            for method, (own, other) in {"__matmul__": operands, "__rmatmul__": operands[::-1]}.items():
                if isinstance(getattr(own.realize(), "value", None), kind):
                    return own.realize().call_method(frame, method, [other], {})
        return call_builtin(builtin, *arguments, **options)

    tracer.variables.BuiltinVariable.call_function = call
