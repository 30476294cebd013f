"""Dense arrays of NumPy, CuPy, PyTorch and JAX, read where they lie. No framework is imported for this."""

import sys
from functools import cache
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._imports import when_imported
from plait._runtime.arrays.array_likes import is_array_like, read_array_like
from plait._runtime.arrays.autoray_functions import register_with
from plait._runtime.arrays.base import ALIGNMENT, Array, Dense, DType, Framework, StreamFramework
from plait._runtime.arrays.cupy_arrays import CuPy
from plait._runtime.arrays.jax_arrays import Jax
from plait._runtime.arrays.torch_arrays import PyTorch, refuse_gradient

__all__ = [
    "ALIGNMENT",
    "NUMPY",
    "Array",
    "DType",
    "Dense",
    "Framework",
    "StreamFramework",
    "as_array",
    "describe",
    "framework_of",
    "is_array_like",
    "jax_kind",
    "known_framework",
    "refuse_gradient",
    "tensor_kind",
]

NUMPY = Framework()
_frameworks: dict[type, Framework] = {np.ndarray: NUMPY}
known_framework = _frameworks.get  # of a type that `framework_of` has met
_FOREIGN = (("cupy", "ndarray", CuPy), ("torch", "Tensor", PyTorch), ("jax", "Array", Jax))

when_imported("autoray", register_with)


def as_array(operand: Any) -> Any:
    """Turns a number into an array with no axes, as NumPy does, and gives anything else as it is."""
    return np.asarray(operand) if isinstance(operand, int | float | complex | np.generic) else operand


def describe(array: Any, role: str) -> Dense:
    """Gives what plait needs to know of a user's array. `role` names the array in errors.

    A list or an array-like is read into a NumPy array, the result's `source`. So it cannot be "out".
    """
    framework = _frameworks.get(type(array)) or framework_of(array)
    if framework:
        return framework.describe(array)
    if isinstance(array, list | tuple | range) and role != "out":
        try:
            return NUMPY.describe(np.asarray(array))
        except ValueError as error:
            raise InvalidValueError(f"{role} is not an array of numbers: {error}") from None
        except (TypeError, RuntimeError):
            raise InvalidTypeError(
                f"{role} is a {type(array).__name__} of arrays that are on a GPU or have gradients. Stack them with "
                "their own library, or, if they are einsum's operands, pass them as *operands"
            ) from None
    if role != "out" and is_array_like(array):
        return NUMPY.describe(read_array_like(array, role))
    raise InvalidTypeError(f"{role} is a {type(array).__name__}; pass an array of NumPy, CuPy, PyTorch or JAX")


def framework_of(array: Any) -> Framework | None:
    kind = type(array)
    if kind not in _frameworks:
        if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
            _frameworks[kind] = NUMPY
        for name, base, framework in _FOREIGN:
            if (module := sys.modules.get(name)) and isinstance(array, getattr(module, base)):
                _frameworks[kind] = framework(module)
    return _frameworks.get(kind)


def tensor_kind(device: int, *arrays: Dense | None) -> Dense | None:
    """Gives a stand-in on `device` for the first array that is PyTorch's or JAX's, or None if there is none."""
    for dense in arrays:
        if dense and isinstance(dense.framework, (PyTorch, Jax)):
            return dense.stand_in(device)
    return None


@cache
def _jax() -> Jax:
    return Jax(sys.modules["jax"])


def jax_kind(device: int, dtype: DType) -> Dense:
    """Gives a stand-in for an array of JAX."""
    return Dense(_jax(), None, (), dtype, device)
