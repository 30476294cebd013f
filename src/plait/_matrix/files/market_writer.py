"""Writes Matrix Market's coordinate format. SciPy prints the numbers, in the fewest digits that read back exactly."""

import io
import re
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse

from plait._runtime.arrays import Array

_ENTRIES_A_CHUNK = 1 << 19
_HEADER = re.compile(rb"(?:%.*\n)+.*\n")
_NAN = re.compile(rb"-?nan", re.IGNORECASE)


def write_market(file: IO[bytes] | io.BufferedIOBase, a: Any) -> None:
    """Writes a SciPy matrix. The header is plait's own, since SciPy calls every matrix without entries real."""
    a = a.tocoo(copy=False)
    field, dtype = ("complex", np.complex128) if a.dtype.kind == "c" else ("real", np.float64)
    file.write(f"%%MatrixMarket matrix coordinate {field} general\n{a.shape[0]} {a.shape[1]} {a.nnz}\n".encode())
    for start in range(0, a.nnz, _ENTRIES_A_CHUNK):
        part = slice(start, start + _ENTRIES_A_CHUNK)
        # In double precision, since the shortest digits of a float32 are another number to whoever reads a float64.
        with np.errstate(invalid="ignore"):  # a signalling NaN
            values = a.data[part].astype(dtype)
        file.write(_lines(a.row[part], a.col[part], values, a.shape))


def _lines(rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> bytes:
    printed = io.BytesIO()
    scipy.io.mmwrite(printed, scipy.sparse.coo_array((values, (rows, columns)), shape=shape), symmetry="general")
    lines, numbers = printed.getvalue(), values.view(np.float64)
    header = _HEADER.match(lines)
    assert header
    lines, is_negative = lines[header.end() :], np.signbit(numbers[np.isnan(numbers)])
    if not is_negative.any():
        return lines
    signs = iter(is_negative.tolist())  # SciPy reads a NaN's sign, but does not print it
    return _NAN.sub(lambda _: b"-NaN" if next(signs) else b"NaN", lines)
