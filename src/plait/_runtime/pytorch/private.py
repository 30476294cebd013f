"""Every use of PyTorch's private names is here. They are tested with PyTorch 2.11 and 2.13."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from plait._errors import InvalidValueError

_TRACER = "torch._dynamo"
_waiting: list[Callable[[ModuleType], None]] = []


class Internals:
    """This holds PyTorch's private functions. They are bound once, since most run in every call."""

    def __init__(self, torch: Any) -> None:
        self._core = core = torch._C
        self.is_jit_tracing, self.count_modes = core._is_tracing, core._len_torch_dispatch_stack
        self.is_transformed, self.is_zero = core._functorch.is_functorch_wrapped_tensor, torch.Tensor._is_zerotensor
        self.are_transforms_active, self.is_view = core._are_functorch_transforms_active, torch.Tensor._is_view
        # The level is -1 outside forward mode. Looking it up by its name spares the fast calls a function.
        self.forward_state, self.level_name = vars(torch.autograd.forward_ad), "_current_level"
        self.forward_level = partial(self.forward_state.__getitem__, self.level_name)
        self.set_grad_enabled = core._set_grad_enabled  # `torch.no_grad` takes ten times as long
        self.coo_indices, self.coo_values = torch.Tensor._indices, torch.Tensor._values  # they allow duplicates
        self._recording_modes = core._TorchDispatchModeKey.PROXY, core._TorchDispatchModeKey.FAKE
        self.forward_level()
        # It takes a tuple of tensors, which older releases do not. The public function is twice as slow.
        self.increment_versions = core._increment_version
        try:
            self.increment_versions(())
        except TypeError:
            self.increment_versions = lambda tensors: core._increment_version(*tensors)

    def is_recording(self) -> bool:
        """Says whether torch.jit.trace, torch.export, make_fx or fake tensors are at work."""
        modes = (self._core._get_dispatch_mode(mode) for mode in self._recording_modes)
        return self.is_jit_tracing() or any(mode is not None for mode in modes)

    def quick_apply(self, function: type) -> Callable[..., Any]:
        """Gives the `apply` of an autograd function without its steps for `torch.func`, which plait refuses."""
        return vars(self._core._FunctionBase)["apply"].__get__(None, function)

    def stream_reader(self, device: int) -> Callable[[], int]:
        return partial(self._core._cuda_getCurrentRawStream, device)  # the public call outlasts a launch


@cache
def internals() -> Internals:
    torch = sys.modules["torch"]
    try:
        return Internals(torch)
    except (AttributeError, KeyError) as error:
        raise InvalidValueError(
            f"PyTorch {torch.__version__} lacks a function that plait needs ({error}); plait is tested with PyTorch "
            "2.11 and 2.13, so install one of those, or a newer plait"
        ) from None


def frame_watcher() -> Callable[[], object]:
    """Gives a function whose result is true while the compiler would trace the next function that is called."""
    return sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback


def when_imported(prepare: Callable[[ModuleType], None]) -> None:
    """Calls `prepare` with the tracer, now or on its import, which takes seconds and most programs never need."""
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
    """Wraps one private method of the tracer, which calls a class's own `+` and `*` but not its `@`.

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
