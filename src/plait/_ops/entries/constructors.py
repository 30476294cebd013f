"""Matrices that are made of diagonals, and those that get new ones."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.entries import numbers, on_entries
from plait._matrix.building.checks import checked_shape
from plait._matrix.entries.routines import Entries, Routines
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._ops.add import add
from plait._ops.entries.arguments import check_format, checked_offset, with_operand
from plait._ops.entries.indexing import by_diagonals, diagonal_of
from plait._ops.entries.keys import checked_index, find_out_of_range, integers
from plait._runtime.arrays import Array, Dense, DType, describe, framework_of, is_array_like
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.hook import untraced
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import index_dtype, matrix_dtype

_FLOAT64 = np.dtype(np.float64)


def _one_diagonal(routines: Routines, shape: tuple[int, int], k: int, source: Any, dtype: DType) -> Entries:
    """`source` is a number, or an array of one element or of the diagonal's length."""
    xp, index, (rows, columns) = routines.xp, index_dtype(*shape), diagonal_of(shape, k)
    routines.place.require_memory(
        shape[0] * index.itemsize + len(rows) * 2 * dtype.itemsize, f"a matrix of shape {shape}"
    )
    indptr = xp.arange(-rows.start, shape[0] + 1 - rows.start, dtype=index)
    indptr = indptr if len(rows) == shape[0] else xp.clip(indptr, 0, len(rows))
    pattern = Pattern(
        shape, indptr, xp.arange(columns.start, columns.start + len(rows), dtype=index), min(len(rows), 1)
    )
    return Entries(pattern, routines.filled((len(rows),), source, dtype))


@untraced
def eye(
    m: int, n: int | None = None, k: int = 0, dtype: Any = None, format: str | None = None, *, device: Any = None
) -> SparseMatrix:
    """Gives a matrix of m x n, or m x m, with ones on diagonal `k`. By default it is float64 and on the CPU."""
    check_format(format)
    shape = checked_shape((m, m if n is None else n))
    operands = shape, checked_offset(k, shape), 1, matrix_dtype(_FLOAT64, dtype)
    return on_entries("making an identity", _one_diagonal, *operands, device=resolve_device(device, CPU))


@untraced
def diags(
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = None,
    *,
    device: Any = None,
) -> SparseMatrix:
    """Gives a matrix with those diagonals, all stored. With a `shape`, a single number fills its diagonal."""
    check_format(format)
    ks, given = _listed_diagonals(diagonals, offsets)
    if shape is None and not given:
        raise InvalidValueError("with no diagonals, diags needs shape=")
    shape = checked_shape((_length(given[0]) + abs(ks[0]),) * 2 if shape is None else shape)
    lengths = [len(diagonal_of(shape, k)[0]) for k in ks]
    for k, each, length in zip(ks, given, lengths, strict=True):
        if not -shape[0] <= k <= shape[1]:
            raise InvalidValueError(f"a matrix of shape {shape} has no diagonal at offset {k}")
        if len(each.shape) > 1 or 1 != _length(each) < length:
            raise InvalidValueError(
                f"the diagonal at offset {k} of a matrix of shape {shape} takes one number or {length}, but got an "
                f"array of shape {each.shape}"
            )
    dtype = matrix_dtype(common_dtype([each.dtype for each in given] or [_FLOAT64]), dtype)

    def compute(routines: Routines, *arrays: Array) -> Entries:
        pieces = [
            _one_diagonal(routines, shape, k, array.reshape(-1)[:length], dtype)
            for k, array, length in sorted(zip(ks, arrays, lengths, strict=True), key=lambda each: each[0])
        ] or [_one_diagonal(routines, shape, shape[1], 0, dtype)]
        return pieces[0] if len(pieces) == 1 else routines.side_by_side(pieces, [0] * len(pieces), shape[1])

    device = resolve_device(device, max((each.device for each in given), default=CPU))
    return on_entries("making a matrix of diagonals", compute, *given, device=device)


def _length(diagonal: Dense) -> int:
    return diagonal.shape[0] if diagonal.shape else 1


def _listed_diagonals(diagonals: Any, offsets: Any) -> tuple[list[int], list[Dense]]:
    if not framework_of(diagonals) and is_array_like(diagonals):
        diagonals = describe(diagonals, "diagonals").source
    is_one = not isinstance(offsets, Sequence) and not getattr(offsets, "ndim", 0)
    try:
        ks = [operator.index(each) for each in ([offsets] if is_one else offsets)]
        is_array = framework_of(diagonals) and diagonals.ndim < 2
        is_flat = is_one and (is_array or np.isscalar(diagonals) or not len(diagonals) or np.isscalar(diagonals[0]))
        listed = [diagonals] if is_flat else [*diagonals]
    except TypeError:
        raise InvalidTypeError("diags takes one diagonal and an integer offset, or a list of each") from None
    if len(listed) != len(ks) or len({*ks}) < len(ks):
        raise InvalidValueError(
            f"diags needs another offset for each of its {len(listed)} diagonals, but got {offsets!r}"
        )
    return ks, [numbers(each, "a diagonal") for each in listed]


def with_diagonal(a: SparseMatrix, d: Any, k: Any) -> SparseMatrix:
    (dtype, d), k = with_operand(a.dtype, d, "the diagonal"), checked_offset(k, a.shape)
    if getattr(d, "shape", ()) not in ((), (length := len(diagonal_of(a.shape, k)[0]),)):
        raise InvalidValueError(
            f"diagonal {k} of a matrix of shape {a.shape} takes a number or an array of shape ({length},), but got "
            f"shape {d.shape}"
        )
    doing, device = "setting a diagonal", a._view.storage.device
    new = on_entries(doing, _one_diagonal, a.shape, k, d, dtype, device=device)
    return add(on_entries(doing, by_diagonals, a, operator.ne, k), new)


def with_identity_rows(a: SparseMatrix, rows: Any, columns: bool) -> SparseMatrix:
    if a._view.shape[0] != a.shape[1]:
        raise InvalidValueError(f"only a square matrix can have rows of the identity, but this has shape {a.shape}")
    index = checked_index(rows, 0, a.shape)
    if error := find_out_of_range((index, 0), a.shape):
        raise error

    def is_picked(routines: Routines, picked: Any) -> Array:
        marks = routines.xp.zeros(a.shape[0], bool)
        if isinstance(picked, range):
            picked = routines.xp.arange(picked.start, picked.stop, picked.step)
        marks[picked if isinstance(picked, int) else integers(routines, picked)] = True
        return marks

    def others(routines: Routines, entries: Entries, picked: Any) -> Entries:
        stays, pattern = ~is_picked(routines, picked), entries.pattern
        mask = stays[routines.rows_of(pattern)]
        return routines.keep(entries, mask & stays[pattern.indices] if columns else mask)

    def ones(routines: Routines, picked: Any) -> Entries:
        return routines.keep(_one_diagonal(routines, a.shape, 0, 1, a.dtype), is_picked(routines, picked))

    doing = "setting rows of the identity"
    return add(on_entries(doing, others, a, index), on_entries(doing, ones, index, device=a._view.storage.device))
