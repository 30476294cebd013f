"""Checks and copies a user's indices in one launch of check.cu."""

import numpy as np

from plait._kernels import kernel
from plait._matrix.on_gpu.rows import blocks_to_stride
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import launch
from plait._runtime.cuda.reports import Findings, Report
from plait._runtime.places import Place

READ_AS_THEY_ARE = np.dtype(np.int32), np.dtype(np.int64)


def take_indices(
    place: Place,
    layout: str,
    first: Array,
    second: Array,
    shape: tuple[int, int],
    base: int,
    dtype: DType,
    copies: tuple[bool, bool],
    cargo: tuple[Array, Array] | None = None,
) -> tuple[Array, Array, Findings]:
    """Gives the arrays of a `RawMatrix` as contiguous ones of `dtype` that count from 0, and what their check found.

    `copies` says which of them must not be the given array itself. Of CSR, it also copies the first array of `cargo`,
    which is contiguous, into the second.
    """
    gpu, count = place.gpu, len(second)
    assert gpu
    # An unsigned index that wraps becomes negative, and so is still refused.
    read_as = first.dtype if first.dtype == second.dtype and first.dtype in READ_AS_THEY_ARE else READ_AS_THEY_ARE[1]
    extents = shape if layout == "coo" else (count + 1, shape[layout == "csr"])
    taken, fields = [], []
    for given, extent, must_copy in zip((first, second), extents, copies, strict=True):
        if given.dtype != read_as or not given.flags.c_contiguous:
            given, must_copy = given.astype(read_as, order="C"), False
        copy = gpu.xp.empty(len(given), dtype) if must_copy or base or read_as != dtype else None
        taken.append(given if copy is None else copy)
        fields.append([given, copy, int(base), extent])
    blocks, report = blocks_to_stride(gpu, max(len(first), count)), Report(gpu, place.stream)
    if layout == "coo":
        launch(gpu, kernel("check_coordinates", read_as, dtype), blocks, place.stream, *fields, count, report.fields())
    else:
        arguments = len(first) - 1, count, [*cargo, cargo[0].dtype.itemsize] if cargo else [0, 0, 0], report.fields()
        launch(gpu, kernel("check_compressed", read_as, dtype), blocks, place.stream, *fields, *arguments)
    return taken[0], taken[1], report.read()
