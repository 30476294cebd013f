"""Products with a dense operand, and triangular solves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._backends.scipy.substitution import Coefficients, Substitution
from plait._core.kernel import Commit, HostKernel
from plait._matrix.derived.csr import DerivedCsr
from plait._problems.dense_results import DenseResultProblem, SolveProblem
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype
from plait._runtime.places import Place
from plait._runtime.scipy_private import kernels


class _Kernel(HostKernel, ABC):
    """This applies real values to the two parts of a complex x, where SciPy would convert the whole matrix."""

    def __init__(self, problem: DenseResultProblem, csr: DerivedCsr) -> None:
        self._csr, self._conjugated = csr, problem.conjugated
        self._is_real = csr.values.dtype.kind != "c"
        self._dtype = sum_dtype(problem.layouts.y_dtype)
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

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        result = scale_in_place(self._unscaled(inputs[0]).astype(self._dtype, copy=False), alpha)
        if out is None:
            return result
        if beta:
            result += out if beta == 1 else scale_in_place(out.copy(), beta)
        out[...] = result
        return out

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
    def __init__(self, problem: DenseResultProblem, as_csc: bool) -> None:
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

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        """A vector of the matrix's own type needs no temporary, nor SciPy's checks, which take 8 us."""
        x, a = inputs[0], self._state
        if out is None or x.ndim != 1 or beta or self._conjugated or not x.dtype == out.dtype == a.data.dtype:
            return super().run(inputs, out, alpha, beta)
        if not out.flags.carray or np.may_share_memory(out, x) or np.may_share_memory(out, a.data):
            return super().run(inputs, out, alpha, beta)
        out.fill(0)
        add_product = kernels.csc_matvec if self._as_csc else kernels.csr_matvec
        add_product(len(out), len(x), a.indptr, a.indices, a.data, x, out)
        return scale_in_place(out, alpha)


class Solve(_Kernel):
    description = "substitution, a row at a time"

    def __init__(self, problem: SolveProblem) -> None:
        self._substitution = Substitution(problem.pattern, problem.lower, problem.transposed)
        summed_in = sum_dtype(problem.layouts.y_dtype)
        dtype = summed_in if problem.values.dtype.kind == "c" else real_dtype(summed_in)
        super().__init__(problem, problem.csr(transpose=False, dtype=dtype))

    @property
    def workspace_bytes(self) -> int:
        return int(self._csr.workspace_bytes + self._substitution.nbytes + self._state.nbytes)

    def _state_for(self, values: Array) -> Coefficients:
        return self._substitution.coefficients(values)

    def _apply(self, state: Coefficients, x: Array) -> Array:
        return self._substitution.solve(state, x)
