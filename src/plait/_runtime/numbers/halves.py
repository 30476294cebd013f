"""float16 and bfloat16, which are only stored: all arithmetic on them is done in float32.

bfloat16 is the type of ml_dtypes. NumPy gives it the kind "V", and promotes it by other rules than float16.
"""

from collections.abc import Iterable

import numpy as np

from plait._runtime.arrays import DType

FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.type.__name__ in ("float16", "bfloat16")  # `dtype.name` takes microseconds


def is_number(dtype: DType) -> bool:
    """Says whether the type is one of NumPy's own numeric types, or bfloat16."""
    return (dtype.kind in "biufc" and dtype.type.__module__ == "numpy") or is_half(dtype)


def common_dtype(dtypes: Iterable[DType], *numbers: complex) -> DType:
    """Promotes types as NumPy does. bfloat16 ranks as float16 does, and the two together give float32."""
    given = set(dtypes)
    if len(given) == 1 and not numbers and (only := next(iter(given))).isnative:
        return only
    halves = {dtype for dtype in given if is_half(dtype)}
    dtype = np.result_type(*{FLOAT16 if each in halves else each for each in given}, *numbers)
    if dtype != FLOAT16 or not halves:
        return dtype
    return halves.pop() if len(halves) == 1 else FLOAT32
