"""cusparseSpSV and cusparseSpSM, analysed once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._backends.cusparse.library import Library
from plait._backends.cusparse.resources import NO_TRANSPOSE, Resources
from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import Strides
from plait._problems.dense_results import CsrKernel, SolveProblem
from plait._problems.layouts import is_column_major, packed
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.scalars import Factor
from plait._runtime.numbers.sparse_types import sum_dtype

_DEFAULT_ALGORITHM = _ALL_VALUES = _FILL_MODE = 0


class Solve(CsrKernel):
    """This runs SpSV or SpSM. x is scaled by alpha on its way through a buffer, so cuSPARSE's own is always 1."""

    exclusive = True  # the buffers

    def __init__(self, library: Library, problem: SolveProblem) -> None:
        place, layouts, self._library = problem.place, problem.layouts, library
        is_vector, dtype = layouts.width == 1, sum_dtype(layouts.y_dtype)
        self._prefix = "sp_sv_" if is_vector else "sp_sm_"
        self.description = f"cuSPARSE {library.version}, {'SpSV' if is_vector else 'SpSM'}"
        with place.allocating("preparing cuSPARSE"), library.calling() as api:
            self.csr = problem.csr(conjugate=True, dtype=dtype, alignment=ALIGNMENT)
            self._y = Staging(place, problem.y_shape, layouts.y_dtype, dtype, layouts.y_layout, is_result=True)
            like_y = packed(problem.x_shape, dtype, is_column_major(self._y.strides))
            self._x = Staging(place, problem.x_shape, layouts.x_dtype, dtype, like_y)
            self._own = own = Resources(library, place, dtype)
            matrix, upper = own.sparse(self.csr.pattern, self.csr.values), np.array(not problem.lower, np.int32)
            api.sp_mat_set_attribute(matrix, _FILL_MODE, upper.ctypes.data, upper.nbytes)
            describe, self._point = (
                (own.vector, api.dn_vec_set_values) if is_vector else (own.matrix, api.dn_mat_set_values)
            )
            self._operands = [describe(each, each.buffer(place.stream)) for each in (self._x, self._y)]
            self._analysis = own.own(self._function("create_descr")(), self._function("destroy_descr"))
            operations = [NO_TRANSPOSE] * (1 if is_vector else 2)
            self._call = (
                own.handle,
                *operations,
                own.alpha,
                matrix,
                *self._operands,
                own.code,
                _DEFAULT_ALGORITHM,
                self._analysis,
            )
            buffer = own.buffer(self._function("buffer_size")(*self._call))
            self._function("analysis")(*self._call, buffer)
            place.wait()

    def _function(self, name: str) -> Any:
        return getattr(self._library.api, self._prefix + name)

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + self._own.nbytes + self._x.nbytes + self._y.nbytes

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        (x, y), (x_strides, y_strides) = addresses, strides
        in_place = self._y.fits(y, y_strides)
        with self._library.calling() as api:
            self._point(self._operands[0], self._x.bring(x, x_strides, stream, alpha))
            self._point(self._operands[1], y if in_place else self._y.buffer(stream))
            api.set_stream(self._own.handle, stream)
            self._function("solve")(*self._call)
        if not in_place:
            self._y.deliver(y, y_strides, 1.0, 0.0, stream)

    def refresh(self, stream: int) -> None:
        """Updates the values, both in the matrix and in the analysis, which holds them too."""
        self.csr.refresh(stream)
        with self._library.calling() as api:
            api.set_stream(self._own.handle, stream)
            self._function("update_matrix")(self._own.handle, self._analysis, self.csr.values.data.ptr, _ALL_VALUES)
