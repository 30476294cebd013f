"""cuDSS's factorisations. It replaces a tiny pivot without a word, so the caller must check what they solve."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait._backends.cudss.library import Library
from plait._backends.shared.factorization import Factorization, Method, Traits, with_narrow_indices
from plait._errors import DeviceError
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place

_SILENT = logging.Logger("nvmath", logging.CRITICAL)  # or nvmath would write to the root logger


class Mode(NamedTuple):
    """The strings are members of cuDSS's enumerations."""

    title: str
    real_type: str
    complex_type: str
    matching: str = "NONE"
    pivoting: str = "AUTO"
    reordering: str = "DEFAULT"


_CHOLESKY = Mode("Cholesky", "SPD", "HPD")
_LDL = Mode("LDL with matching", "SYMMETRIC", "HERMITIAN", "MAX_DIAG_PRODUCT", "BUNCH_KAUFMAN")
_LU = Mode("LU with matching", "GENERAL", "GENERAL", "MAX_DIAG_PRODUCT")
_GLOBAL_LU = Mode("LU with global pivoting", "GENERAL", "GENERAL", reordering="COLAMD")


class Cudss(Factorization):
    """nvmath works on CuPy's current stream, which is that of the place."""

    def __init__(self, library: Library, mode: Mode, deterministic: bool, pattern: Pattern) -> None:
        self._library, self._mode, self._deterministic = library, mode, deterministic
        self._pattern, self.title = pattern, f"cuDSS's {mode.title}"
        self._solver: Any = None
        self._of_adjoint: Cudss | None = None

    def factorize(self, place: Place, values: Array) -> bool:
        self._of_adjoint = None
        try:
            return self._factorize(place, values)
        except MemoryError:
            place.xp.get_default_memory_pool().free_all_blocks()  # cuDSS takes its memory from the driver
            return self._factorize(place, values)

    def _factorize(self, place: Place, values: Array) -> bool:
        with self._library.calling() as api:
            if self._solver is None:
                self._solver = self._analysed(place, values)
            self._values[...] = values
            self._data(api.data_set, "INFO")  # an earlier failure would stay
            self._solver.factorize()
            if self._read("INFO"):
                return False
            self.entries = self._read("LU_NNZ")
            self.nbytes = self.entries * values.itemsize + self._values.nbytes + self._b.nbytes
            return True

    def _analysed(self, place: Place, values: Array) -> Any:
        from cupyx.scipy.sparse import csr_matrix

        assert place.gpu
        api, mode = self._library.api, self._mode
        # nvmath keeps an analysis only while these arrays stay where they are.
        self._values, self._b = values.copy(), place.xp.zeros(self._pattern.shape[0], values.dtype)
        indptr, indices = with_narrow_indices(self._pattern).csr
        a = csr_matrix((self._values, indices, indptr), shape=self._pattern.shape)
        self._values = a.data
        kind = api.MatrixType[mode.complex_type if values.dtype.kind == "c" else mode.real_type]
        options = {"sparse_system_type": kind, "logger": _SILENT, "blocking": True}
        solver = self._library.solver_class(a, self._b, options=options)
        place.gpu.finalize(self, partial(_free, self._library, solver))
        solver.plan_config.reordering_algorithm = api.ReorderingAlg[mode.reordering]
        solver.plan_config.matching_algorithm = api.MatchingAlg[mode.matching]
        solver.plan_config.pivot_type = api.PivotType[f"PIVOT_{mode.pivoting}"]
        if self._deterministic:
            _configure(api, solver, "DETERMINISTIC_MODE", 1)
            solver.plan_config.use_superpanels = mode.pivoting != "BUNCH_KAUFMAN"  # cuDSS refuses all three together
        solver.plan()
        return solver

    def _data(self, function: Any, name: str, *more: int) -> int:
        api, solver = self._library.api, self._solver
        value = np.zeros(1, api.get_data_param_dtype(api.DataParam[name]))
        function(solver.handle, solver.data_ptr, api.DataParam[name], value.ctypes.data, value.nbytes, *more)
        return int(value[0])

    def _read(self, name: str) -> int:
        """nvmath 1.1's own `factorization_info` works only on the thread that imported it."""
        written = np.zeros(1, np.uint64)
        return self._data(self._library.api.data_get, name, written.ctypes.data)

    def solve(self, place: Place, b: Array, is_adjoint: bool) -> Array:
        if is_adjoint and self._mode.reordering == "COLAMD":
            return self._adjoint(place).solve(place, b, False)
        with self._library.calling() as api:
            if self._mode.real_type == "GENERAL":
                flipped = "CONJUGATE_TRANSPOSE" if b.dtype.kind == "c" else "TRANSPOSE"
                _configure(api, self._solver, "SOLVE_MODE", api.SolveMode[flipped if is_adjoint else "NORMAL"])
            self._b[...] = b
            return self._solver.solve()

    def _adjoint(self, place: Place) -> Cudss:
        """cuDSS has no transposed solve after global pivoting."""
        if not self._of_adjoint:
            pattern, values = self._pattern.transposed(place, self._values.conj())
            made = Cudss(self._library, self._mode, self._deterministic, pattern)
            if not made.factorize(place, values):
                raise DeviceError(f"{self._library.title} factorised A, but not its adjoint; use device='cpu'")
            self._of_adjoint = made
        return self._of_adjoint


def _configure(api: Any, solver: Any, name: str, setting: int) -> None:
    """Sets what `DirectSolver` has no property for."""
    value = np.array([setting], api.get_config_param_dtype(api.ConfigParam[name]))
    api.config_set(solver.config_ptr, api.ConfigParam[name], value.ctypes.data, value.nbytes)


def _free(library: Library, solver: Any) -> None:
    with library.lock:
        solver.free()


def methods_for(library: Library, deterministic: bool, traits: Traits) -> list[Method]:
    """Gives the fastest first, and the surest last."""
    modes = [_CHOLESKY] * traits.may_be_definite + [_LDL] * traits.is_hermitian + [_LU, _GLOBAL_LU]
    return [partial(Cudss, library, mode, deterministic) for mode in modes]
