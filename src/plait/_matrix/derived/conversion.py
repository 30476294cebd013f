"""Converts, scales and conjugates a vector of values. On a GPU a kernel of ours does it, to keep subnormal numbers."""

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
    """Takes the values at `order`, converts, scales, then conjugates. Call while `allocating`.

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
        selecting_launch(place.gpu, result, values, order, scale, None, conjugate)(place.stream)
    return result


def selecting_launch(
    gpu: Gpu, target: Array, source: Array, order: Array | None, scale: Scalar, rules: Array | None, conjugate: bool
) -> Callable[[int], None]:
    """Gives a function of the stream that fills `target`, which is not empty, as select.cu says."""
    index = np.dtype(np.int32) if order is None else order.dtype
    changes = float(scale.real), float(scale.imag), rules, conjugate
    arguments = pack(gpu, [target, len(target), source, source.strides[0], order, *changes])
    return gpu.launcher(kernel("select_values", index, source.dtype, target.dtype), blocks_for(len(target)), arguments)
