"""What NumPy can read as an array, though it is none: h5py's datasets, pandas' and xarray's objects, and buffers."""

from typing import Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError, OutOfMemoryError, PlaitError

_SIGNS_OF_SPARSITY = ("nnz", "toarray", "todense", "to_dense")
_DLPACK_ON_HOST = (1, 3)  # plain and pinned memory


def is_array_like(given: Any) -> bool:
    """Says whether NumPy would read it through one of its protocols. That is no promise that plait takes it."""
    if isinstance(given, str | bytes | np.generic | type):
        return False
    if hasattr(type(given), "__array__") or hasattr(given, "__array_interface__") or hasattr(given, "__array_struct__"):
        return True
    try:
        memoryview(given).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def read_array_like(given: Any, role: str) -> Any:
    """Reads it whole, and refuses one that would lose a mask or a gradient, become dense, or leave its GPU."""
    found = f"{role} is a {type(given).__name__}"
    if any(hasattr(type(given), name) for name in _SIGNS_OF_SPARSITY) or _is_sparse_frame(given):
        raise InvalidTypeError(f"{found}, which is sparse; pass an array of NumPy, CuPy, PyTorch or JAX")
    if getattr(given, "requires_grad", False) is True:
        raise InvalidTypeError(f"{found}, whose gradient would be dropped; pass a tensor of PyTorch")
    try:
        if _is_on_a_gpu(given):
            raise InvalidTypeError(f"{found} on a GPU; share its memory through cupy.asarray or cupy.from_dlpack")
        array = np.asanyarray(given)
    except PlaitError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"{found}, which is read whole: {error}. Work on its slices") from None
    except (TypeError, ValueError, RuntimeError) as error:
        kind = InvalidValueError if isinstance(error, ValueError) else InvalidTypeError
        raise kind(f"{found}, which NumPy could not read ({error}); convert it with its own library") from error
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidTypeError(f"{found}, whose mask would be lost; fill its gaps, as with numpy.ma.filled(x, 0)")
    return np.asarray(array)


def _is_sparse_frame(given: Any) -> bool:
    """Of its frames and series, pandas lets only the sparse ones have this accessor."""
    return hasattr(type(given), "sparse") and hasattr(getattr(given, "sparse", None), "density")


def _is_on_a_gpu(given: Any) -> bool:
    if hasattr(type(given), "__dlpack_device__"):
        return given.__dlpack_device__()[0] not in _DLPACK_ON_HOST
    return hasattr(given, "__cuda_array_interface__")
