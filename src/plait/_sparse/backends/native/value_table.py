"""Finds a matrix's distinct values, if a byte can number them. Call while `working`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from plait._runtime.arrays import Array
from plait._runtime.launch import blocks_for, launch
from plait._sparse.kernels import kernel

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

TABLE_SIZE = 256
_SAMPLE = 2048
_SLOT_BITS = 12


def distinct_values(gpu: Gpu, stream: int, values: Array) -> Array | None:
    """On the host, sorted as value_table.cuh expects; None if they are too many.

    A sample settles most matrices at once. Then each pass over all values adds what the table still lacks.
    """
    xp = gpu.xp
    table = _sorted_by_bits(gpu.to_host(values[:: max(len(values) // _SAMPLE, 1)].copy()))
    while len(table) <= TABLE_SIZE:
        slots, on_gpu = xp.asarray(np.full(1 << _SLOT_BITS, -1, np.int32)), xp.asarray(table)
        arguments = values, len(values), on_gpu, len(table), slots, _SLOT_BITS
        launch(gpu, kernel("find_missing", values.dtype), blocks_for(len(values)), stream, *arguments)
        found = gpu.to_host(slots)
        if found.max() < 0:
            return table
        table = _sorted_by_bits(np.concatenate([table, gpu.to_host(values[xp.asarray(found[found >= 0])])]))
    return None


def _sorted_by_bits(values: Array) -> Array:
    words = values.view(np.uint32 if values.itemsize == 4 else np.uint64).reshape(len(values), -1)
    words = words[np.lexsort(words.T[::-1])]
    is_new = np.concatenate([[True], (words[1:] != words[:-1]).any(axis=1)])
    return words[is_new].view(values.dtype)[:, 0]
