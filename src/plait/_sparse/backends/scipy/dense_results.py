"""Products with a dense operand, and triangular solves."""

from abc import abstractmethod
from typing import Any

import numpy as np
from scipy.sparse.linalg import spsolve_triangular

from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait._sparse.dense_result.problem import HostKernel, Problem, SolveProblem
from plait._sparse.derived import DerivedCsr, Step
from plait._sparse.dtypes import real_dtype
from plait._sparse.selection import Selection, select
from plait._sparse.storage import Commit


class _Kernel(HostKernel):
    """Applies real values to the two parts of a complex x, where SciPy would convert the whole matrix."""

    def __init__(self, problem: Problem, csr: DerivedCsr) -> None:
        self._csr, self._conjugated = csr, problem.conjugated
        self._is_real = csr.values.dtype.kind != "c"
        self._complex_dtype = np.result_type(problem.form.y_dtype, np.complex64)
        self._real_dtype = real_dtype(problem.form.y_dtype)
        self._state = self._state_for(csr.values)

    @property
    def workspace_bytes(self) -> int:
        return self._csr.workspace_bytes

    @abstractmethod
    def _state_for(self, values: Array) -> Any: ...

    @abstractmethod
    def _apply(self, state: Any, x: Array) -> Array: ...

    def apply(self, x: Array) -> Array:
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
        super().__init__(problem, problem.csr(transpose=not as_csc))

    def _state_for(self, values: Array) -> Any:
        wrapped = self._csr.pattern.to_scipy(values)
        return wrapped.T if self._as_csc else wrapped

    def _apply(self, state: Any, x: Array) -> Array:
        return state @ x


class Solve(_Kernel):
    """Keeps U with a unit diagonal and D, where the triangle is D U or its transpose: SciPy takes that as it is."""

    description = "SuperLU's substitution on a scaled copy"

    def __init__(self, problem: SolveProblem) -> None:
        place, stored, self._lower = problem.place, problem.pattern, problem.lower
        upper = select(place, stored, "transpose", keep=problem.volatile) if problem.stored_lower else Selection(stored)
        dtype = problem.form.y_dtype if problem.values.dtype.kind == "c" else real_dtype(problem.form.y_dtype)
        self._pattern = upper.pattern.with_indices(np.dtype(np.int32))
        super().__init__(problem, DerivedCsr(place, stored, problem.values, [Step(upper, dtype)]))

    @property
    def workspace_bytes(self) -> int:
        unit, diagonal = self._state
        return int(self._csr.workspace_bytes + unit.data.nbytes + diagonal.nbytes)

    def _state_for(self, values: Array) -> Any:
        starts = self._pattern.indptr[:-1]
        diagonal = values[starts]
        with np.errstate(all="ignore"):  # a zero is refused before any solve
            scaled = values / np.repeat(diagonal, np.diff(self._pattern.indptr))
        scaled[starts] = 1
        unit = self._pattern.to_scipy(scaled)
        return unit.T if self._lower else unit, diagonal

    def _apply(self, state: Any, x: Array) -> Array:
        unit, diagonal = state
        if not x.size:
            return x.copy()
        divisor = diagonal if x.ndim == 1 else diagonal[:, None]
        # Overwriting only puts ones on the diagonal again.
        options = {"lower": self._lower, "unit_diagonal": True, "overwrite_A": True}
        if self._lower:
            return spsolve_triangular(unit, x, **options) / divisor
        return spsolve_triangular(unit, x / divisor, **options, overwrite_b=True)
