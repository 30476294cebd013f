"""Every use of PyTorch's private names is here. They are tested with PyTorch 2.11 and 2.13."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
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
        self.is_view = torch.Tensor._is_view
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
        """Gives the `apply` of an autograd function without its steps for `torch.func`."""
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


class Transforms:
    """This holds what plait needs of the inside of `torch.func`."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._own = torch, (own := torch._C._functorch)
        self.are_active, self.is_wrapper = torch._C._are_functorch_transforms_active, own.is_functorch_wrapped_tensor
        self.is_for_gradients, self.is_old_batch = own.is_gradtrackingtensor, own.is_legacy_batchedtensor

    def in_forward_mode(self) -> bool:
        return internals().forward_level() >= 0

    def is_functionalizing(self) -> bool:
        kind = self._own.TransformType.Functionalize
        return any(each.key() == kind for each in self._own.get_interpreter_stack() or ())

    def layers(self, tensor: Any) -> list[Any]:
        """Gives the tensor and all that it wraps, down to the plain one."""
        return [tensor, *self.layers(self._own.get_unwrapped(tensor))] if self.is_wrapper(tensor) else [tensor]

    def without_dead_wrappers(self, tensor: Any) -> Any:
        while self.is_for_gradients(tensor) and self._own.is_dead_tensor_wrapper(tensor):
            tensor = self._own.get_unwrapped(tensor)
        return tensor

    @contextmanager
    def suspended(self) -> Iterator[Callable[[], Any]]:
        """Sets the active transforms aside. It gives a context manager in which they are active again."""
        own, stack = self._own, []

        def pop() -> None:
            while own.peek_interpreter_stack() is not None:
                stack.append(own.pop_dynamic_layer_stack())

        def push() -> None:
            while stack:
                own.push_dynamic_layer_stack(stack.pop())

        @contextmanager
        def resumed() -> Iterator[None]:
            try:
                push()
                yield
            finally:
                pop()

        try:
            pop()
            yield resumed
        finally:
            push()

    def as_outside_an_operator(self) -> AbstractContextManager[None]:
        """Brings back what PyTorch turns off around an operator's code: autograd, transforms and lazy conjugates."""
        core = self._torch._C
        included, excluded = core._dispatch_tls_local_include_set(), core._dispatch_tls_local_exclude_set()
        autocast = core.DispatchKeySet(core.DispatchKey.AutocastCPU).add(core.DispatchKey.AutocastCUDA)
        return core._ForceDispatchKeyGuard(included, excluded & autocast)

    def old_batch(self, tensor: Any) -> tuple[Any, Callable[[Any], Any]] | None:
        """Gives the members of a batch of `is_grads_batched`, and what makes another. It takes no nested batch."""
        for level in range(1, 64):  # nothing tells a tensor's level, and a GPU's backward pass is on another thread
            if not self.is_old_batch(members := self._torch._remove_batch_dim(tensor, level, 1, 0)):
                return members, partial(self._torch._add_batch_dim, batch_dim=0, level=level)
        return None


@cache
def transforms() -> Transforms:
    return Transforms(sys.modules["torch"])


def frame_watcher() -> Callable[[], object]:
    """Gives a function whose result is true while the compiler would trace the next function that is called."""
    return sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback


def mark_dynamic(tensor: Any, axes: set[int]) -> None:
    """Does what the tracer's `maybe_mark_dynamic` does, but faster. Even the first graph then takes any sizes."""
    tensor._dynamo_weak_dynamic_indices, tensor._has_dynamo_dim_marking = axes, True


def version_of(tensor: Any) -> int | None:
    """Gives the count of a tensor's changes in place, or None for one of inference mode, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


class ModuleHooks:
    """This base, put before `torch.nn.Module`, gives a module a say in its conversion and in its state."""

    _more_names: tuple[str, ...]  # of `_more_state`

    def _convert_tensors(self, convert: Callable[[], object]) -> None:
        """Calls `convert`, which does the work of `to`, `cuda`, `half` and their like."""
        raise NotImplementedError

    def _more_state(self) -> dict[str, Any]:
        """Gives the tensors of the `state_dict` that are neither parameters nor buffers."""
        raise NotImplementedError

    def _load_state(self, state: Mapping[str, Any], load: Callable[[], object]) -> str | None:
        """Calls `load`, which takes the parameters and buffers from `state`, or else says why it refuses them."""
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._convert_tensors(partial(super()._apply, *arguments, **options))  # type: ignore[misc]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        destination.update({prefix + name: tensor for name, tensor in self._more_state().items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str],
        unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        rest = {prefix + name: value for name, value in own.items() if name not in self._more_names}
        inherited = super()._load_from_state_dict  # type: ignore[misc]
        if fault := self._load_state(
            own, partial(inherited, rest, prefix, metadata, strict, missing, unexpected, errors)
        ):
            errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {fault}")
            for name in own:  # or the modules within, such as a parametrisation, would still load theirs
                del state[prefix + name]


def map_location(saved_on: str) -> str | None:
    """Gives the device that `map_location` means for that one, if a `torch.load` that has it is under way."""
    loading = sys.modules.get("torch.serialization")
    if (asked := getattr(getattr(loading, "_serialization_tls", None), "map_location", None)) is None:
        return None
    torch = sys.modules["torch"]
    return str(torch.serialization._get_restore_location(asked)(torch.UntypedStorage(0), saved_on).device)


def teach_tracer(kind: type, tracer: Any) -> None:
    """Makes the tracer follow `@` and PyTorch's sparse products to that class, as Python does."""
    _trace_matmul_of(kind, tracer)
    _trace_functions_of(kind, tracer)
    _find_sizes_under_grad()


def _trace_matmul_of(kind: type, tracer: Any) -> None:
    """Wraps one private method of the tracer, which calls a class's own `+` and `*` but not its `@`.

    `__torch_function__` is no way round: the tracer hands it `A @ x` as `x.matmul(A)` (PyTorch 2.11 to 2.13).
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
                if _stands_for(own, kind):
                    return own.realize().call_method(frame, method, [other], {})
        return call_builtin(builtin, *arguments, **options)

    tracer.variables.BuiltinVariable.call_function = call


def _trace_functions_of(kind: type, tracer: Any) -> None:
    """Wraps another, which heeds `__torch_function__` only for a list of functions that lacks `torch.sparse.mm`.

    If a later PyTorch moves the method, such functions end the graph.
    """
    try:
        variable = tracer.variables.TorchInGraphFunctionVariable
        is_listed = variable.torch_function_override_enabled
    except AttributeError:
        return
    torch = sys.modules["torch"]
    unlisted = torch.sparse.mm, torch.sparse.addmm, torch.spmm

    def is_overridden(function: Any, frame: Any, arguments: Any, options: Any) -> bool:
        return is_listed(function, frame, arguments, options) or (
            function.value in unlisted and any(_stands_for(each, kind) for each in (*arguments, *options.values()))
        )

    variable.torch_function_override_enabled = is_overridden


def _find_sizes_under_grad() -> None:
    """PyTorch 2.11 looks for a new size, such as an `nnz`, in `vmap`'s tensors but fails on `grad`'s. 2.13 has this."""
    shapes = vars(sys.modules.get("torch.fx.experimental.symbolic_shapes", object))
    if (is_mapped := shapes.get("is_batchedtensor")) and "is_gradtrackingtensor" not in shapes:
        shapes["is_batchedtensor"] = lambda tensor: is_mapped(tensor) or transforms().is_for_gradients(tensor)


def _stands_for(variable: Any, kind: type) -> bool:
    return isinstance(getattr(variable.realize(), "value", None), kind)
