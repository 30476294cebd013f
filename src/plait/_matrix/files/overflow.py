"""Refuses finite numbers that would become infinities: in parsing, in converting, or in summing duplicates."""

import numpy as np

from plait._errors import InvalidValueError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.building.ingest import ingest
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array
from plait._runtime.numbers.halves import FLOAT16
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

BEYOND_FLOAT64 = "overflows float64, whose largest number is 1.8e308. If an infinity is meant, write inf."


def check_conversion(raw: RawMatrix, storage: Storage) -> None:
    """Refuses a `storage` that has an infinity or a NaN which comes of finite values in `raw`."""
    data, dtype = raw.data, storage.dtype
    if not len(data):
        return
    # Half of float32's range is within that of bfloat16, and leaves room for rounding.
    safe = float(np.finfo(dtype if dtype == FLOAT16 else sum_dtype(dtype)).max) / 2
    terms = len(data) - storage.pattern.nnz + 1  # the most that any entry is the sum of
    parts = (data.real, data.imag) if data.dtype.kind == "c" else (data,)
    if all(abs(float(end)) * terms <= safe for part in parts for end in (part.min(), part.max())):
        return

    host = ingest(raw, "cpu", dtype, copy=False) if storage.gpu else storage
    finite, assembly = np.nan_to_num(data, nan=0, posinf=0, neginf=0), host.assembly
    overflows = ~np.isfinite(assembly.apply(Place(), finite, dtype))
    if not overflows.any():
        return
    at = int(overflows.argmax())
    run = slice(at, at + 1) if assembly.starts is None else slice(*assembly.starts[at : at + 2])
    given = data[run if assembly.order is None else assembly.order[run]]
    row, column = np.searchsorted(host.pattern.indptr, at, side="right"), host.pattern.indices[at] + 1
    raise InvalidValueError(
        f"the entry of row {row} and column {column}, counted from 1, is {_spelled(given)}, which overflows {dtype}. "
        + ("Scale the values down." if np.finfo(sum_dtype(dtype)).bits == 64 else "Pass a wider dtype=.")
    )


def _spelled(terms: Array) -> str:
    if len(terms) == 1:
        return str(terms[0])
    return f"the sum of {len(terms)} duplicates, {' + '.join(map(str, terms[:3]))}{' + ...' * (len(terms) > 3)}"
