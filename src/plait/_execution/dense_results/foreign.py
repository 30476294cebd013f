"""The fast call for another library's CSR matrix on a GPU times a dense operand. It checks the indices at each call.

It reads the user's arrays where they lie, and keeps only a launch on their addresses. That depends on nothing that
they hold but the length of the longest row, which each check finds anew. So no change can leave it stale.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from plait._core.kernel import GpuKernel
from plait._errors import PlaitError
from plait._execution.choice import kernel_for
from plait._matrix.building.foreign import RawMatrix, csr_arrays
from plait._matrix.building.ingest import Described, described
from plait._matrix.on_gpu.checking import READ_AS_THEY_ARE, take_indices
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import signature_and_address
from plait._problems.dense_results import MultiplyProblem, OperandLayouts
from plait._problems.layouts import can_be_read, is_column_major, layout_of, packed, shape_of, strides_of
from plait._runtime.arrays import Dense, StreamFramework, describe
from plait._runtime.devices import open_gpu
from plait._runtime.numbers.scalars import is_plain_real, is_value_type
from plait._runtime.numbers.sparse_types import index_dtype, product_dtype
from plait._runtime.places import Place

_MOST_KEPT = 64
_kept: dict[Hashable, _ForeignProduct] = {}  # a thread takes one out while it uses it


def foreign_product(a: Any, x: Any, alpha: Any, beta: Any) -> Any:
    """Gives alpha * a @ x, or None for the general way, which also says what is wrong with any bad input."""
    if not is_plain_real(alpha) or not is_plain_real(beta) or beta or not (raw := csr_arrays(a)):
        return None
    x_signature, x_address = signature_and_address(x)
    arrays = signature_and_address(raw.first), signature_and_address(raw.second), signature_and_address(raw.data)
    if not (x_address and arrays[0][1] and arrays[1][1] and arrays[2][1]):
        return None
    key = raw.shape, arrays, x_signature
    try:
        if not (product := _kept.pop(key, None) or _product_for(raw, describe(x, "x"))):
            return None
        result = product.run(x_address, alpha)
    except PlaitError:
        return None
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    _kept[key] = product
    return result


def _product_for(raw: RawMatrix, x: Dense) -> _ForeignProduct | None:
    matrix = described(raw)
    for each in matrix.first, matrix.second, matrix.data:
        is_alike = each.framework is x.framework and each.device == x.device
        if not is_alike or not each.address or each.strides != (each.dtype.itemsize,) or not each.shape[0]:
            return None
    index = matrix.first.dtype
    fits = index == matrix.second.dtype and index.itemsize >= index_dtype(*matrix.shape, *matrix.data.shape).itemsize
    if not fits or index not in READ_AS_THEY_ARE or not is_value_type(matrix.data.dtype) or not x.is_stream_ordered:
        return None
    if len(x.shape) not in (1, 2) or x.shape[0] != matrix.shape[1] or 0 in x.shape or not can_be_read(x):
        return None
    return None if is_column_major(layout_of(x)) else _ForeignProduct(matrix, x)


class _ForeignProduct:
    def __init__(self, matrix: Described, x: Dense) -> None:
        assert isinstance(x.framework, StreamFramework)
        self._gpu = gpu = open_gpu(x.device)
        self._framework, self._current_stream = x.framework, x.framework.stream_reader(gpu)
        self._shape, self._y_shape = matrix.shape, (matrix.shape[0], *x.shape[1:])
        self._indptr, self._indices, self._values = (
            gpu.array_at(each.address, each.shape, each.dtype, each.strides, None)  # they keep no memory alive
            for each in (matrix.first, matrix.second, matrix.data)
        )
        dtype, width = product_dtype(matrix.data.dtype, x.dtype), shape_of(x)[1]
        self._strides = strides_of(x), packed((matrix.shape[0], width), dtype)
        x_layout = layout_of(x) if width > 1 else packed((1, 1), x.dtype)
        self._layouts = OperandLayouts(x.dtype, dtype, width, x_layout, self._strides[1])
        self._kernel: GpuKernel | None = None
        self._longest_row = 0

    def run(self, x: int, alpha: Any) -> Any:
        gpu, csr = self._gpu, (self._indptr, self._indices)
        place = Place(gpu, stream := self._current_stream())
        with place.allocating("an operation on another library's matrix"):
            *_, found = take_indices(place, "csr", *csr, self._shape, 0, self._indptr.dtype, (False, False))
            if found.invalid or found.unsorted:
                return None
            kernel = self._kernel
            if not kernel or found.longest != self._longest_row:
                pattern = Pattern(self._shape, *csr, found.longest, is_lent=True)
                problem = MultiplyProblem(place, pattern, self._values, False, False, self._layouts)
                kernel, _ = kernel_for(problem, "native", tune=False, deterministic=False)
                self._kernel, self._longest_row = None if kernel.workspace_bytes else kernel, found.longest
            result, y = self._framework.empty(gpu, self._y_shape, self._layouts.y_dtype, stream)
            kernel.run((x, y), self._strides, alpha, 0.0, stream)
            if stream and kernel is not self._kernel:  # or its memory is reused in the order of the default stream
                gpu.hold_until_done(kernel, stream)
        return result
