"""SciPy's kernels, on one core of the host."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from plait._planning.choice import Candidate, Declined
from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait._sparse.dtypes import real_dtype
from plait._sparse.spmv.oriented import OrientedCsr
from plait._sparse.spmv.problem import HostKernel, Kernel, Problem
from plait._sparse.storage import Commit


def spmv_candidates(problem: Problem) -> Iterator[Candidate[Kernel] | Declined]:
    if problem.place.gpu:
        yield Declined("it runs on the CPU, and the work is on a GPU")
        return
    if problem.planned or not problem.transposed:
        yield Candidate("csr", lambda: _Spmv(problem, as_csc=False))
    if problem.transposed:
        yield Candidate("csc", lambda: _Spmv(problem, as_csc=True))


class _Spmv(HostKernel):
    def __init__(self, problem: Problem, as_csc: bool) -> None:
        self._csr = OrientedCsr(problem, transpose=problem.transposed and not as_csc)
        self._as_csc, self._conjugated = as_csc, problem.conjugated
        self._complex_dtype = np.result_type(problem.y_dtype, np.complex64)
        self._real_dtype = real_dtype(problem.y_dtype)
        self._wrap()
        self.description = "the CSR arrays read as CSC" if as_csc else "CSR, a row at a time"
        self.workspace_bytes = self._csr.workspace_bytes

    def _wrap(self) -> None:
        pattern = self._csr.pattern
        wrapped = scipy.sparse.csr_array((self._csr.values, pattern.indices, pattern.indptr), shape=pattern.shape)
        self._matrix = wrapped.T if self._as_csc else wrapped

    def multiply(self, x: Array) -> Array:
        matrix = self._matrix
        if matrix.dtype.kind == "c":
            x = x.astype(self._complex_dtype, copy=False)
            return (matrix @ x.conj()).conj() if self._conjugated else matrix @ x
        if x.dtype.kind != "c":
            return matrix @ x.astype(self._real_dtype, copy=False)
        # SciPy would convert the whole matrix to complex; two real columns need no such copy.
        parts = np.ascontiguousarray(x, self._complex_dtype).view(self._real_dtype).reshape(len(x), 2)
        return (matrix @ parts).view(self._complex_dtype)[:, 0]

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        staged = self._csr.stage(values, place)

        def commit() -> None:
            staged()
            self._wrap()

        return commit
