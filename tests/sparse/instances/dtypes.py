"""The types for which the tests compile kernels."""

import ml_dtypes
import numpy as np

I32, I64, U8, F32, F64, C64, C128 = map(np.dtype, ["i4", "i8", "u1", "f4", "f8", "c8", "c16"])
VALUES = [F32, F64, C64, C128]
INDEX_PAIRS = [(I32, I32), (I32, I64), (I64, I32), (I64, I64)]
PRODUCTS = [*((each,) * 3 for each in VALUES), (F64, C128, C128), (C64, F64, C128), (F32, np.dtype(bool), C64)]

HALVES = [(each,) * 3 for each in map(np.dtype, ["f2", ml_dtypes.bfloat16])]
MIXED_HALVES = [(F32, HALVES[0][0], F32), (HALVES[1][0], U8, HALVES[1][0]), (HALVES[0][0], C64, C64)]
ALL_PRODUCTS = PRODUCTS + HALVES + MIXED_HALVES
STORED = [*VALUES, *(each for each, _, _ in HALVES)]
