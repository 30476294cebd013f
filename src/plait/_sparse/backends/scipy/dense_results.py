"""Products with a dense operand, and triangular solves."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import spsolve_triangular

from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait._runtime.scalars import Scalar, scale_in_place
from plait._sparse.dense_result.problem import HostKernel, Problem, SolveProblem
from plait._sparse.derived import DerivedCsr, Step
from plait._sparse.dtypes import real_dtype, sum_dtype
from plait._sparse.selection import Selection, select
from plait._sparse.storage import Commit


class _Kernel(HostKernel):
    """Applies real values to the two parts of a complex x, where SciPy would convert the whole matrix."""

    def __init__(self, problem: Problem, csr: DerivedCsr) -> None:
        self._csr, self._conjugated = csr, problem.conjugated
        self._is_real = csr.values.dtype.kind != "c"
        self._dtype = sum_dtype(problem.form.y_dtype)
        self._real_dtype = real_dtype(self._dtype)
        self._complex_dtype = np.result_type(self._real_dtype, np.complex64)
        self._state = self._state_for(csr.values)

    @property
    def workspace_bytes(self) -> int:
        return self._csr.workspace_bytes

    @abstractmethod
    def _state_for(self, values: Array) -> Any: ...

    @abstractmethod
    def _apply(self, state: Any, x: Array) -> Array: ...

    def apply(self, x: Array, alpha: Scalar) -> Array:
        return scale_in_place(self._unscaled(x).astype(self._dtype, copy=False), alpha)

    def _unscaled(self, x: Array) -> Array:
        state = self._state
        if not self._is_real:
            x = x.astype(self._complex_dtype, copy=False)
            return self._apply(state, x.conj()).conj() if self._conjugated else self._apply(state, x)
        if x.dtype.kind != "c":
            return self._apply(state, x.astype(self._real_dtype, copy=False))
        parts = np.ascontiguousarray(x if x.ndim == 2 else x[:, None], self._complex_dtype).view(self._real_dtype)
        result = np.ascontiguousarray(self._apply(state, parts)).view(self._complex_dtype)
        return result if x.ndim == 2 else result[:, 0]

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        derived = self._csr.of(values, place)
        state = self._state_for(derived)

        def commit() -> None:
            self._csr.values, self._state = derived, state

        return commit


class Multiply(_Kernel):
    def __init__(self, problem: Problem, as_csc: bool) -> None:
        self._as_csc = as_csc
        self.description = "the CSR arrays read as CSC" if as_csc else "CSR, a row at a time"
        super().__init__(problem, problem.csr(transpose=not as_csc, dtype=sum_dtype(problem.values.dtype)))

    def _state_for(self, values: Array) -> Any:
        wrapped = self._csr.pattern.to_scipy(values)
        wrapped = wrapped.T if self._as_csc else wrapped
        wrapped.data = values  # SciPy copies a small slice of a large array, which with_values must go on reading
        return wrapped

    def _apply(self, state: Any, x: Array) -> Array:
        return state @ x


class _Scaled(NamedTuple):
    """The stored rows are `diagonal` times `unit`. Where that would overflow or underflow, there is only `plain`."""

    diagonal: Array
    unit: Any = None
    plain: Any = None


class Solve(_Kernel):
    description = "SuperLU's substitution on a scaled copy"

    def __init__(self, problem: SolveProblem) -> None:
        place, stored, self._lower = problem.place, problem.pattern, problem.lower
        # SciPy solves with upper rows as they are, and copies lower ones at each call. So a plan turns those.
        turns = problem.stored_lower and problem.planned and not problem.volatile
        selection = select(place, stored, "transpose") if turns else Selection(stored)
        self._has_upper_rows, self._transposed = turns or not problem.stored_lower, problem.transposed != turns
        self._pattern = selection.pattern.with_indices(np.dtype(np.int32))
        summed_in = sum_dtype(problem.form.y_dtype)
        dtype = summed_in if problem.values.dtype.kind == "c" else real_dtype(summed_in)
        super().__init__(problem, DerivedCsr(place, stored, problem.values, [Step(selection, dtype)]))

    @property
    def workspace_bytes(self) -> int:
        return int(self._csr.workspace_bytes + self._csr.values.nbytes + self._state.diagonal.nbytes)

    def _state_for(self, values: Array) -> _Scaled:
        indptr = self._pattern.indptr
        places = indptr[:-1] if self._has_upper_rows else indptr[1:] - 1
        diagonal = values[places]
        try:
            with np.errstate(all="ignore", over="raise", under="raise"):  # a zero is refused before any solve
                scaled = values / np.repeat(diagonal, np.diff(indptr))
        except FloatingPointError:
            plain = self._pattern.to_scipy(values)
            return _Scaled(diagonal, plain=plain.T.tocsr() if self._transposed else plain)
        scaled[places] = 1
        unit = self._pattern.to_scipy(scaled)
        return _Scaled(diagonal, unit.T if self._transposed else unit)

    def _apply(self, state: _Scaled, x: Array) -> Array:
        if state.unit is None or not x.size:
            return self._row_by_row(state, x.copy())
        divisor = state.diagonal if x.ndim == 1 else state.diagonal[:, None]
        # Overwriting upper rows only puts ones on the diagonal again.
        options = {"lower": self._lower, "unit_diagonal": True, "overwrite_A": self._has_upper_rows}
        if self._transposed:
            return spsolve_triangular(state.unit, x, **options) / divisor
        return spsolve_triangular(state.unit, x / divisor, **options, overwrite_b=True)

    def _row_by_row(self, state: _Scaled, x: Array) -> Array:
        plain, rows = state.plain, range(len(x) if x.size else 0)
        for row in rows if self._lower else reversed(rows):
            start, end = plain.indptr[row : row + 2]
            others = slice(start, end - 1) if self._lower else slice(start + 1, end)
            x[row] = (x[row] - plain.data[others] @ x[plain.indices[others]]) / state.diagonal[row]
        return x
