"""Sums, means, extremes and counts, of rows, of columns and of the whole. The zeros that are not stored count."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from plait._errors import InvalidValueError
from plait._execution.entries import on_entries
from plait._matrix.entries.routines import Entries, Reduction, Routines
from plait._matrix.matrix import SparseMatrix
from plait._ops.entries.indexing import diagonal_values, untransposed
from plait._runtime.arrays import Array
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import matrix_dtype

_REDUCTIONS = {
    "sum": Reduction.SUM,
    "mean": Reduction.SUM,
    "max": Reduction.MAX,
    "min": Reduction.MIN,
    "count_nonzero": Reduction.COUNT,
}


def checked_axis(axis: Any) -> int | None:
    if axis is None or (type(axis) is int and 0 <= axis < 2):
        return axis
    axes = axis if isinstance(axis, tuple) else (axis,)
    are_axes = all(isinstance(each, int | np.integer) and type(each) is not bool and -2 <= each < 2 for each in axes)
    if not axes or not are_axes or len({each % 2 for each in axes}) < len(axes):
        raise InvalidValueError(f"axis={axis!r} is not an axis of a matrix; pass 0, 1, -1, -2, or None for both")
    return None if len(axes) == 2 else int(axes[0]) % 2


def reduce(a: SparseMatrix, name: str, axis: Any, dtype: Any = None, out: Any = None) -> Any:
    reduction, axis, own = _REDUCTIONS[name], checked_axis(axis), a.dtype
    dtype = own if dtype is None else matrix_dtype(own, dtype)
    terms = math.prod(a.shape) if axis is None else a.shape[axis]
    if not terms and name in ("max", "min"):
        raise InvalidValueError(f"a matrix of shape {a.shape} has no {name} for axis={axis}: there are no elements")
    if a._view.transposed:
        a, axis = a.T, None if axis is None else 1 - axis
    scale = 1.0 if name != "mean" else 1 / terms if terms else math.nan

    def compute(routines: Routines, entries: Entries) -> Array:
        if axis is not None:
            routines.place.require_memory(8 * a.shape[1 - axis], f"the {name} of a matrix of shape {a.shape}")
        found = routines.reduced(reduction, entries, axis)
        if not is_count and (scale != 1 or dtype != found.dtype):
            found = routines.converted(found, dtype, scale)
        return found.reshape(()) if axis is None else found

    is_count, summed_in = name == "count_nonzero", own if dtype is own else common_dtype([own, dtype])
    result = on_entries(f"the {name} of a matrix", compute, a, dtype=summed_in, has_gradient=not is_count)
    if out is None:
        return int(result) if is_count and axis is None else result
    if getattr(out, "shape", None) != result.shape:
        raise InvalidValueError(f"out must be an array of the result's shape, {tuple(result.shape)}")
    out[...] = result
    return out


def trace(a: SparseMatrix, offset: Any) -> Any:
    def compute(routines: Routines, entries: Entries, k: int) -> Array:
        return routines.converted(routines.total(diagonal_values(routines, entries, k)), a.dtype).reshape(())

    return on_entries("the trace of a matrix", compute, *untransposed(a, offset))
