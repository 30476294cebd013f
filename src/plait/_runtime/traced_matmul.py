"""Lets `torch.compile` trace `@` on one of plait's classes.

Its tracer calls a class's own `+` and `*`, but not its `@`. And `__torch_function__` is no way round: the tracer then
turns `A @ x` into `x @ A` without a word (PyTorch 2.11 to 2.13). So one private method of the tracer gets a wrapper,
which acts only on that class. If a later PyTorch moves the method, `@` ends the graph, and is still right.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_TRACER = "torch._dynamo.variables.builtin"


def trace_matmul_of(kind: type) -> None:
    """Now, or when the tracer is imported: that takes seconds, and most programs never need it."""
    if tracer := sys.modules.get(_TRACER):
        _wrap(tracer, kind)
    else:
        sys.meta_path.insert(0, _OnImport(kind))


class _OnImport:
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _TRACER else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                _wrap(module, self._kind)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap(tracer: Any, kind: type) -> None:
    if not (call_builtin := getattr(getattr(tracer, "BuiltinVariable", None), "call_function", None)):
        return

    def call(builtin: Any, *arguments: Any, **options: Any) -> Any:
        function = getattr(builtin, "fn", None)
        if (function is operator.matmul or function is operator.imatmul) and len(arguments) == 3:
            frame, operands, _ = arguments
            for method, (own, other) in {"__matmul__": operands, "__rmatmul__": operands[::-1]}.items():
                if isinstance(getattr(own.realize(), "value", None), kind):
                    return own.realize().call_method(frame, method, [other], {})
        return call_builtin(builtin, *arguments, **options)

    tracer.BuiltinVariable.call_function = call
