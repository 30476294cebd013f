"""CSR arrays as a kernel needs them: the matrix's own where they will do, else a copy that follows them."""

from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place
from plait._sparse.spmv.problem import Problem
from plait._sparse.storage import Commit


class OrientedCsr:
    def __init__(
        self, problem: Problem, *, transpose: bool, conjugate: bool = False, dtype: DType | None = None
    ) -> None:
        self.pattern, self._order = problem.orientation if transpose else (problem.pattern, None)
        self.values = problem.values
        self._conjugate = conjugate
        self._dtype = dtype or problem.values.dtype
        self._is_copy = transpose or conjugate or self._dtype != problem.values.dtype
        self.workspace_bytes = 0 if self._order is None else self.pattern.nbytes + self._order.nbytes
        if self._is_copy:
            with problem.place.working("copying the matrix's values"):
                self.values = self._derive(problem.values)
                problem.place.wait()
            self.workspace_bytes += self.values.nbytes

    def _derive(self, values: Array) -> Array:
        if self._order is not None:
            values = values[self._order]
        if self._conjugate:
            values = values.conj()
        return values.astype(self._dtype, copy=False)

    def stage(self, values: Array, place: Place) -> Commit:
        derived = self._derive(values)

        def commit() -> None:
            if not place.gpu:
                self.values = derived
            elif self._is_copy:
                self.values[...] = derived

        return commit
