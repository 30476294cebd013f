"""JAX's `jit`, `grad` and `vmap`. Only `_runtime.hook` comes here, and only while JAX is tracing."""

from plait._runtime.jax_private import too_new

try:
    from plait._frameworks.jax import rules  # noqa: F401
    from plait._frameworks.jax.calls import any_traced, built, call, converted, with_values
    from plait._frameworks.jax.changes import require_unchanged
    from plait._frameworks.jax.constants import call_untraced, on_constants
    from plait._frameworks.jax.entries import as_constant, described, with_gradients
except (ImportError, AttributeError) as error:
    raise too_new(error) from error

__all__ = [
    "any_traced",
    "as_constant",
    "built",
    "call",
    "call_untraced",
    "converted",
    "described",
    "on_constants",
    "require_unchanged",
    "with_gradients",
    "with_values",
]
