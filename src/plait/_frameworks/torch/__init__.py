"""Gradients and `torch.compile`. Only `_runtime.pytorch.hook` comes here, and only once a program has PyTorch."""

from plait._frameworks.torch import version  # noqa: F401
from plait._frameworks.torch.blocks import contract_blocks
from plait._frameworks.torch.calls import built, call, with_values
from plait._frameworks.torch.entries import with_gradients
from plait._frameworks.torch.functions import torch_function
from plait._frameworks.torch.saved_matrix import reading_instead, without_gradients
from plait._frameworks.torch.traced import sums
from plait._frameworks.torch.traced_matrix import array_of, changed, nnz_of, outside_the_graph, shape_of

__all__ = [
    "array_of",
    "built",
    "call",
    "changed",
    "contract_blocks",
    "nnz_of",
    "outside_the_graph",
    "reading_instead",
    "shape_of",
    "sums",
    "torch_function",
    "with_gradients",
    "with_values",
    "without_gradients",
]
