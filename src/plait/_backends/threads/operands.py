"""Dense operands as the kernels take them: aligned, in the type of the sums, and with contiguous rows."""

from __future__ import annotations

import numpy as np

from plait._backends.threads import pool
from plait._backends.threads.code import address_of
from plait._backends.threads.jobs import CopyJob, Instance
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, DType

_COPY = Instance("copy")
# A task's tile of both arrays stays in the first cache, whichever way they lie.
_TILE_ELEMENTS, _TILE_SIDE = 2048, 32


def load(instance: Instance) -> int:
    """Gives a kernel's address. It loads all that a run may need besides, so that no run compiles."""
    for shared in (pool.LEAD, pool.SERVE, _COPY):
        address_of(shared)
    return address_of(instance)


def has_contiguous_rows(array: Array) -> bool:
    return array.flags.aligned and (array.ndim == 1 or array.shape[1] < 2 or array.strides[1] == array.itemsize)


def by_rows(array: Array, dtype: DType) -> Array:
    array = array.astype(dtype, copy=False)
    if has_contiguous_rows(array):
        return array
    copy(array, result := np.empty(array.shape, dtype))
    return result


def reals_in(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def row_stride(array: Array) -> int:
    """Gives the stride between rows, counted in real numbers."""
    return array.strides[0] * reals_in(array.dtype) // array.itemsize


def copy(source: Array, target: Array) -> None:
    """Does `target[...] = source`, for arrays of one shape and type that do not overlap."""
    if not (source.size and source.flags.aligned and target.flags.aligned):
        target[...] = source
        return
    source, target = (each if each.ndim == 2 else each[:, None] for each in (source, target))
    rows, columns = source.shape
    across = min(columns, _TILE_SIDE)
    down = _TILE_ELEMENTS // across
    places = source.ctypes.data, *source.strides, target.ctypes.data, *target.strides
    job = CopyJob._make((*places, rows, columns, source.itemsize, down, across))
    pool.run(address_of(_COPY), job, -(-rows // down) * -(-columns // across), pool.threads_for(source.size))


def plain_csr(pattern: Pattern, dtype: DType) -> tuple[Array, Array]:
    return plain(pattern.indptr, dtype), plain(pattern.indices, dtype)


def empty_csr(rows: int, room: int, dtype: DType) -> tuple[Array, Array]:
    """Gives a result's arrays of indices. The kernels write only where each row ends."""
    indptr = np.empty(rows + 1, dtype)
    indptr[0] = 0
    return indptr, np.empty(room, dtype)


def plain(array: Array, dtype: DType | None = None) -> Array:
    """Gives one of a matrix's vectors contiguous and aligned. Only the user's memory can be otherwise."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()
