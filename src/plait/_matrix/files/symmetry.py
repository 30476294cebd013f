"""Makes the whole matrix of a file that lists one triangle."""

import numpy as np

from plait._errors import InvalidValueError
from plait._runtime.arrays import Array


def mirrored(rows: Array, columns: Array, values: Array, symmetry: str) -> tuple[Array, Array, Array]:
    """Adds the entries' mirror images. `symmetry` is one of Matrix Market's words."""
    if symmetry == "general":
        return rows, columns, values
    _check_one_triangle(rows, columns, symmetry)
    off = rows != columns
    mirror = values[off]
    if symmetry == "skew-symmetric":
        mirror, impossible = -mirror, ~off & (values != 0)
    elif symmetry == "hermitian":
        mirror, impossible = mirror.conj(), ~off & (values.imag != 0)
    else:
        impossible = np.zeros(0, bool)
    if impossible.any():
        at = impossible.argmax()
        raise InvalidValueError(
            f"the diagonal entry of row {rows[at] + 1} is {values[at]}, which no {symmetry} matrix can have. "
            "Mend the entry or the header."
        )
    return np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]]), np.concatenate([values, mirror])


def _check_one_triangle(rows: Array, columns: Array, symmetry: str) -> None:
    """Refuses a file that lists an entry and its mirror image, which could mean either that value or twice it."""
    lower, upper = rows > columns, rows < columns
    if not (lower.any() and upper.any()):
        return
    # As complex numbers, which hold both indices exactly where a single integer could overflow.
    both = np.intersect1d(rows[lower] + 1j * columns[lower], columns[upper] + 1j * rows[upper])
    if len(both):
        row, column = int(both[0].real) + 1, int(both[0].imag) + 1
        raise InvalidValueError(
            f"the header says {symmetry}, so only one triangle may be listed, but the file has both "
            f"({row}, {column}) and ({column}, {row}). If it lists the whole matrix, change the header to general."
        )
