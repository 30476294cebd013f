"""`A[...]`, and the other ways to pick entries by their positions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from plait._errors import InvalidIndexError
from plait._execution.entries import Indices, on_entries
from plait._execution.operands import is_sparse
from plait._matrix.entries.routines import Entries, Routines
from plait._matrix.matrix import SparseMatrix, matrix
from plait._matrix.pattern import Pattern
from plait._matrix.vector import vector_of
from plait._ops.entries.arguments import as_matrix, check_format, checked_offset
from plait._ops.entries.elementwise import prune
from plait._ops.entries.keys import Index, checked_key, find_out_of_range, integers, picks
from plait._ops.gather import gathered
from plait._runtime.arrays import Array, describe
from plait._runtime.hook import untraced
from plait._runtime.numbers.sparse_types import index_dtype

_DOING = "indexing a matrix"


def indexed(a: SparseMatrix, key: Any) -> Any:
    if type(key) not in (slice, tuple, int) and (mask := _mask_of_positions(key, a)) is not None:
        return on_entries(_DOING, _at_mask, a, mask)
    rows, columns, new_axis = checked_key(key, a.shape)
    try:
        return _picked(a, rows, columns, new_axis)
    except IndexError as error:
        raise find_out_of_range((rows, columns), a.shape) or error from None


def _picked(a: SparseMatrix, rows: Index, columns: Index, new_axis: int | None) -> Any:
    of_rows = rows.dense.shape if isinstance(rows, Indices) else ()
    of_columns, kinds = columns.dense.shape if isinstance(columns, Indices) else (), (type(rows), type(columns))
    is_outer = of_rows[1:] == (1,) and (len(of_columns) == 1 or of_columns[:1] == (1,))
    has_slice, has_number = range in kinds, int in kinds
    if has_slice and max(len(of_rows), len(of_columns)) > 1:
        raise InvalidIndexError("beside a slice, an index must have one dimension, since a result has two at most")
    if has_slice or is_outer or (has_number and len(of_rows + of_columns) == 1):
        if not has_number:
            return on_entries(_DOING, _submatrix, a, rows, columns)
        line = on_entries(_DOING, _line, a, rows, columns, new_axis == 1)
        return vector_of(line) if new_axis is None else line
    if a._view.transposed:  # which spares the transposition
        a, rows, columns = a.T, columns, rows
    found = on_entries(_DOING, _at_pairs, a, rows, columns)
    return prune(found, 0) if isinstance(found, SparseMatrix) else found


def _submatrix(routines: Routines, a: Entries, rows: Any, columns: Any) -> Entries:
    (height, width), rows, columns = a.pattern.shape, picks(routines, rows), picks(routines, columns)
    if not isinstance(rows, range) or rows != range(height):
        a = routines.take_rows(a, rows)
    return a if isinstance(columns, range) and columns == range(width) else routines.take_columns(a, columns)


def _line(routines: Routines, a: Entries, rows: Any, columns: Any, as_column: bool) -> Entries:
    """Gives a part of one row or column, as a matrix of one row or else of one column."""
    pattern, values = found = _submatrix(routines, a, rows, columns)
    xp, count, index, is_row = routines.xp, pattern.nnz, pattern.indices.dtype, isinstance(rows, int)
    if is_row != as_column:
        return found
    if is_row:
        indptr = xp.searchsorted(pattern.indices, xp.arange(pattern.shape[1] + 1, dtype=index)).astype(index)
        return Entries(Pattern(pattern.shape[::-1], indptr, xp.zeros(count, index), min(count, 1)), values)
    indptr = routines.place.bring(np.array([0, count], index))
    return Entries(Pattern(pattern.shape[::-1], indptr, routines.rows_of(pattern), count), values)


def _at_pairs(routines: Routines, a: Entries, rows: Any, columns: Any) -> Any:
    if isinstance(rows, int) and isinstance(columns, int):
        return routines.look_up(a, picks(routines, rows), picks(routines, columns)).reshape(())
    xp = routines.xp
    arrays = [
        xp.full((), each, np.int64) if isinstance(each, int) else integers(routines, each) for each in (rows, columns)
    ]
    try:
        shape = np.broadcast_shapes(*(each.shape for each in arrays))
    except ValueError:
        raise InvalidIndexError(
            f"two arrays index pairs of a row and a column, but shapes {arrays[0].shape} and {arrays[1].shape} do not "
            "broadcast. For all of these rows with all of these columns, write A[numpy.ix_(rows, columns)]."
        ) from None
    found = routines.look_up(a, *(picks(routines, xp.broadcast_to(each, shape)) for each in arrays))
    if len(shape) == 1:
        return found
    (height, width), index = shape, index_dtype(*shape, len(found))
    indptr, indices = xp.arange(height + 1, dtype=index) * width, xp.arange(len(found), dtype=index) % max(width, 1)
    return Entries(Pattern((height, width), indptr, indices, width if height else 0), found)


def _mask_of_positions(key: Any, a: SparseMatrix) -> SparseMatrix | None:
    """Gives the true positions of a key that is one mask of two dimensions."""
    if getattr(key, "ndim", 0) != 2 and not (isinstance(key, list) and key and isinstance(key[0], list)):
        return None
    if not is_sparse(key):
        if len((dense := describe(key, "the index")).shape) != 2 or dense.dtype.kind != "b":
            return None
        key = matrix(key)
    if key.shape != a.shape:
        raise InvalidIndexError(f"the mask has shape {tuple(key.shape)}, but the matrix has shape {a.shape}")
    return as_matrix(key) != 0


def _at_mask(routines: Routines, a: Entries, mask: Entries) -> Array:
    return routines.look_up(a, routines.rows_of(mask.pattern), mask.pattern.indices)


def diagonal_of(shape: tuple[int, int], k: int) -> tuple[range, range]:
    """Gives the rows and the columns of the diagonal that lies `k` to the right of the main one."""
    rows = range(max(-k, 0), min(shape[0], shape[1] - k))
    return rows, range(rows.start + k, rows.stop + k)


def diagonal_values(routines: Routines, a: Entries, k: int) -> Array:
    return routines.look_up(a, *diagonal_of(a.pattern.shape, k))


def untransposed(a: SparseMatrix, k: Any) -> tuple[SparseMatrix, int]:
    """Gives a matrix that is not transposed, and its diagonal that is diagonal `k` of `a`."""
    k = checked_offset(k, a.shape)
    return (a.T, -k) if a._view.transposed else (a, k)


def diagonal(a: SparseMatrix, k: Any) -> Any:
    return on_entries("reading a matrix's diagonal", diagonal_values, *untransposed(a, k))


def copy(a: SparseMatrix) -> SparseMatrix:
    if not a._any_view.storage.tensor_kind:
        return matrix(a)
    made = gathered(a) if a.ndim > 2 else on_entries("copying a matrix", lambda routines, entries: entries, a)
    if a._any_view.is_whole:
        made._any_view.storage.assembly = a._any_view.storage.assembly
    return made


def by_diagonals(routines: Routines, a: Entries, compare: Any, k: int) -> Entries:
    """Keeps the entries whose diagonal's offset compares so with `k`."""
    return routines.keep(a, compare(a.pattern.indices - routines.rows_of(a.pattern), k))


def _triangle(name: str, a: Any, compare: Any, k: Any, format: object) -> SparseMatrix:
    check_format(format)
    a = as_matrix(a)
    return on_entries(f"taking a matrix's {name}", by_diagonals, a, compare, checked_offset(k, a.shape))


@untraced
def tril(a: Any, k: int = 0, format: str | None = None) -> SparseMatrix:
    """Gives a new matrix of the entries on and below diagonal `k`."""
    return _triangle("tril", a, operator.le, k, format)


@untraced
def triu(a: Any, k: int = 0, format: str | None = None) -> SparseMatrix:
    """Gives a new matrix of the entries on and above diagonal `k`."""
    return _triangle("triu", a, operator.ge, k, format)
