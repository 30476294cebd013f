"""The types of a contraction's result, of its sums, and of its scalars."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import DType, describe
from plait._runtime.numbers.halves import FLOAT32, common_dtype, is_half, is_number
from plait._runtime.numbers.scalars import Factor, factor_of, is_scalar, planned_factor

# cudaDataType_t
LIBRARY_CODES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}


def require_numbers(dtype: DType, name: str) -> None:
    if not is_number(dtype):
        raise InvalidTypeError(f"{name} is an array of {dtype}; pass numbers of one of NumPy's types, or bfloat16")


@cache
def accumulator_dtype(dtype: DType) -> DType:
    """Gives the type that a kernel adds in. Booleans take float32: a count never returns to 0, so it acts as `or`."""
    if dtype.kind in "iu":
        return np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
    return FLOAT32 if dtype.kind == "b" or is_half(dtype) else dtype


class Types(NamedTuple):
    operands: DType  # in which they are multiplied and summed
    result: DType  # which the scalars may have widened


def types_for(operands: Sequence[DType], out: DType | None, alpha: Any, beta: Any) -> Types:
    """Gives both types. An `out` sets both if it loses nothing; a scalar then counts only by kind, as Python's do."""
    dtypes, numbers = [*operands], []
    for name, value in {"alpha": alpha, "beta": beta}.items():
        factor = factor_of(value, name)
        if type(value) in (bool, int, float, complex):
            changes_nothing = (isinstance(value, int) and value in (0, 1)) or (name == "beta" and not factor)
            numbers += [] if changes_nothing else [type(value)(1)]
            continue
        kind = np.asarray(value).dtype if is_scalar(value) else describe(value, name).dtype
        if out is None:
            dtypes.append(kind)
        else:
            numbers.append(kind.type(1).item())
    dtype = common_dtype(dtypes, *numbers)
    if out is None:
        return Types(common_dtype(operands), dtype)
    require_numbers(out, "out")
    if common_dtype([*dtypes, out], *numbers) != out:
        raise InvalidTypeError(
            f"out is {out}, but with these operands and scalars the result is {dtype}; "
            "pass an out of that type or a wider one"
        )
    return Types(out, out)


def scalar_for(dtype: DType, device: int, value: Any, name: str) -> Factor:
    """Gives alpha or beta for a result of `dtype`. For integers it is exact, and read on the host."""
    if dtype.kind not in "biu":
        return planned_factor(value, name, dtype, device)
    factor_of(value, name)  # refuses what is no number
    whole = value.item() if hasattr(value, "item") else value
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (low <= whole.real <= high and whole == int(whole.real)):
        raise InvalidValueError(f"{name}={whole} does not fit the result, which is {dtype}; use wider operands")
    return int(whole.real)


class HostScalars:
    """This holds alpha and beta in host memory, where libraries read them during a call."""

    def __init__(self, dtype: DType) -> None:
        self._values = np.zeros(2, dtype)
        self.alpha = self._values.ctypes.data
        self.beta = self.alpha + dtype.itemsize
        self.is_double = dtype in (np.float64, np.complex128)

    def set(self, alpha: complex, beta: complex) -> None:
        self._values[0], self._values[1] = alpha, beta
