"""Selects, converts, scales and conjugates values. On a GPU a kernel of ours does it, to keep subnormal numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from plait._kernels import kernel
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import blocks_for, pack
from plait._runtime.numbers.scalars import Scalar, is_value_type, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.numbers.subnormals import is_flushed
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


def converted(
    place: Place, values: Array, dtype: DType, scale: Scalar = 1.0, conjugate: bool = False, order: Array | None = None
) -> Array:
    """Takes a vector's values at `order`, converts, scales, then conjugates. Call while `allocating`.

    It gives `values` itself if nothing is to be done.
    """
    if order is not None and not (place.gpu and is_value_type(values.dtype)):
        values, order = values.take(order), None
    may_flush = place.gpu and values.dtype != dtype and (is_flushed(values.dtype) or is_flushed(dtype))
    if order is None and scale == 1 and not conjugate and not (may_flush and is_value_type(values.dtype)):
        return values if values.dtype == dtype else values.astype(dtype)
    if not place.gpu:
        scaled = scale_in_place(values.astype(sum_dtype(dtype)), scale)
        return (scaled.conj() if conjugate else scaled).astype(dtype, copy=False)
    result = place.xp.empty(len(values if order is None else order), dtype)
    if len(result):
        selecting_launch(place.gpu, result, values, [order, None, None], scale, conjugate)(place.stream)
    return result


def summed(place: Place, values: Array, dtype: DType, order: Array, starts: Array) -> Array:
    """Sums the values that each run of `order` names, along the last axis. Call while `allocating`."""
    if not place.gpu:
        terms = values.take(order, axis=-1).astype(sum_dtype(dtype), copy=False)
        return np.add.reduceat(terms, starts[:-1], axis=-1).astype(dtype, copy=False)
    # CuPy's reduceat subtracts running sums, which loses digits and spreads a NaN to every later entry.
    values = values if is_value_type(values.dtype) else values.astype(sum_dtype(dtype))
    result = place.xp.empty((*values.shape[:-1], len(starts) - 1), dtype)
    selecting_launch(place.gpu, result, values, [order, starts, None], 1.0, False)(place.stream)
    return result


def selecting_launch(
    gpu: Gpu, target: Array, source: Array, selection: list[Array | None], scale: Scalar, conjugate: bool
) -> Callable[[int], None]:
    """Gives a function of the stream that fills `target`, which is not empty, as select.cu says.

    Both arrays are vectors, or have a row for each matrix of a batch.
    """
    index = np.dtype(np.int32) if selection[0] is None else selection[0].dtype
    read, (matrices, count) = [source, *(0, *source.strides)[-2:]], (1, *target.shape)[-2:]
    arguments = pack(gpu, [target, matrices, count, read, selection, float(scale.real), float(scale.imag), conjugate])
    return gpu.launcher(kernel("select_values", index, source.dtype, target.dtype), blocks_for(target.size), arguments)
