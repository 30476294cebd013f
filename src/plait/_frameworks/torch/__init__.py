"""Gradients and `torch.compile`. Only `_runtime.hook` comes here, and only once a program has PyTorch."""

from plait._frameworks.torch import version  # noqa: F401
from plait._frameworks.torch.blocks import contract_blocks
from plait._frameworks.torch.calls import built, call, described, with_values
from plait._frameworks.torch.constants import on_constants, on_plain_tensors
from plait._frameworks.torch.entries import as_constant, with_gradients
from plait._frameworks.torch.fast_steps import fast_step
from plait._frameworks.torch.functions import torch_function
from plait._frameworks.torch.saved_matrix import from_values, reading_instead, without_gradients
from plait._frameworks.torch.traced import sums
from plait._frameworks.torch.traced_matrix import array_of, changed, nnz_of, outside_the_graph, shape_of
from plait._frameworks.torch.wrapped import any_transformed, suspended

__all__ = [
    "any_transformed",
    "array_of",
    "as_constant",
    "built",
    "call",
    "changed",
    "contract_blocks",
    "described",
    "fast_step",
    "from_values",
    "nnz_of",
    "on_constants",
    "on_plain_tensors",
    "outside_the_graph",
    "reading_instead",
    "shape_of",
    "sums",
    "suspended",
    "torch_function",
    "with_gradients",
    "with_values",
    "without_gradients",
]
