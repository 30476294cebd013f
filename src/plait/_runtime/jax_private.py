"""The names of JAX that are not part of its stable API, and the releases that have what plait's tracing needs.

They are tested with JAX 0.9 to 0.12.
"""

import sys
from collections.abc import Callable
from typing import Any

from plait._errors import InvalidValueError
from plait._runtime.versions import require_version

OLDEST, NEWEST_TESTED = "0.9", "0.12"
CALLBACK_MODULES = "jax._src.callback", "jax._src.debugging"  # whose functions call a program's callbacks


def too_new(change: object) -> InvalidValueError:
    return InvalidValueError(
        f"JAX {sys.modules['jax'].__version__} is too new for plait to run under jit, grad and vmap ({change}); "
        f"upgrade plait, or install a JAX from {OLDEST} to {NEWEST_TESTED}"
    )


def require_tracing() -> None:
    require_version("JAX", sys.modules["jax"].__version__, OLDEST, "to run under jit, grad and vmap")


def trace_watcher() -> Callable[[], bool]:
    """Gives a function that says whether this thread is under one of JAX's transforms."""
    require_tracing()
    try:
        core = sys.modules["jax._src.core"]
        context, untraced = core.trace_ctx, core.eval_trace
    except (KeyError, AttributeError) as error:
        raise too_new(error) from None
    return lambda: context.trace is not untraced


def keep_with_executable(context: Any, held: object) -> None:
    """Makes the executable that is being lowered hold an object until it is freed, and its last run is over."""
    context.module_context.add_host_callback(held)


def varies_over_devices(aval: Any) -> bool:
    """Says whether it is a value within a `shard_map` that checks along which axes of the mesh values vary."""
    return bool(getattr(aval.mat, "varying", ()) if hasattr(aval, "mat") else getattr(aval, "vma", ()))


def is_on_one_device(context: Any) -> bool:
    """Says whether the program that is being lowered is."""
    return getattr(context.module_context.axis_context, "num_devices", 0) == 1
