"""Matrices that are made of others: by blocks, and by the Kronecker product."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.entries import on_entries
from plait._execution.operands import is_sparse
from plait._matrix.building.checks import checked_shape
from plait._matrix.entries.routines import Entries, Routines
from plait._matrix.matrix import SparseMatrix
from plait._matrix.vector import SparseVector
from plait._ops.entries.arguments import as_matrix, check_format
from plait._runtime.arrays import as_array, describe
from plait._runtime.hook import untraced
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import matrix_dtype


def _as_block(given: Any) -> SparseMatrix:
    """As in SciPy, a number is a matrix of one element, and a vector is a row."""
    if type(given) is SparseMatrix:
        return given
    if not isinstance(given, SparseVector) and not is_sparse(given):
        dense = describe(as_array(given), "a block")
        given = dense.source.reshape((1, 1, *dense.shape)[-2:]) if len(dense.shape) < 2 else dense.source
    return as_matrix(given)


def _listed(blocks: Any, example: str) -> list[Any]:
    is_iterable = type(blocks) is list or (isinstance(blocks, Iterable) and not is_sparse(blocks))
    if not is_iterable or not (listed := [*blocks]):
        raise InvalidTypeError(f"the blocks must come in a list that is not empty, as in plait.{example}")
    return listed


def _joined(rows: Sequence[Sequence[tuple[SparseMatrix, int]]], width: int, format: object, dtype: Any) -> SparseMatrix:
    """Each row of blocks has its matrices from left to right, with the column at which each starts."""
    check_format(format)
    blocks, starts = zip(*(each for row in rows for each in row), strict=True)
    checked_shape((sum(row[0][0].shape[0] for row in rows), width))

    def compute(routines: Routines, *pieces: Entries) -> Entries:
        if len(pieces) == len(rows):
            return routines.concatenate(pieces, starts, width)
        ends = [*accumulate(map(len, rows), initial=0)]
        joined = [routines.side_by_side(pieces[own], starts[own], width) for own in map(slice, ends, ends[1:])]
        return joined[0] if len(joined) == 1 else routines.concatenate(joined, [0] * len(joined), width)

    common = common_dtype([each.dtype for each in blocks])
    dtype = common if dtype is None else matrix_dtype(common, dtype)
    return on_entries("stacking matrices", compute, *blocks, dtype=dtype)


@untraced
def block(blocks: Any, format: str | None = None, dtype: Any = None) -> SparseMatrix:
    """Gives the matrix of a list of rows of blocks. None stands for a block of zeros."""
    example = "block([[A, B], [None, C]])"
    grid = [_listed(row, example) for row in _listed(blocks, example)]
    if len({len(row) for row in grid}) > 1:
        raise InvalidValueError(f"the rows have {[len(row) for row in grid]} blocks, but must have equally many")
    rows = [{j: _as_block(each) for j, each in enumerate(row) if each is not None} for row in grid]
    firsts: dict[tuple[int, int], tuple[int, int, SparseMatrix]] = {}  # in each row and each column of blocks
    for i, row in enumerate(rows):
        for j, own in row.items():
            for axis, line in enumerate((i, j)):
                first_i, first_j, first = firsts.setdefault((axis, line), (i, j, own))
                if own.shape[axis] != first.shape[axis]:
                    raise InvalidValueError(
                        f"block [{i}][{j}] has shape {own.shape} and block [{first_i}][{first_j}] has shape "
                        f"{first.shape}, but they must have equally many {('rows', 'columns')[axis]}"
                    )
    if not firsts:
        raise InvalidValueError("every block is None, so the matrix has no shape")
    widths = (firsts[1, j][2].shape[1] if (1, j) in firsts else 0 for j in range(len(grid[0])))
    starts = [*accumulate(widths, initial=0)]
    return _joined([[(own, starts[j]) for j, own in row.items()] for row in rows if row], starts[-1], format, dtype)


@untraced
def hstack(blocks: Any, format: str | None = None, dtype: Any = None) -> SparseMatrix:
    """Gives the matrices side by side."""
    return block([_listed(blocks, "hstack([A, B])")], format, dtype)


@untraced
def vstack(blocks: Any, format: str | None = None, dtype: Any = None) -> SparseMatrix:
    """Gives the matrices one below the other."""
    return block([[each] for each in _listed(blocks, "vstack([A, B])")], format, dtype)


@untraced
def block_diag(mats: Any, format: str | None = None, dtype: Any = None) -> SparseMatrix:
    """Gives the matrices along a diagonal."""
    blocks = [*map(_as_block, _listed(mats, "block_diag([A, B])"))]
    *starts, width = accumulate((each.shape[1] for each in blocks), initial=0)
    return _joined([[each] for each in zip(blocks, starts, strict=True)], width, format, dtype)


@untraced
def kron(a: Any, b: Any, format: str | None = None) -> SparseMatrix:
    """Gives the Kronecker product, with an entry for each pair of stored entries."""
    check_format(format)
    a, b = _as_block(a), _as_block(b)
    height, _ = checked_shape((a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]))

    def compute(routines: Routines, left: Entries, right: Entries) -> Entries:
        count = left.pattern.nnz * right.pattern.nnz
        routines.place.require_memory(8 * height + 40 * count, f"a Kronecker product of {count} entries")
        return routines.kron(left, right)

    return on_entries("a Kronecker product", compute, a, b, dtype=common_dtype([a.dtype, b.dtype]))
