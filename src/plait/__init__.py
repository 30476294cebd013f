"""Sparse linear algebra and tensor contraction on NVIDIA GPUs and the CPU."""

from importlib import import_module as _import_module

from plait._errors import PlaitError
from plait._imports import when_imported as _when_imported

__all__ = [
    "BlockLayout",
    "BlockTensor",
    "PlaitError",
    "Plan",
    "SparseMatrix",
    "SparseVector",
    "add",
    "as_linear_operator",
    "block",
    "block_diag",
    "diags",
    "distributed",
    "einsum",
    "eye",
    "hstack",
    "kron",
    "linalg",
    "matrix",
    "multiply",
    "plan",
    "qr",
    "read_matrix",
    "sampled_add",
    "sampled_multiply",
    "softmax",
    "svd",
    "tensordot",
    "toolchain",
    "transpose",
    "triangular_solve",
    "tril",
    "triu",
    "unpickle_matrix",
    "vstack",
    "write_matrix",
]

# Each name is imported on first use, so that `import plait` loads neither NumPy nor CUDA.
_HOMES = {
    "Plan": "plait._core.plan",
    "plan": "plait._core.plan",
    "SparseMatrix": "plait._matrix.matrix",
    "matrix": "plait._matrix.matrix",
    "multiply": "plait._ops.multiply",
    "triangular_solve": "plait._ops.solve",
    "sampled_multiply": "plait._ops.sampled",
    "sampled_add": "plait._ops.sampled_add",
    "softmax": "plait._ops.softmax",
    "add": "plait._ops.add",
    "as_linear_operator": "plait._linalg.linear_operator",
    "read_matrix": "plait._matrix.files",
    "block": "plait._ops.entries.stacking",
    "block_diag": "plait._ops.entries.stacking",
    "hstack": "plait._ops.entries.stacking",
    "kron": "plait._ops.entries.stacking",
    "vstack": "plait._ops.entries.stacking",
    "eye": "plait._ops.entries.constructors",
    "diags": "plait._ops.entries.constructors",
    "tril": "plait._ops.entries.indexing",
    "triu": "plait._ops.entries.indexing",
    "write_matrix": "plait._matrix.files",
    "SparseVector": "plait._matrix.vector",
    "einsum": "plait._einsum.einsum",
    "tensordot": "plait._einsum.tensordot",
    "transpose": "plait._einsum.tensordot",
    "BlockLayout": "plait._blocks.layout",
    "BlockTensor": "plait._blocks.tensor",
    "svd": "plait._decompositions.svd",
    "qr": "plait._decompositions.qr",
}

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from plait import distributed, linalg, toolchain
    from plait import nn as nn  # not in `__all__`, since `import *` must work without PyTorch
    from plait._blocks.layout import BlockLayout
    from plait._blocks.tensor import BlockTensor
    from plait._core.plan import Plan, plan
    from plait._decompositions.qr import qr
    from plait._decompositions.svd import svd
    from plait._einsum.einsum import einsum
    from plait._einsum.tensordot import tensordot, transpose
    from plait._linalg.linear_operator import as_linear_operator
    from plait._matrix.files import read_matrix, write_matrix
    from plait._matrix.matrix import SparseMatrix, matrix
    from plait._matrix.vector import SparseVector
    from plait._ops.add import add
    from plait._ops.entries.constructors import diags, eye
    from plait._ops.entries.indexing import tril, triu
    from plait._ops.entries.stacking import block, block_diag, hstack, kron, vstack
    from plait._ops.multiply import multiply
    from plait._ops.sampled import sampled_multiply
    from plait._ops.sampled_add import sampled_add
    from plait._ops.softmax import softmax
    from plait._ops.solve import triangular_solve
del TYPE_CHECKING


def unpickle_matrix(version: int, state: dict[str, object]) -> "SparseMatrix | SparseVector":
    """Makes a matrix from what pickling has stored. Every pickle names this function, so it must stay here."""
    from plait._matrix.pickling import restored

    return restored(version, state)


def _allow_in_torch_load(serialization: object) -> None:
    """`torch.load` calls only functions that are known to be safe. This one checks all that it gets."""
    if allow := getattr(serialization, "add_safe_globals", None):  # before PyTorch 2.4 it calls any
        allow([unpickle_matrix])


_when_imported("torch.serialization", _allow_in_torch_load)


def __getattr__(name: str) -> object:
    if name in ("distributed", "linalg", "nn", "toolchain"):
        return _import_module(f"plait.{name}")
    if name == "__version__":
        return _import_module("importlib.metadata").version("plait")
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
