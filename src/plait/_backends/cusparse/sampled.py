"""cusparseSDDMM, prepared."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait._backends.cusparse.library import Library
from plait._backends.cusparse.resources import NO_TRANSPOSE, Resources
from plait._backends.shared.matrices.launches import bind_add, bind_scale
from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import Strides
from plait._problems.sparse_results import SampledProblem, SparseGpuKernel
from plait._runtime.numbers.scalars import Factor
from plait._runtime.numbers.sparse_types import sum_dtype

_DEFAULT_ALGORITHM = 0


class Sddmm(SparseGpuKernel):
    """SDDMM writes to a buffer of ours, and the scalars are applied after: with beta = 0 it must not meet a NaN."""

    exclusive = True  # the buffers

    def __init__(self, library: Library, problem: SampledProblem) -> None:
        place, dtype, self._library = problem.place, sum_dtype(problem.dtype), library
        assert place.gpu
        self.pattern = pattern = problem.pattern
        self.description = f"cuSPARSE {library.version}, SDDMM"
        with place.allocating("preparing cuSPARSE") as xp, library.calling() as api:
            self._u, self._w = (
                Staging(place, operand.shape, operand.dtype, dtype, operand.layout)
                for operand in (problem.u, problem.w)
            )
            self._values = xp.zeros(pattern.nnz, dtype)
            self._deliver = bind_add(place.gpu, dtype, problem.dtype, (pattern.nnz, 1))
            self._clear = bind_scale(place.gpu, dtype, (pattern.nnz, 1))
            self._own = own = Resources(library, place, dtype)
            any_address = self._values.data.ptr  # sizing the buffer reads no operand
            self._operands = own.matrix(self._u, any_address), own.matrix(self._w, any_address, transposed=True)
            operands = own.alpha, *self._operands, own.beta, own.sparse(pattern, self._values)
            call = own.handle, NO_TRANSPOSE, NO_TRANSPOSE, *operands, own.code, _DEFAULT_ALGORITHM
            size = np.zeros((), np.uint64)
            api.sddmm_buffer_size(*call, size.ctypes.data)
            self._call = (*call, own.buffer(int(size)))
            place.wait()

    @property
    def workspace_bytes(self) -> int:
        return int(self._own.nbytes + self._u.nbytes + self._w.nbytes + self._values.nbytes)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        values, own_strides = self._values.data.ptr, (self._values.itemsize, 0)
        self._clear((values,), (own_strides,), 0.0, 0.0, stream)
        with self._library.calling() as api:
            api.dn_mat_set_values(self._operands[0], self._u.bring(addresses[0], strides[0], stream))
            api.dn_mat_set_values(self._operands[1], self._w.bring(addresses[1], strides[1], stream))
            api.set_stream(self._own.handle, stream)
            api.sddmm(*self._call)
        self._deliver((values, addresses[2]), (own_strides, strides[2]), alpha, beta, stream)
