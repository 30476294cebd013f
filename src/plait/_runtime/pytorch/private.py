"""Every use of PyTorch's private names is here. They are tested with PyTorch 2.11 and 2.13."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from plait._errors import InvalidValueError

TRACER = "torch._dynamo"  # its import takes seconds, and most programs never need it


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


def map_location(saved_on: str) -> str | None:
    """Gives the device that `map_location` means for that one, if a `torch.load` that has it is under way."""
    loading = sys.modules.get("torch.serialization")
    if (asked := getattr(getattr(loading, "_serialization_tls", None), "map_location", None)) is None:
        return None
    torch = sys.modules["torch"]
    return str(torch.serialization._get_restore_location(asked)(torch.UntypedStorage(0), saved_on).device)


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
