"""Checks what a matrix is made of and scaled by as it comes in, so that no bad index ever reaches a kernel."""

import operator
from numbers import Integral
from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import Array, Dense, DType, describe, framework_of
from plait._runtime.devices import device_name
from plait._runtime.numbers.scalars import VALUE_NAMES, host_number, is_scalar, is_value_type, plain_scalar

_LARGEST_EXTENT = 2**62


def checked_shape(shape: Any) -> tuple[int, int]:
    try:
        extents = [operator.index(extent) for extent in shape]
    except TypeError:
        raise InvalidTypeError(f"shape={shape!r} is not a pair of integers, (rows, columns)") from None
    if len(extents) != 2 or min(extents) < 0 or max(extents) > _LARGEST_EXTENT:
        raise InvalidValueError(f"a matrix's shape is (rows, columns), each from 0 to 2^62, but this is {shape!r}")
    return extents[0], extents[1]


def check_base(base: object) -> None:
    if not isinstance(base, (int, Integral)) or base not in (0, 1):
        raise InvalidValueError(f"base={base!r} is not an index base; use 0, or 1 for arrays that count from one")


def check_length(array: Dense, name: str, length: int, why: str) -> None:
    if array.shape != (length,):
        raise InvalidValueError(f"{name} has shape {array.shape}, but must have shape ({length},): {why}")


def check_data(data: Dense, count: int, what: str) -> None:
    advice = ". For a batch, pass None, and then call with_values(data, order='source')" * (len(data.shape) > 1)
    check_length(data, "data", count, f"one value for each of the {what}{advice}")


def changed_external_values() -> InvalidValueError:
    return InvalidValueError(
        "the array that was given to with_values has moved, or changed its shape or dtype; "
        "update it in place, or call with_values again"
    )


def checked_external_values(data: Any, length: int, device: int, is_source: bool) -> Dense:
    """Checks and describes the array for `with_values`, which must be able to read it where it lies."""
    if not framework_of(data):
        raise InvalidTypeError(f"data is a {type(data).__name__}; pass an array of NumPy, CuPy, PyTorch or JAX")
    check_external_values(dense := describe(data, "data"), length, is_source)
    if dense.device != device:
        raise InvalidValueError(
            f"the matrix is on {device_name(device)}, but data is on {device_name(dense.device)}; "
            "move one of them, since with_values reads data where it lies"
        )
    if dense.is_stream_ordered and 0 not in dense.shape and not dense.address:
        raise InvalidValueError(
            "data is misaligned, or a lazy conjugate, negation or zero, which a kernel cannot read; copy it"
        )
    return dense


def check_external_values(dense: Any, length: int, is_source: bool) -> None:
    if dense.shape[-1:] != (length,):
        why = "entry that the matrix was built from" if is_source else "stored entry, in canonical order"
        advice = "; for a batch, the entries are the last axis" if length in dense.shape else ""
        raise InvalidValueError(
            f"data has shape {dense.shape}, but must have shape ({length},) or (..., {length}): one value for each "
            f"{why}{advice}" + ("" if is_source else ". For values in the order of building, pass order='source'")
        )
    if not is_value_type(dense.dtype):
        raise InvalidTypeError(f"data is {dense.dtype}, and with_values does not convert it; pass {VALUE_NAMES}")


def checked_factor(factor: Any) -> Any:
    if not is_scalar(factor := host_number(factor)):
        raise InvalidTypeError(
            f"* scales a matrix by a number, but got a {type(factor).__name__}; write @ for a product, and "
            ".multiply for an element-wise one"
        )
    return factor


def reciprocal(divisor: Any) -> tuple[Any, ...]:
    """Gives the arguments of `View.times` that divide by `divisor`."""
    is_plain = type(divisor := host_number(divisor)) in (int, float, complex)
    if not (number := divisor if is_plain else plain_scalar(divisor, "the divisor")):
        raise InvalidValueError("a sparse matrix cannot be divided by 0, since what is not stored would become NaN")
    return (1 / number,) if is_plain else (divisor, 1 / number)  # only the former's type counts


def check_scaling_in_place(dtype: DType, scaled: DType) -> None:
    if scaled.kind == "c" and dtype.kind != "c":
        raise InvalidTypeError(
            f"*= and /= keep a matrix's type, and {dtype} cannot take a complex factor; write A = A * factor"
        )


def check_index_array(array: Dense, name: str) -> None:
    if len(array.shape) != 1:
        raise InvalidValueError(f"{name} has shape {array.shape}, but must be one-dimensional")
    if array.dtype.kind not in "iu" and array.shape != (0,):
        raise InvalidTypeError(f"{name} is {array.dtype}, but indices must be integers; convert it with astype")


def check_range(indices: Array, name: str, extent: int, axis: str, base: int) -> None:
    if not len(indices):
        return
    low, high = int(indices.min()), int(indices.max())
    if low >= base and high < extent + base:
        return
    position, value = (indices.argmin(), low) if low < base else (indices.argmax(), high)
    advice = "Check the shape."
    if base == 0 and low >= 1 and high == extent:
        advice = "If the indices count from one, pass base=1."
    elif base == 1 and low == 0:
        advice = "If the indices count from zero, leave base= away."
    raise InvalidValueError(
        f"{name}[{int(position)}] is {value}, outside the matrix's {extent} {axis}, counted from {base}. {advice}"
    )


def check_indptr(indptr: Array, nnz: int, base: int) -> None:
    first, last = int(indptr[0]), int(indptr[-1])
    if first != base:
        advice = f" If the arrays count from {first}, pass base={first}." if first in (0, 1) else ""
        raise InvalidValueError(f"indptr starts at {first}, but must start at {base}.{advice}")
    falls = indptr[1:] < indptr[:-1]
    if len(falls) and falls.any():
        at = int(falls.argmax())
        raise InvalidValueError(
            f"indptr falls from {int(indptr[at])} at [{at}] to {int(indptr[at + 1])} at [{at + 1}], "
            "but must never fall: it holds where each row (or column) starts"
        )
    if last - base != nnz:
        raise InvalidValueError(f"indptr ends at {last}, but must end at {nnz + base}: indices has {nnz} entries")
