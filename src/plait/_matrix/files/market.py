"""Matrix Market files. SciPy parses the numbers, from text that has been checked; the symmetry is applied here."""

import gzip
import io
from pathlib import Path

import numpy as np
import scipy.io

from plait._errors import InvalidValueError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.files.market_body import plain_chunks
from plait._matrix.files.market_header import Header, read_header
from plait._runtime.arrays import Array
from plait._runtime.memory import require_host_memory

# Low estimates of the peak, so that only a hopeless file is refused.
_BYTES_AN_ENTRY = 40
_BYTES_A_ROW = 24


def read_market(file: Path) -> RawMatrix:
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with opener(file, "rt", encoding="utf-8-sig", errors="replace") as text:
        header = read_header(text)
        rows, columns = header.shape
        stored = header.entries * (1 if header.symmetry == "general" else 2)
        claim = f"the header claims {rows} x {columns} with {header.entries} entries, which"
        require_host_memory(stored * _BYTES_AN_ENTRY + rows * _BYTES_A_ROW, claim)
        plain = io.BytesIO()
        plain.write(_plain_header(header).encode())
        plain.writelines(plain_chunks(text, header))
    plain.seek(0)
    entries = _coordinate_entries(plain, header) if header.format == "coordinate" else _array_entries(plain, header)
    if header.symmetry != "general":
        entries = _mirrored(*entries, header)
    return RawMatrix("coo", *entries, header.shape)


def _plain_header(header: Header) -> str:
    """Writes the header for SciPy. An array is one column; integers are reals, as they end up, so none overflows."""
    field = header.field if header.field in ("complex", "pattern") else "real"
    rows, columns = header.shape
    sizes = f"{rows} {columns} {header.entries}" if header.format == "coordinate" else f"{header.entries} 1"
    return f"%%MatrixMarket matrix {header.format} {field} general\n{sizes}\n"


def _coordinate_entries(plain: io.BytesIO, header: Header) -> tuple[Array, Array, Array]:
    try:
        read = scipy.io.mmread(plain, spmatrix=False)
    except (ValueError, OverflowError) as error:
        # SciPy's line numbers are those of the plain text: two lines of header, then one for each entry.
        number, _, cause = str(error).removeprefix("Line ").partition(": ")
        if not number.isdecimal():
            raise
        plain.seek(0)
        line = next(line for index, line in enumerate(plain, 1) if index == int(number))
        raise InvalidValueError(
            f"entry {int(number) - 2} is {line.decode().strip()[:80]!r}: {cause.rstrip('.').lower()}. "
            f"The matrix is {header.shape[0]} x {header.shape[1]}, and indices count from 1."
        ) from None
    return read.row, read.col, read.data


def _array_entries(plain: io.BytesIO, header: Header) -> tuple[Array, Array, Array]:
    """Gives the rows, columns and values of a file in array format. Every position is stored, zeros too."""
    rows, columns = header.shape
    dtype = complex if header.field == "complex" else float
    values = scipy.io.mmread(plain)[:, 0] if header.entries else np.empty(0, dtype)
    if header.symmetry == "general":
        at_columns, at_rows = np.divmod(np.arange(rows * columns), max(rows, 1))
        return at_rows, at_columns, values
    at_columns, at_rows = np.triu_indices(rows)
    if header.symmetry == "skew-symmetric":
        given, values = values, np.zeros(len(at_rows), values.dtype)
        values[at_rows != at_columns] = given
    return at_rows, at_columns, values


def _mirrored(rows: Array, columns: Array, values: Array, header: Header) -> tuple[Array, Array, Array]:
    _check_one_triangle(rows, columns, header)
    off = rows != columns
    mirror = values[off]
    if header.symmetry == "skew-symmetric":
        mirror, impossible = -mirror, ~off & (values != 0)
    elif header.symmetry == "hermitian":
        mirror, impossible = mirror.conj(), ~off & (values.imag != 0)
    else:
        impossible = np.zeros(0, bool)
    if impossible.any():
        at = impossible.argmax()
        raise InvalidValueError(
            f"the diagonal entry of row {rows[at] + 1} is {values[at]}, which no {header.symmetry} matrix can have. "
            "Mend the entry or the banner."
        )
    return np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]]), np.concatenate([values, mirror])


def _check_one_triangle(rows: Array, columns: Array, header: Header) -> None:
    """Refuses a file that lists an entry and its mirror image, which could mean either that value or twice it."""
    lower, upper = rows > columns, rows < columns
    if not (lower.any() and upper.any()):
        return
    # As complex numbers, which hold both indices exactly where a single integer could overflow.
    both = np.intersect1d(rows[lower] + 1j * columns[lower], columns[upper] + 1j * rows[upper])
    if len(both):
        row, column = int(both[0].real) + 1, int(both[0].imag) + 1
        raise InvalidValueError(
            f"the banner says {header.symmetry}, so only one triangle may be listed, but the file has both "
            f"({row}, {column}) and ({column}, {row}). If it lists the whole matrix, change the banner to general."
        )
