"""The types of values and indices, and how they combine."""

from functools import cache
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError
from plait._runtime.arrays import DType
from plait._runtime.numbers.halves import FLOAT32, common_dtype, is_half, is_number
from plait._runtime.numbers.scalars import VALUE_NAMES, is_value_type

# Short of 2^31, since kernels, cuSPARSE's too, round counts up to whole tiles.
_MOST_IN_INT32 = 2**31 - 2**20
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def index_dtype(*counts: int) -> DType:
    return _INT32 if max(counts) <= _MOST_IN_INT32 else _INT64


def matrix_dtype(found: DType, asked: Any) -> DType:
    """Gives the dtype of a matrix made from values of type `found`, under the option `dtype=`."""
    if asked is None:
        dtype = np.dtype(np.float64) if found.kind in "biu" else found
        if not is_value_type(dtype):
            raise InvalidTypeError(f"the matrix's values are {found}; convert them with dtype=, to {VALUE_NAMES}")
        return dtype
    try:
        dtype = named_dtype(asked)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidTypeError(f"dtype={asked!r} is not a dtype; use {VALUE_NAMES}") from None
    if not is_value_type(dtype):
        raise InvalidTypeError(f"dtype={dtype} is not supported; use {VALUE_NAMES}")
    check_convertible(found, dtype)
    return dtype


def named_dtype(asked: Any) -> DType:
    name = str(asked).removeprefix("torch.") if type(asked).__module__ == "torch" else asked
    if isinstance(name, str) and name == "bfloat16":
        from ml_dtypes import bfloat16  # few programs need it

        return np.dtype(bfloat16)
    return np.dtype(name)


def check_convertible(found: DType, dtype: DType) -> None:
    if found.kind not in "biufc" and not is_half(found):
        raise InvalidTypeError(f"the values must be numbers, but they are {found}")
    if found.kind == "c" and dtype.kind != "c":
        raise InvalidTypeError(
            f"the values are {found}, and a {dtype} matrix would drop their imaginary parts; "
            "use a complex matrix, or pass the real parts"
        )


@cache  # NumPy takes several microseconds
def dtype_name(dtype: DType) -> str:
    return str(dtype)


def sum_dtype(dtype: DType) -> DType:
    """Gives the type in which a result of `dtype` is summed, before it is rounded once."""
    return FLOAT32 if is_half(dtype) else dtype


@cache
def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


@cache
def product_dtype(matrix: DType, vector: DType) -> DType:
    if not is_number(vector) or not is_value_type(dtype := common_dtype([matrix, vector])):
        raise InvalidTypeError(f"the dense operand is {vector}; pass integers, {VALUE_NAMES}")
    return dtype


@cache
def sampled_dtype(matrix: DType, u: DType, v: DType) -> DType:
    """Gives a sampled product's type. The matrix's own type counts only if U and V are integers or halves."""
    with_matrix, own = product_dtype(product_dtype(matrix, u), v), common_dtype([u, v])
    return own if is_value_type(own) and not is_half(own) else with_matrix
