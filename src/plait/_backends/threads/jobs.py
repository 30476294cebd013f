"""What each kernel is told. An array may be given as its address. Strides and widths count real numbers."""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple, TypeAlias, get_args

import numpy as np

from plait._runtime.arrays import Array


class ProductJob(NamedTuple):
    """y = alpha A x + beta y. The rows of x and y are contiguous."""

    tasks: Array
    indptr: Array
    indices: Array
    order: Array  # where each entry's value is, if the instance has a type for it
    values: Array
    x: Array
    y: Array
    pieces: Array  # a row of sums for each piece of a long row
    nnz: int
    x_stride: int
    y_stride: int
    width: int
    imaginary_sign: float  # of the values
    alpha_real: float
    alpha_imag: float
    beta_real: float
    beta_imag: float


class SampledJob(NamedTuple):
    """values = alpha U W.T at the entries. The rows of U and W are contiguous."""

    tasks: Array
    indptr: Array
    indices: Array
    values: Array
    u: Array
    w: Array
    nnz: int
    u_stride: int
    w_stride: int
    depth: int
    alpha_real: float
    alpha_imag: float


class CopyJob(NamedTuple):
    """Between two matrices of one type. Here the arrays are addresses, and all strides are in bytes."""

    source: int
    source_down: int
    source_across: int
    target: int
    target_down: int
    target_across: int
    rows: int
    columns: int
    itemsize: int
    rows_a_task: int
    columns_a_task: int


class SolveJob(NamedTuple):
    """x = inverse(T) x, where T is the stored triangle or its transpose. The rows of x are contiguous."""

    indptr: Array
    indices: Array
    values: Array
    x: Array
    rows: int
    x_stride: int
    width: int
    stored_lower: int
    transposed: int
    imaginary_sign: float  # of the values


class SumJob(NamedTuple):
    """This finds the pattern of A + B, or the values of alpha A + beta B, or both. `stage` says which."""

    tasks: Array
    a_indptr: Array
    a_indices: Array
    b_indptr: Array
    b_indices: Array
    sources: Array  # for each entry of the result: 1 if A stores it, plus 2 if B does
    indptr: Array
    indices: Array
    a_values: Array
    b_values: Array
    values: Array
    rows: int
    task_count: int
    stage: int
    are_equal: int  # whether the patterns are, so that there are no sources
    alpha_real: float
    beta_real: float


class SparseProductJob(NamedTuple):
    """This finds the pattern of A B, or the values of alpha A B, or both. `stage` says which."""

    tasks: Array
    a_indptr: Array
    a_indices: Array
    b_indptr: Array
    b_indices: Array
    # Each thread has a part of the next five. Its words and bytes must start as 0.
    marks: Array  # for each column, the last row that had it
    found: Array  # a row's columns, unsorted
    words: Array  # a line for its state, and from the next line on the sort's words
    used: Array  # the sort's bytes
    sums: Array
    known: Array  # a byte for each row of B, on how it compares with the one above
    indptr: Array
    indices: Array
    a_values: Array
    b_values: Array
    values: Array
    rows: int
    task_count: int
    row_step: int  # of a sample
    room: int  # for the result's entries
    part: int  # the elements of a thread's marks, and of its sums
    part_of_found: int
    part_of_words: int  # and of `used`
    stage: int
    terms_a_run: int  # of a thread, after which it begins no other task
    sort: int  # the address of that kernel
    alpha_real: float


class ColorJob(NamedTuple):
    """This gives each row of a lower triangle the first colour that none of its earlier neighbours has."""

    indptr: Array
    indices: Array
    colors: Array
    marks: Array  # for each colour, the last row that had a neighbour with it
    rows: int


class FactorJob(NamedTuple):
    """This overwrites a matrix that has its whole diagonal by its factors of ILU(0)."""

    indptr: Array
    indices: Array
    diagonal: Array  # the entry of each row
    values: Array
    places: Array  # for each column, its last entry so far
    rows: int


class StepJob(NamedTuple):
    """This is a `Step` of multigrid's cycle. A vector that its kind does not read is 0."""

    tasks: Array  # the first node of each, and the end
    indptr: Array
    indices: Array
    values: Array
    x: Array
    y: Array
    b: Array
    weights: Array
    height: int
    width: int
    kind: int
    factor_real: float
    first_real: float


Job: TypeAlias = (
    ProductJob | SampledJob | CopyJob | SolveJob | SumJob | SparseProductJob | ColorJob | FactorJob | StepJob
)


class Instance(NamedTuple):
    """A function of `kernels`, and the type that each array of its job points to."""

    function: str
    pointers: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, function: str, **dtypes: np.dtype[np.generic]) -> Instance:
        return cls(function, tuple((field, dtype.char) for field, dtype in dtypes.items()))


def float_fields(kind: type[Job]) -> list[str]:
    return [field for field in kind._fields if field.endswith(("_real", "_imag", "_sign"))]


def packed(job: Job) -> bytes:
    """An array's address follows its object's header, where NumPy's `PyArray_DATA` reads it. `ctypes` is far slower."""
    fields = [_word_at(id(each) + _HEADER).value if isinstance(each, _ARRAY) else each for each in job]
    return _LAYOUTS[type(job)].pack(*fields)


_ARRAY, _HEADER, _word_at = np.ndarray, object.__basicsize__, ctypes.c_int64.from_address
_LAYOUTS = {
    kind: struct.Struct("".join("d" if field in float_fields(kind) else "q" for field in kind._fields))
    for kind in get_args(Job)
}
