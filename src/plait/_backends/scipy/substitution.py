"""Triangular solves by SciPy's compiled products, run with one array as both operand and result.

A product visits its rows in order, so each row then reads what the rows before it wrote. Row i of a lower triangle
becomes two rows of such a product, on a vector that holds s[0], m[0], s[1], m[1] and so on:

    s[i] = b[i] + the sum over j < i of L[i, j] m[j]
    m[i] = (-1 / L[i, i]) s[i]

So m is -x. Nothing is scaled: every term is one of plain substitution's, and overflows only where that one does.
An upper triangle is a lower one read from its end. A transpose is the same arrays read as columns.

A product with 1 / d is often wrong in the last bit, and a later row may magnify that: 49 (1 / 49) is not 1. So 1 / d is
two entries, a power of two and the rest. The first product is exact, and then so is a quotient that needs no rounding.

SciPy's own `spsolve_triangular` scales by the diagonal, and leaks memory at each call.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.scipy_private import kernels

_FEW_COLUMNS = 3  # real ones, which are quicker one at a time than together


class Coefficients(NamedTuple):
    """This holds a triangle's values, in the order of the substitution."""

    entries: Array  # with the two parts of -1 / d for each d of the diagonal
    diagonal: Array
    divided_rows: Array  # where the product stops for a true division, as 1 / d is out of range

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


class Substitution:
    """This solves with `pattern`, a triangle that stores its whole diagonal. `lower` holds after any transposition."""

    def __init__(self, pattern: Pattern, lower: bool, transposed: bool) -> None:
        size, self._by_columns = pattern.shape[0], transposed
        self._order = slice(None, None, 1 if lower else -1)
        dtype = index_dtype(2 * size + 1, pattern.nnz + size)
        ends = pattern.indptr if lower else pattern.nnz - pattern.indptr[::-1]
        # The diagonal's entry is first in a column and last in a row.
        self._on_diagonal = (ends[:-1] if transposed else ends[1:] - 1).astype(np.intp)
        self._indptr = np.empty(2 * size + 1, dtype)
        self._indptr[::2] = ends + np.arange(size + 1)
        self._indptr[1::2] = self._on_diagonal + np.arange(size) + 2 * transposed
        # A row reads m, and its diagonal's entries read s. A column adds to s, and its diagonal's entries to m.
        indices = np.multiply(pattern.indices[self._order], 2 if lower else -2, dtype=dtype)
        indices += (0 if lower else 2 * size - 2) + (not transposed)
        indices[self._on_diagonal] = of_diagonal = np.arange(transposed, 2 * size, 2, dtype=dtype)
        self._indices = np.insert(indices, self._on_diagonal, of_diagonal)

    @property
    def nbytes(self) -> int:
        return int(self._indptr.nbytes + self._indices.nbytes + self._on_diagonal.nbytes)

    def coefficients(self, values: Array) -> Coefficients:
        diagonal = values[self._order][self._on_diagonal]
        with np.errstate(all="ignore"):  # a zero is refused before any solve
            sizes, least = abs(diagonal), np.finfo(values.dtype).smallest_normal
            most, rest = _reciprocal_in_parts(-diagonal)
        entries = np.insert(values[self._order], self._on_diagonal, rest)
        entries[self._on_diagonal + np.arange(1, len(diagonal) + 1)] = most
        needs_division = (sizes < least) | (sizes > 1 / (16 * least))
        if not _products_read_their_results(values.dtype):
            needs_division[...] = True
        return Coefficients(entries, diagonal, np.flatnonzero(needs_division))

    def solve(self, coefficients: Coefficients, b: Array) -> Array:
        """Gives the solution as a new array. `b` has one or two axes, and the coefficients' type."""
        x = np.empty(b.shape, b.dtype)
        if x.size:
            sides, solutions = (each.reshape(len(b), -1)[self._order] for each in (b, x))
            width = sides.shape[1]
            step = 1 if width <= _FEW_COLUMNS and b.dtype.kind != "c" else width
            with np.errstate(all="ignore"):
                for first in range(0, width, step):
                    self._substitute(coefficients, sides[:, first : first + step], solutions[:, first : first + step])
        return x

    def _substitute(self, coefficients: Coefficients, b: Array, x: Array) -> None:
        entries, diagonal, divided_rows = coefficients
        work = np.zeros((2 * len(b), b.shape[1]), b.dtype)
        add_product = partial(_add_product, self._indptr, self._indices, entries, self._by_columns, work)
        sums, negated, start = work[::2], work[1::2], 0
        sums[...] = b
        for row in divided_rows.tolist():
            reciprocal = 2 * row + (not self._by_columns)  # the product's row or column that is left out
            add_product(start, reciprocal)
            negated[row] = -_quotient(sums[row], diagonal[row])
            start = reciprocal + 1
        add_product(start, len(work))
        if b.dtype.kind == "c":
            np.subtract(0, negated, out=x)
        else:  # a division rounds only once
            np.divide(sums, diagonal[:, None], out=x)


def _reciprocal_in_parts(divisors: Array) -> tuple[Array, Array]:
    """Splits each 1 / d in two. For a real d both have one sign and neither is 0, or an infinite sum would be NaN."""
    if divisors.dtype.kind == "c":  # NumPy too divides these through a reciprocal
        return 1 / divisors, np.zeros_like(divisors)
    fractions, exponents = np.frexp(divisors)
    sizes = abs(fractions)
    is_power = sizes == 0.5  # its reciprocal is exact, so its rest is one that is too small to count
    most = np.ldexp(np.sign(divisors), is_power - exponents)
    return most, most * np.where(is_power, np.finfo(divisors.dtype).eps / 8, (1 - sizes) / sizes)


def _add_product(
    indptr: Array, indices: Array, entries: Array, by_columns: bool, work: Array, start: int, end: int
) -> None:
    """Adds to `work` its product with the rows, or the columns, from `start` to `end`."""
    (size, width), part = work.shape, work[start:end]
    matrix = indptr[start : end + 1], indices, entries
    shape, vectors = ((size, end - start), (part, work)) if by_columns else ((end - start, size), (work, part))
    if width == 1:
        (kernels.csc_matvec if by_columns else kernels.csr_matvec)(*shape, *matrix, *vectors)
    else:
        (kernels.csc_matvecs if by_columns else kernels.csr_matvecs)(*shape, width, *matrix, *vectors)


def _quotient(sums: Array, divisor: Array) -> Array:
    """Divides, after an exact scaling that brings a complex divisor into range: NumPy goes through its reciprocal."""
    if divisor.dtype.kind != "c":
        return sums / divisor
    limits, size = np.finfo(divisor.dtype), abs(divisor)
    scale = 1 / limits.eps if size < limits.smallest_normal else 0.125 if size > 1 / limits.smallest_normal else 1
    return (sums * scale) / (divisor * scale)


@cache
def _products_read_their_results(dtype: DType) -> bool:
    """Tests that SciPy's products read what they wrote, which it does not promise. If not, solves stop at each row."""
    size = 64
    steps, ones = np.arange(size + 1, dtype=np.int32), np.ones(size - 1, dtype)
    as_rows, as_columns = (np.maximum(steps - 1, 0), steps[:-2]), (np.minimum(steps, size - 1), steps[1:-1])
    for by_columns, (indptr, indices) in ((False, as_rows), (True, as_columns)):
        for width in (1, 3):
            work = np.ones((size, width), dtype)
            _add_product(indptr, indices, ones, by_columns, work, 0, size)  # adds each row to the next
            if not (steps[1:] == work.T).all():
                return False
    return True
