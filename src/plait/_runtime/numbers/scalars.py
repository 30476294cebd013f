"""alpha and beta: numbers, or arrays of one element. Those on a GPU are read there, by the kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import Array, Dense, DType, StreamFramework, describe, framework_of
from plait._runtime.devices import CPU, device_name
from plait._runtime.numbers.halves import common_dtype, is_half

Scalar: TypeAlias = complex  # Python's int, float or complex

REALS = (float, int)  # as scalars, they never change a result's type
NUMBERS = (int, float, complex)  # torch.compile cannot trace a union of types

_FULL_TYPES = tuple(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128"))
VALUE_NAMES = "float16, bfloat16, float32, float64, complex64 or complex128"

_TINY = float(np.finfo(np.float32).tiny)

# In the order of `Factor::load` in factor.cuh.
_DEVICE_TYPES = (*_FULL_TYPES, np.dtype("int32"), np.dtype("int64"))


@dataclass(frozen=True, slots=True)
class DeviceScalar:
    """This stands for a number in GPU memory, times `factor`."""

    dense: Dense
    code: int  # twice the type's place in _DEVICE_TYPES, and one more for a conjugate
    factor: Scalar

    def __mul__(self, factor: Scalar) -> DeviceScalar:
        return self if factor == 1 else replace(self, factor=self.factor * factor)

    def __truediv__(self, divisor: Scalar) -> DeviceScalar:
        return replace(self, factor=self.factor / divisor)

    def __str__(self) -> str:
        return f"<{self.dense.dtype} on the GPU>"


Factor: TypeAlias = Scalar | DeviceScalar


def is_value_type(dtype: DType) -> bool:
    return dtype in _FULL_TYPES or (is_half(dtype) and dtype.isnative)


def is_scalar(value: object) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim == 0 and value.dtype.kind in "biufc"
    return isinstance(value, NUMBERS)


def host_number(value: Any) -> Any:
    """Gives an array with no axes, of any library and device, as a number, and anything else as it is."""
    if getattr(value, "ndim", None) != 0 or not (isinstance(value, np.generic) or framework_of(value)):
        return value
    dtype = value.dtype if isinstance(value, np.generic) else describe(value, "the number").dtype
    return value.item() if dtype.kind == "V" else dtype.type(value.item())  # NumPy promotes no bfloat16


def plain_scalar(value: Any, name: str) -> Scalar:
    if not is_scalar(value):
        raise InvalidTypeError(f"{name} is a {type(value).__name__}; pass a Python or NumPy number")
    try:
        return complex(value) if np.iscomplexobj(value) else float(value)
    except OverflowError:
        raise InvalidValueError(f"{name} is too large for float64") from None


def scaled_dtype(dtype: DType, *scalars: Any) -> DType:
    """Gives the type after scaling. As in NumPy, Python's numbers can make it complex, and NumPy's also wider."""
    scaled = common_dtype([dtype, *(each.dtype for each in scalars if hasattr(each, "dtype"))], *scalars)
    if not is_value_type(scaled):
        raise InvalidTypeError(f"the scalars make the result {scaled}; use Python numbers, or {VALUE_NAMES}")
    return scaled


def is_plain_real(value: object) -> bool:
    """Says whether it is a real number of Python's that needs no check, and changes no result's type."""
    return type(value) is float or (type(value) is int and -(2**63) < value < 2**63)


def factor_of(value: Any, name: str) -> Factor:
    if type(value) is float or (type(value) is int and -(2**63) < value < 2**63):
        return value
    if is_scalar(value):
        return plain_scalar(value, name)
    if not framework_of(value):
        raise InvalidTypeError(f"{name} is a {type(value).__name__}; pass a number, or an array of one element")
    dense = describe(value, name)
    if math.prod(dense.shape) != 1:
        raise InvalidValueError(f"{name} has shape {dense.shape}; pass a number, or an array of one element")
    if dense.dtype.kind not in "biufc":
        raise InvalidTypeError(f"{name} is an array of {dense.dtype}; pass a number")
    if dense.device == CPU or not isinstance(dense.framework, StreamFramework):
        return plain_scalar(value.item(), name)
    address, conjugated, negated = dense.framework.memory_of(dense)
    if not address and not dense.address and not value.item():  # PyTorch's zero tensors have no memory
        return plain_scalar(value.item(), name)
    if dense.dtype not in _DEVICE_TYPES or not address:
        raise InvalidTypeError(
            f"{name} is {dense.dtype}, but a scalar on the GPU must be aligned and one of "
            f"{', '.join(map(str, _DEVICE_TYPES))}; convert it"
        )
    stored = Dense(dense.framework, value, (1,), dense.dtype, dense.device, address, (dense.dtype.itemsize,))
    return DeviceScalar(stored, 2 * _DEVICE_TYPES.index(dense.dtype) + conjugated, -1.0 if negated else 1.0)


def on_device(**factors: Factor) -> dict[str, Dense]:
    return {name: factor.dense for name, factor in factors.items() if isinstance(factor, DeviceScalar)}


def is_complex(factor: Factor) -> bool:
    return factor.dense.dtype.kind == "c" if isinstance(factor, DeviceScalar) else isinstance(factor, complex)


def promoted(dtype: DType, alpha: Any, beta: Any, has_out: bool) -> DType:
    """Promotes by scalars that passed `factor_of`, as NumPy does. With an `out`, they count only as real or complex."""
    if type(alpha) in (int, float) and type(beta) in (int, float):
        return dtype
    kinds = [value if is_scalar(value) else describe(value, "a scalar").dtype.type(1) for value in (alpha, beta)]
    return scaled_dtype(dtype, *([plain_scalar(kind, "a scalar") for kind in kinds] if has_out else kinds))


def are_plain(alpha: Factor, beta: Factor) -> bool:
    """Says whether a library may get these scalars. With alpha = 0 one skips the product, and loses a NaN."""
    return not isinstance(alpha, DeviceScalar) and type(beta) is not DeviceScalar and not may_vanish(alpha)


def may_vanish(number: Scalar) -> bool:
    """Says whether the number is zero, or could become that in float32."""
    return -_TINY < number.real < _TINY and -_TINY < number.imag < _TINY


def factor_fields(factor: Factor) -> tuple[float, float, int, int]:
    """Gives the fields of `Factor` in factor.cuh."""
    if isinstance(factor, DeviceScalar):
        return factor.factor.real, factor.factor.imag, factor.dense.address, factor.code
    return factor.real, factor.imag, 0, 0


def kept_by_plan(value: Any) -> Any:
    """Gives the scalar as a plan keeps it. An array stays itself, to be read at each call."""
    return value if framework_of(value) else plain_scalar(value, "a scalar")


def planned_factor(value: Any, name: str, dtype: DType, device: int) -> Factor:
    """Checks and gives alpha or beta for a call of a plan that gives `dtype` and works on `device`."""
    factor = factor_of(value, name)
    if is_complex(factor) and dtype.kind != "c":
        raise InvalidTypeError(f"{name}={factor} is complex, but the plan gives {dtype}; plan with a complex {name}")
    if isinstance(factor, DeviceScalar) and factor.dense.device != device:
        raise InvalidValueError(
            f"the plan works on {device_name(device)}, but {name} is on {device_name(factor.dense.device)}; move it"
        )
    return factor


def missing_out(beta: Factor) -> InvalidValueError:
    return InvalidValueError(f"beta={beta} scales the old contents of out, but there is no out; pass out=, or beta=0")


def scale_in_place(array: Array, factor: Scalar) -> Array:
    """Scales the array. As in the kernels, a real factor scales each part alone: 0j times infinity would be NaN."""
    if factor.imag:
        array *= factor
    elif factor != 1:
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            part *= factor.real
    return array
