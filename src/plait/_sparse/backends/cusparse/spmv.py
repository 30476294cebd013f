"""One prepared cusparseSpMV, with a handle, descriptors and a buffer that are its alone."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait._sparse.backends.cusparse.library import INDEX_CODES, VALUE_CODES, Library
from plait._sparse.backends.cusparse.rules import Algorithm, keeps_beta, mixes_real_and_complex
from plait._sparse.dtypes import Scalar, real_dtype
from plait._sparse.pattern import expand
from plait._sparse.spmv.oriented import OrientedCsr
from plait._sparse.spmv.problem import GpuKernel, Problem
from plait._sparse.spmv.vector_kernels import bind_add
from plait._sparse.storage import Commit

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_NO_TRANSPOSE = _ZERO_BASED = 0
_ALIGNMENT = 16  # some releases fault on a vector that is only aligned to its elements


class Spmv(GpuKernel):
    """cuSPARSE only ever sees plain products. Transposes and conjugates are copies of ours: its own are slow,
    unrepeatable or wrong. Its vectors are contiguous and of one type, so others pass through two of ours.
    Where it cannot mix types, a real matrix takes the two parts of a complex x in turn.
    """

    exclusive = True  # the buffer

    def __init__(self, gpu: Gpu, library: Library, problem: Problem, algorithm: Algorithm) -> None:
        self._gpu, self._library, place = gpu, library, problem.place
        self._shape, self._allocator = problem.shape, place.allocator
        self._keeps_beta = keeps_beta(algorithm, library.version)
        is_real = problem.values.dtype.kind != "c"
        self._by_parts = is_real and problem.y_dtype.kind == "c" and not mixes_real_and_complex(library.version)
        self._dtype = real_dtype(problem.y_dtype) if self._by_parts else problem.y_dtype  # of cuSPARSE's vectors
        self._splits_x = self._by_parts and problem.x_dtype.kind == "c"
        self._x_dtype = real_dtype(problem.x_dtype) if self._splits_x else problem.x_dtype
        self._scalars = np.array([1, 0], self._dtype)
        self._own_x: Array = None
        self.description = f"cuSPARSE {library.version}, {algorithm.format.upper()}, {algorithm.constant}"
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close).atexit = False

        with place.working("preparing cuSPARSE") as xp, library.calling() as api:
            self._csr = OrientedCsr(
                problem,
                transpose=problem.transposed and algorithm.format != "csc",
                conjugate=problem.conjugated,
                dtype=real_dtype(self._dtype) if is_real else self._dtype,
            )
            self.workspace_bytes = self._csr.workspace_bytes
            self._handle = library.take_handle(gpu.index)
            cleanup.callback(library.give_back, gpu.index, self._handle)
            matrix = self._describe_matrix(api, place, algorithm.format)
            cleanup.callback(api.destroy_sp_mat, matrix)

            code = VALUE_CODES[self._dtype]
            y, x = (xp.zeros(length, self._dtype) for length in self._shape)
            self._x, self._y = (api.create_dn_vec(len(vector), vector.data.ptr, code) for vector in (x, y))
            cleanup.callback(api.destroy_dn_vec, self._x)
            cleanup.callback(api.destroy_dn_vec, self._y)
            alpha = self._scalars.ctypes.data
            beta, constant = alpha + self._dtype.itemsize, int(api.SpMVAlg[algorithm.constant])
            call = self._handle, _NO_TRANSPOSE, alpha, matrix, self._x, beta, self._y, code, constant

            api.set_stream(self._handle, place.stream)
            self._buffer = xp.empty(max(api.sp_mv_buffer_size(*call), _ALIGNMENT), np.uint8)
            self.workspace_bytes += self._buffer.nbytes
            self._call = (*call, self._buffer.data.ptr)
            self._move_to(place.stream)
            self._own_y = y
            self.workspace_bytes += y.nbytes
            self._copy_in = bind_add(gpu, self._x_dtype, self._dtype, len(x))
            self._add_out = bind_add(gpu, self._dtype, problem.y_dtype, len(y))
            if not problem.packed_operands or problem.x_dtype != self._dtype:
                self._keep_x(x)
            place.wait()

    def _describe_matrix(self, api: Any, place: Place, format: str) -> int:
        pattern, values = self._csr.pattern, self._csr.values
        self._first = pattern.indptr
        index_codes = [INDEX_CODES[pattern.indices.dtype]] * 2
        if format == "coo":
            self._first, index_codes = expand(place, pattern.indptr, pattern.nnz), index_codes[:1]
            self.workspace_bytes += self._first.nbytes
        addresses = (array.data.ptr for array in (self._first, pattern.indices, values))
        create = getattr(api, f"create_{format}")
        return create(*self._shape, pattern.nnz, *addresses, *index_codes, _ZERO_BASED, VALUE_CODES[values.dtype])

    def _move_to(self, stream: int) -> None:
        """cuSPARSE has raced when its phases ran on different streams, so a new stream repeats the preprocessing."""
        api = self._library.api
        api.set_stream(self._handle, stream)
        self._stream = stream
        if self._gpu.is_capturing(stream):
            self._stream = -1  # a graph runs where it is launched, after phases that have long finished
        elif self._library.can_preprocess:
            api.sp_mv_preprocess(*self._call)

    def _keep_x(self, x: Array) -> None:
        self._own_x = x
        self.workspace_bytes += x.nbytes

    def run(self, x: int, x_stride: int, y: int, y_stride: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
        self._run_part(x, x_stride, y, y_stride, alpha, beta, stream)
        if self._splits_x:
            self._run_part(x + self._x_dtype.itemsize, x_stride, y, y_stride, 1j * alpha, 1.0, stream)

    def _run_part(self, x: int, x_stride: int, y: int, y_stride: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
        size = self._dtype.itemsize
        if x_stride != size or x % _ALIGNMENT or self._x_dtype != self._dtype:
            if self._own_x is None:
                with self._gpu.working(stream, "a cuSPARSE product on a strided or offset x", self._allocator):
                    self._keep_x(self._gpu.xp.empty(self._shape[1], self._dtype))
            self._copy_in(x, x_stride, self._own_x.data.ptr, size, 1.0, 0.0, stream)
            x = self._own_x.data.ptr
        # With alpha = 0 cuSPARSE skips the product, and so loses a NaN that NumPy would keep.
        takes_scalars = alpha and (self._keeps_beta or not beta) and not self._by_parts
        if takes_scalars and y_stride == size and not y % _ALIGNMENT:
            self._multiply(x, y, alpha, beta, stream)
        else:
            self._multiply(x, self._own_y.data.ptr, 1.0, 0.0, stream)
            self._add_out(self._own_y.data.ptr, size, y, y_stride, alpha, beta, stream)

    def _multiply(self, x: int, y: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
        api = self._library.api
        self._scalars[0], self._scalars[1] = alpha, beta
        try:
            api.dn_vec_set_values(self._x, x)
            api.dn_vec_set_values(self._y, y)
            if stream != self._stream:
                self._move_to(stream)
            api.sp_mv(*self._call)
        except api.cuSPARSEError as cause:
            raise self._library.error(cause) from None

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return self._csr.stage(values, place)
