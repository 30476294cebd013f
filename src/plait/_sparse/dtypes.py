"""The types of values and indices, and how they combine."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import DType
from plait._runtime.launch import C_TYPES

Scalar: TypeAlias = complex  # Python's int, float or complex

VALUE_TYPES = tuple(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128"))
VALUE_NAMES = "float32, float64, complex64 or complex128"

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


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


@cache
def product_dtype(matrix: DType, vector: DType) -> DType:
    if vector.kind not in "biufc" or (dtype := np.result_type(matrix, vector)) not in VALUE_TYPES:
        raise InvalidTypeError(f"the dense operand is {vector}; pass integers, float16, {VALUE_NAMES}")
    return dtype


def kernel_dtype(dtype: DType) -> DType:
    """What a dense operand must be converted to before a kernel can read it."""
    return dtype if dtype in C_TYPES else np.dtype(np.float32)


def is_scalar(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biufc"
    return isinstance(value, int | float | complex)


def plain_scalar(value: Any, name: str) -> Scalar:
    if not is_scalar(value):
        raise InvalidTypeError(f"{name} is a {type(value).__name__}; pass a Python or NumPy number")
    try:
        return complex(value) if np.iscomplexobj(value) else float(value)
    except OverflowError:
        raise InvalidValueError(f"{name} is too large for float64") from None


def scaled_dtype(dtype: DType, *scalars: Any) -> DType:
    """NumPy's rule: Python's numbers can make the result complex, and NumPy's can also widen it."""
    scaled = np.result_type(dtype, *scalars)
    if scaled not in VALUE_TYPES:
        raise InvalidTypeError(f"the scalars make the result {scaled}; use Python numbers, or {VALUE_NAMES}")
    return scaled
