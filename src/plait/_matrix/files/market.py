"""Matrix Market files. SciPy parses the numbers, a chunk at a time, from text that has been checked."""

import io

import numpy as np
import scipy.io

from plait._errors import InvalidValueError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.files.market_body import plain_chunks
from plait._matrix.files.market_header import Header, read_header
from plait._matrix.files.overflow import BEYOND_FLOAT64
from plait._matrix.files.source import Source
from plait._matrix.files.symmetry import mirrored
from plait._matrix.files.text import Text
from plait._runtime.arrays import Array


def read_market(source: Source) -> RawMatrix:
    text = Text(source)
    header = read_header(text)
    source.expect_matrix(header.shape, header.entries, header.symmetry != "general")
    index = np.int32 if max(header.shape) < 2**31 else np.int64
    rows, columns = np.empty(header.entries, index), np.empty(header.entries, index)
    values, done = np.empty(header.entries, complex if header.field == "complex" else float), 0
    for chunk, count in plain_chunks(text, header):
        part = slice(done, done + count)
        rows[part], columns[part], values[part] = _parsed(chunk, count, done, header)
        _check_infinities(values[part], chunk, done)
        done += count
    if header.format == "array":
        rows, columns, values = _array_entries(values, header)
    return RawMatrix("coo", *mirrored(rows, columns, values, header.symmetry), header.shape)


def _parsed(chunk: bytes, count: int, done: int, header: Header) -> tuple[Array, Array, Array]:
    """Gives the rows, columns and values of the `count` entries that come after the first `done`."""
    field = header.field if header.field in ("complex", "pattern") else "real"  # as integers end up, so none wraps
    rows, columns = header.shape
    start = f"%%MatrixMarket matrix coordinate {field} general\n{rows} {columns} {count}\n".encode()
    # SciPy's reader of arrays would turn -0.0 into 0.0, so their values get a place too.
    body = chunk if header.format == "coordinate" else b"1 1 " + chunk.replace(b"\n", b"\n1 1 ", count - 1)
    try:
        read = scipy.io.mmread(io.BytesIO(start + body), spmatrix=False)
    except (ValueError, OverflowError) as error:
        # SciPy's line numbers are those of the plain text: two lines of header, then one for each entry.
        number, _, cause = str(error).removeprefix("Line ").partition(": ")
        if not number.isdecimal():
            raise
        raise InvalidValueError(
            f"{_entry(chunk, int(number) - 3, done)}: {cause.rstrip('.').lower()}. "
            f"The matrix is {rows} x {columns}, and indices count from 1."
        ) from None
    return read.row, read.col, read.data


def _check_infinities(values: Array, chunk: bytes, done: int) -> None:
    """Refuses an infinity that the text does not spell out, which is what SciPy makes of 1e999."""
    infinities = np.isinf(values.view(float)).reshape(len(values), -1)
    if not infinities.any() or infinities.sum() == (lower := chunk.lower()).count(b"inf"):
        return
    spelled = np.array([line.count(b"inf") for line in lower.splitlines()])
    at = int((infinities.sum(axis=1) > spelled).argmax())
    raise InvalidValueError(f"{_entry(chunk, at, done)}, which {BEYOND_FLOAT64}")


def _entry(chunk: bytes, at: int, done: int) -> str:
    return f"entry {done + at + 1} is {chunk.splitlines()[at].decode().strip()[:80]!r}"


def _array_entries(values: Array, header: Header) -> tuple[Array, Array, Array]:
    """Gives the rows, columns and values of a file in array format. Every position is stored, zeros too."""
    rows, columns = header.shape
    if header.symmetry == "general":
        at_columns, at_rows = np.divmod(np.arange(rows * columns), max(rows, 1))
        return at_rows, at_columns, values
    at_columns, at_rows = np.triu_indices(rows)
    if header.symmetry == "skew-symmetric":
        given, values = values, np.zeros(len(at_rows), values.dtype)
        values[at_rows != at_columns] = given
    return at_rows, at_columns, values
