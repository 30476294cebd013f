"""cuBLAS's batched product in NumPy, on the emulator's memory. The emulator does not see its reads and writes."""

import ctypes
from types import SimpleNamespace

import numpy as np

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 4: np.complex64, 5: np.complex128}


def _matrices(address, code, leading, jump, batches, rows, columns, operation=0):
    rows, columns = (columns, rows) if operation else (rows, columns)
    assert leading >= rows
    size = np.dtype(_DTYPES[code]).itemsize
    memory = (ctypes.c_char * (size * (jump * (batches - 1) + leading * (columns - 1) + rows))).from_address(address)
    stored = np.ndarray((batches, rows, columns), _DTYPES[code], memory, strides=(size * jump, size, size * leading))
    return [stored, stored.mT, stored.mT.conj()][operation]


def _gemm(handle, first, second, rows, columns, terms, alpha, *arguments):
    a, b, beta, c, batches = arguments[:4], arguments[4:8], arguments[8], arguments[9:13], arguments[13]
    sums = 0 if c[1] == 2 else c[1]  # halves are summed and scaled in float32
    alpha, beta = (_matrices(each, sums, 1, 0, 1, 1, 1)[0, 0, 0] for each in (alpha, beta))
    left, right = _matrices(*a, batches, rows, terms, first), _matrices(*b, batches, terms, columns, second)
    out = _matrices(*c, batches, rows, columns)
    out[...] = alpha * np.matmul(left, right, dtype=_DTYPES[sums]) + (beta * out if beta else 0)


API = SimpleNamespace(
    gemm_strided_batched_ex=_gemm,
    set_stream=lambda handle, stream: None,
    set_workspace=lambda handle, address, nbytes: None,
    ComputeType=SimpleNamespace(COMPUTE_32F=68, COMPUTE_64F=70),
    cuBLASError=OSError,
)
