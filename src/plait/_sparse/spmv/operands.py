"""Checks the operands of a product, and works out its dtype and device."""

from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import Dense, DType
from plait._runtime.devices import CPU, device_name, resolve_device
from plait._sparse.dtypes import VALUE_NAMES, VALUE_TYPES, plain_scalar, product_dtype, scaled_dtype
from plait._sparse.view import View

PLAIN_REALS = (int, float)


def check_shapes(view: View, x: Dense, y: Dense | None) -> None:
    rows, columns = view.shape
    if x.shape != (columns,):
        if len(x.shape) != 1:
            advice = "plait multiplies by one-dimensional vectors only"
        else:
            advice = "check its length" if x.shape != (rows,) else "for the transposed product, use the matrix's .T"
        raise InvalidValueError(
            f"a matrix of shape {view.shape} takes a vector of shape ({columns},), but this one has shape "
            f"{x.shape}; {advice}"
        )
    if y and y.shape != (rows,):
        raise InvalidValueError(
            f"out has shape {y.shape}, but a matrix of shape {view.shape} gives a vector of shape ({rows},)"
        )


def result_dtype(view: View, x: Dense, y: Dense | None, alpha: Any, beta: Any) -> DType:
    """NumPy's promotion. An `out` sets the dtype, if it loses nothing of the matrix and x."""
    dtype = product_dtype(view.dtype, x.dtype)
    if type(alpha) not in PLAIN_REALS or type(beta) not in PLAIN_REALS:
        scalars = plain_scalar(alpha, "alpha"), plain_scalar(beta, "beta")
        dtype = scaled_dtype(dtype, *(scalars if y else (alpha, beta)))
    if not y or y.dtype == dtype:
        return dtype
    if y.dtype not in VALUE_TYPES or not np.can_cast(dtype, y.dtype):
        raise InvalidTypeError(
            f"out is {y.dtype}, but the product of a {view.dtype} matrix and a {x.dtype} vector with these scalars "
            f"is {dtype}; pass an out of that type or a wider one ({VALUE_NAMES})"
        )
    return y.dtype


def work_device(asked: object, matrix_device: int, x: Dense, y: Dense | None) -> int:
    y_device = y.device if y else CPU
    if asked is None:
        if x.device == matrix_device and y_device in (CPU, matrix_device):
            return matrix_device
        device = matrix_device
    else:
        device = resolve_device(asked, matrix_device if matrix_device != CPU else max(x.device, y_device))
    places = {"x": x.device, "out": y_device, "the matrix": matrix_device if device == CPU else CPU}
    for name, found in places.items():
        if found not in (CPU, device):
            why = "where the matrix is" if asked is None else f"as device={asked!r} asks"
            raise InvalidValueError(
                f"the work is on {device_name(device)}, {why}, but {name} is on {device_name(found)}. "
                f"Pass device='{device_name(found)}', or move {name} to {device_name(device)}."
            )
    return device


def overlap(x: Dense, y: Dense) -> bool:
    """Whether two addressable vectors may share memory. Columns of one array interleave, and do not."""
    x_address, x_stride, y_address, y_stride = x.address, x.stride, y.address, y.stride
    x_end, y_end = x_address + x_stride * (x.shape[0] - 1), y_address + y_stride * (y.shape[0] - 1)
    x_low, x_high = (x_address, x_end) if x_stride >= 0 else (x_end, x_address)
    y_low, y_high = (y_address, y_end) if y_stride >= 0 else (y_end, y_address)
    if x_high + x.dtype.itemsize <= y_low or y_high + y.dtype.itemsize <= x_low:
        return False
    if x_stride and abs(x_stride) == abs(y_stride):
        return not x.dtype.itemsize <= (y_low - x_low) % abs(x_stride) <= abs(x_stride) - y.dtype.itemsize
    return True


def is_packed(vector: Dense) -> bool:
    return not vector.address or (vector.stride == vector.dtype.itemsize and not vector.address % 16)
