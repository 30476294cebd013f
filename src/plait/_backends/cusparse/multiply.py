"""cusparseSpMV and cusparseSpMM, prepared.

cuSPARSE only ever sees plain products. Transposes and conjugates are copies of ours: its own are slow, unrepeatable
or wrong. Operands that are not laid out as BLAS needs, or are of another type, pass through buffers of ours.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from plait._backends.cusparse.library import Library
from plait._backends.cusparse.resources import NO_TRANSPOSE, Resources
from plait._backends.cusparse.rules import Algorithm, Fault
from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import Strides
from plait._problems.dense_results import CsrKernel, MultiplyProblem
from plait._runtime.arrays import ALIGNMENT, DType
from plait._runtime.numbers.scalars import Factor, are_plain
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype


class _Multiply(CsrKernel):
    exclusive = True  # the buffers
    _keeps_beta = True

    def __init__(
        self,
        library: Library,
        problem: MultiplyProblem,
        algorithm: Algorithm,
        values_dtype: DType,
        x_dtype: DType,
        dtype: DType,
    ) -> None:
        """Prepares the product. cuSPARSE's dense operands are of `dtype`, and x is read as `x_dtype`."""
        place, layouts, self._library = problem.place, problem.layouts, library
        self.description = f"cuSPARSE {library.version}, {algorithm.format.upper()}, {algorithm.constant}"
        with place.allocating("preparing cuSPARSE"), library.calling():
            self.csr = problem.csr(
                transpose=algorithm.format != "csc", conjugate=True, dtype=values_dtype, alignment=ALIGNMENT
            )
            self._x = Staging(
                place, problem.x_shape, x_dtype, dtype, layouts.x_layout if x_dtype == layouts.x_dtype else None
            )
            self._y = Staging(place, problem.y_shape, layouts.y_dtype, dtype, layouts.y_layout, is_result=True)
            if layouts.width == 1 or problem.planned:  # any call may bring scalars that cuSPARSE cannot be given
                self._y.buffer(place.stream)
            self._own = Resources(library, place, dtype)
            self._prepare(problem, algorithm, self._own.sparse(self.csr.pattern, self.csr.values, algorithm.format))
            place.wait()

    @abstractmethod
    def _prepare(self, problem: MultiplyProblem, algorithm: Algorithm, matrix: int) -> None: ...

    @abstractmethod
    def _multiply(self, x: int, y: int, stream: int) -> None: ...

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + self._own.nbytes + self._x.nbytes + self._y.nbytes

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        (x, y), (x_strides, y_strides) = addresses, strides
        x, scalars = self._x.bring(x, x_strides, stream), self._own.scalars
        try:
            if are_plain(alpha, beta) and (self._keeps_beta or not beta) and self._y.fits(y, y_strides):
                scalars[0], scalars[1] = alpha, beta
                self._multiply(x, y, stream)
            else:
                scalars[0], scalars[1] = 1, 0
                self._multiply(x, self._y.buffer(stream), stream)
                self._y.deliver(y, y_strides, alpha, beta, stream)
        except self._own.api.cuSPARSEError as cause:
            raise self._library.error(cause) from None


class Spmv(_Multiply):
    """This runs SpMV. Where cuSPARSE cannot mix types, a real matrix takes the two parts of a complex x in turn."""

    def __init__(self, library: Library, problem: MultiplyProblem, algorithm: Algorithm) -> None:
        layouts, is_real = problem.layouts, problem.values.dtype.kind != "c"
        by_parts = is_real and layouts.y_dtype.kind == "c" and Fault.MIXED_TYPES.afflicts(library.version)
        dtype = real_dtype(layouts.y_dtype) if by_parts else sum_dtype(layouts.y_dtype)
        x_dtype = real_dtype(layouts.x_dtype) if by_parts and layouts.x_dtype.kind == "c" else layouts.x_dtype
        self._to_imaginary_part = layouts.x_dtype.itemsize - x_dtype.itemsize
        self._keeps_beta = algorithm.constant != "CSR_ALG2" or not Fault.LOST_BETA.afflicts(library.version)
        super().__init__(library, problem, algorithm, real_dtype(dtype) if is_real else dtype, x_dtype, dtype)

    def _prepare(self, problem: MultiplyProblem, algorithm: Algorithm, matrix: int) -> None:
        own, place = self._own, problem.place
        assert place.gpu
        self._is_capturing = place.gpu.is_capturing
        x = place.xp.zeros(problem.shape[1], self._x.dtype)  # preprocessing may look at it
        self._vectors = own.vector(self._x, x.data.ptr), own.vector(self._y, self._y.buffer(place.stream))
        operands = own.alpha, matrix, self._vectors[0], own.beta, self._vectors[1]
        call = own.handle, NO_TRANSPOSE, *operands, own.code, int(own.api.SpMVAlg[algorithm.constant])
        self._call = (*call, own.buffer(own.api.sp_mv_buffer_size(*call)))
        self._move_to(place.stream)
        place.wait()

    def _move_to(self, stream: int) -> None:
        """Moves to `stream` and preprocesses again, since cuSPARSE has raced when its phases ran on different ones."""
        self._own.api.set_stream(self._own.handle, stream)
        self._stream = stream
        if self._is_capturing(stream):
            self._stream = -1  # a graph runs where it is launched, after phases that have long finished
        elif self._library.exports("cusparseSpMV_preprocess"):
            self._own.api.sp_mv_preprocess(*self._call)

    def _multiply(self, x: int, y: int, stream: int) -> None:
        api = self._own.api
        api.dn_vec_set_values(self._vectors[0], x)
        api.dn_vec_set_values(self._vectors[1], y)
        if stream != self._stream:
            self._move_to(stream)
        api.sp_mv(*self._call)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        _Multiply.run(self, addresses, strides, alpha, beta, stream)
        if self._to_imaginary_part:
            _Multiply.run(
                self, (addresses[0] + self._to_imaginary_part, addresses[1]), strides, alpha * 1j, 1.0, stream
            )


class Spmm(_Multiply):
    """SpMM mixes no types, so the matrix, x and y are all in the type of the result's sums."""

    def __init__(self, library: Library, problem: MultiplyProblem, algorithm: Algorithm) -> None:
        dtype = sum_dtype(problem.layouts.y_dtype)
        super().__init__(library, problem, algorithm, dtype, problem.layouts.x_dtype, dtype)

    def _prepare(self, problem: MultiplyProblem, algorithm: Algorithm, matrix: int) -> None:
        own, any_address = self._own, self.csr.values.data.ptr  # sizing the buffer reads no operand
        self._operands = own.matrix(self._x, any_address), own.matrix(self._y, any_address)
        operands = own.alpha, matrix, self._operands[0], own.beta, self._operands[1]
        call = own.handle, NO_TRANSPOSE, NO_TRANSPOSE, *operands, own.code, int(own.api.SpMMAlg[algorithm.constant])
        self._call = (*call, own.buffer(own.api.sp_mm_buffer_size(*call)))

    def _multiply(self, x: int, y: int, stream: int) -> None:
        api = self._own.api
        api.dn_mat_set_values(self._operands[0], x)
        api.dn_mat_set_values(self._operands[1], y)
        api.set_stream(self._own.handle, stream)
        api.sp_mm(*self._call)
