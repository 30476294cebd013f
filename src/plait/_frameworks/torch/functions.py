"""PyTorch's own functions that take a plait matrix. `torch.compile` reads this code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from plait._errors import InvalidTypeError, InvalidValueError
from plait._frameworks.step import Options
from plait._matrix.matrix import SparseMatrix
from plait._ops.multiply import multiply

_REDUCTIONS = {"amax": "max", "amin": "min"}


def torch_function(function: Any, arguments: Sequence[Any], options: Options) -> Any:
    for known, own in _FUNCTIONS:
        if function is known:
            if options.get("out") is not None:
                raise InvalidTypeError("PyTorch's functions take no out= with a plait matrix; use plait.multiply")
            result = own(*arguments, **{key: value for key, value in options.items() if key != "out"})
            return result.contiguous() if isinstance(result, torch.Tensor) else result  # as PyTorch's are, for `view`
    return NotImplemented


# The parameters have PyTorch's names, since a caller may use them.


def _matmul(input: Any, other: Any) -> Any:
    return input @ other


def _mm(input: Any, mat2: Any) -> Any:
    _require_matrices(input, mat2)
    return input @ mat2


def _sparse_mm(sparse: Any, dense: Any, reduce: str = "sum") -> Any:
    _require_matrices(sparse, dense)
    return sparse @ dense if reduce == "sum" else multiply(sparse, dense, reduce=_REDUCTIONS.get(reduce, reduce))


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    _require_matrices(mat1, mat2)
    if _is_own(input) or (_is_own(mat1) and _is_own(mat2)):
        raise InvalidTypeError("addmm takes a plait matrix as one factor only; for sparse terms, write C + A @ B")
    product = multiply(mat1, mat2, alpha=alpha)
    term = input.expand(product.shape)
    # With beta 0, PyTorch passes on no NaN of the term, and gives it a gradient of zeros.
    return product + (term.masked_fill(term.new_ones((), dtype=torch.bool), 0) if beta == 0 else beta * term)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if _is_own(bias) or (bias is not None and _is_own(input) and _is_own(weight)):
        raise InvalidTypeError("linear adds a dense bias to a dense product; for sparse terms, write A @ B.T + C")
    if weight.ndim != 2:
        raise InvalidValueError(f"linear takes a weight of two dimensions, but this has shape {tuple(weight.shape)}")
    if isinstance(input, torch.Tensor) and input.ndim > 2:  # one wide product is faster than a batch
        product = (input.flatten(0, -2) @ weight.T).reshape(*input.shape[:-1], weight.shape[0])
    else:
        product = input @ weight.T
    return product if bias is None else product + bias


def _is_own(operand: Any) -> bool:
    return isinstance(operand, SparseMatrix)


def _require_matrices(left: Any, right: Any) -> None:
    if left.ndim != 2 or right.ndim != 2:
        raise InvalidValueError(
            f"mm and addmm take factors of two dimensions, but these have shapes {tuple(left.shape)} and "
            f"{tuple(right.shape)}; use @ for a vector or a batch"
        )


_FUNCTIONS: tuple[tuple[Any, Any], ...] = (
    (torch.sparse.mm, _sparse_mm),
    (torch.nn.functional.linear, _linear),
    (torch.matmul, _matmul),
    (torch.mm, _mm),
    (torch.spmm, _mm),
    (torch.addmm, _addmm),
    (torch.sparse.addmm, _addmm),
)
