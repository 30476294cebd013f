"""Sparse linear algebra and tensor contraction on NVIDIA GPUs and the CPU."""

from importlib import import_module as _import_module

from plait._errors import PlaitError

__all__ = [
    "PlaitError",
    "Plan",
    "SparseMatrix",
    "add",
    "as_linear_operator",
    "distributed",
    "einsum",
    "matrix",
    "multiply",
    "plan",
    "read_matrix",
    "sampled_multiply",
    "toolchain",
    "triangular_solve",
]

# Each name is imported on first use, so that `import plait` loads neither NumPy nor CUDA.
_HOMES = {
    "Plan": "plait._planning.plan",
    "plan": "plait._planning.plan",
    "SparseMatrix": "plait._sparse.matrix",
    "matrix": "plait._sparse.matrix",
    "multiply": "plait._sparse.operations",
    "triangular_solve": "plait._sparse.operations",
    "sampled_multiply": "plait._sparse.operations",
    "add": "plait._sparse.operations",
    "as_linear_operator": "plait._sparse.linear_operator",
    "read_matrix": "plait._sparse.files",
    "einsum": "plait._tensor.einsum",
}

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from plait import distributed, toolchain
    from plait._planning.plan import Plan, plan
    from plait._sparse.files import read_matrix
    from plait._sparse.linear_operator import as_linear_operator
    from plait._sparse.matrix import SparseMatrix, matrix
    from plait._sparse.operations import add, multiply, sampled_multiply, triangular_solve
    from plait._tensor.einsum import einsum
del TYPE_CHECKING


def __getattr__(name: str) -> object:
    if name in ("distributed", "toolchain"):
        return _import_module(f"plait.{name}")
    if name == "__version__":
        return _import_module("importlib.metadata").version("plait")
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
