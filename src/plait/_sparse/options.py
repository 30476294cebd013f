"""The rules for a sparse operation's dtype and the work's device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import Dense, DType
from plait._runtime.devices import CPU, device_name, resolve_device
from plait._runtime.halves import common_dtype
from plait._runtime.scalars import VALUE_NAMES, is_value_type, promoted


def result_dtype(operands: DType, out: DType | None, alpha: Any, beta: Any) -> DType:
    """NumPy's promotion. An `out` sets the dtype, if it loses nothing of the operands."""
    dtype = promoted(operands, alpha, beta, has_out=out is not None)
    if out is None or out == dtype:
        return dtype
    if not is_value_type(out) or common_dtype([dtype, out]) != out:
        raise InvalidTypeError(
            f"out is {out}, but with these operands and scalars the result is {dtype}; "
            f"pass an out of that type or a wider one ({VALUE_NAMES})"
        )
    return out


def work_device(asked: object, matrix_device: int, operands: Mapping[str, Dense | None]) -> int:
    places = {name: operand.device for name, operand in operands.items() if operand}
    device = matrix_device
    if asked is not None:
        device = resolve_device(asked, matrix_device if matrix_device != CPU else max(places.values(), default=CPU))
    places["the matrix"] = matrix_device if device == CPU else CPU
    for name, found in places.items():
        if found not in (CPU, device):
            why = "where the matrix is" if asked is None else f"as device={asked!r} asks"
            raise InvalidValueError(
                f"the work is on {device_name(device)}, {why}, but {name} is on {device_name(found)}. "
                f"Pass device='{device_name(found)}', or move {name} to {device_name(device)}."
            )
    return device
