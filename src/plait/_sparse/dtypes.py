"""The types of values and indices, and how they combine."""

from functools import cache
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError
from plait._runtime.arrays import DType
from plait._runtime.scalars import VALUE_NAMES, VALUE_TYPES

# Short of 2^31, since kernels, cuSPARSE's too, round counts up to whole tiles.
_MOST_IN_INT32 = 2**31 - 2**20


def index_dtype(*counts: int) -> DType:
    return np.dtype(np.int32 if max(counts) <= _MOST_IN_INT32 else np.int64)


def matrix_dtype(found: DType, asked: Any) -> DType:
    """The dtype of a matrix made from values of type `found`, under the option `dtype=`."""
    if asked is None:
        dtype = np.dtype(np.float64) if found.kind in "biu" else found
        if dtype not in VALUE_TYPES:
            raise InvalidTypeError(f"the matrix's values are {found}; convert them with dtype=, to {VALUE_NAMES}")
        return dtype
    try:
        dtype = np.dtype(str(asked).removeprefix("torch.") if type(asked).__module__ == "torch" else asked)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidTypeError(f"dtype={asked!r} is not a dtype; use {VALUE_NAMES}") from None
    if dtype not in VALUE_TYPES:
        raise InvalidTypeError(f"dtype={dtype} is not supported; use {VALUE_NAMES}")
    check_convertible(found, dtype)
    return dtype


def check_convertible(found: DType, dtype: DType) -> None:
    if found.kind not in "biufc":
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
    """What a result of `dtype` is summed in, before it is rounded once."""
    return np.dtype(np.float32) if dtype_name(dtype) in ("float16", "bfloat16") else dtype


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


@cache
def product_dtype(matrix: DType, vector: DType) -> DType:
    if vector.kind not in "biufc" or (dtype := np.result_type(matrix, vector)) not in VALUE_TYPES:
        raise InvalidTypeError(f"the dense operand is {vector}; pass integers, float16, {VALUE_NAMES}")
    return dtype


def kernel_dtype(dtype: DType) -> DType:
    """What a dense operand must be converted to before a kernel can read it."""
    return dtype if dtype in VALUE_TYPES or dtype.kind in "biu" else np.dtype(np.float32)
