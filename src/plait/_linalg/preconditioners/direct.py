"""`factorize`: a matrix's whole inverse, by cuDSS or SuperLU."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import numpy as np

from plait._backends.cudss import factors as cudss
from plait._backends.cudss.library import open_library
from plait._backends.scipy import superlu
from plait._backends.shared.factorization import Factorization
from plait._errors import UnsuitableMatrixError
from plait._linalg.direct.refinement import Verdict, judged, refined
from plait._linalg.direct.scaling import Scaled, equilibrated
from plait._linalg.engine.operator import Operator
from plait._linalg.preconditioners.preconditioner import Approximation, Preconditioner, made_from
from plait._linalg.setting import Setting
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array
from plait._runtime.devices import CPU, cuda_major, open_gpu
from plait._runtime.hook import untraced
from plait._runtime.places import Place
from plait.toolchain import DynamicLibNotFoundError


def why_no_cudss(device: int) -> str | None:
    library = open_library(open_gpu(device).architecture)
    return library if isinstance(library, str) else None


class Factors(Approximation):
    """On a GPU without cuDSS, SuperLU works on the host. Each product waits for its result, so no graph holds it."""

    title = "the direct solver's factors"
    is_costly = True
    _scaled: Scaled

    def __init__(self, a: SparseMatrix, device: int, deterministic: bool = False) -> None:
        super().__init__(a, device)
        library = None if device == CPU else open_library(open_gpu(device).architecture)
        if library is None or isinstance(library, str):
            self._methods_for = superlu.methods_for
        else:
            self._methods_for = partial(cudss.methods_for, library, deterministic)
        self._factors: Factorization | None = None
        self._is_overwritten = False  # by an update that failed
        self._lock = threading.Lock()

    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        if not a.shape[0]:
            return
        with self._lock, np.errstate(all="ignore"):
            scaled, factors = equilibrated(a, setting), self._factors
            self._is_overwritten = factors is not None
            if not factors or _tried(factors, scaled, setting) is not Verdict.SOUND:
                factors = self._analysed(scaled, setting)
            self._factors, self._scaled, self._is_overwritten = factors, scaled, False

    def _analysed(self, scaled: Scaled, setting: Setting) -> Factorization:
        for method in self._methods_for(scaled.traits):
            factors = method(scaled.matrix._view.storage.pattern)
            if (verdict := _tried(factors, scaled, setting)) is Verdict.SOUND:
                return factors
            del factors  # the next needs its memory, and so may whoever holds the error
            if verdict is Verdict.SINGULAR:
                break
        wider = f", or use {np.promote_types(self.dtype, float)}" * (setting.eps > 1e-10)
        raise UnsuitableMatrixError(
            f"A is singular, or too near that for {self.dtype}. Fix the unknowns that it leaves free, as with a "
            f"boundary condition{wider}. For least squares, use lsmr"
        )

    @property
    def nbytes(self) -> int:
        if not self._factors:
            return 0
        own = self._scaled
        arrays = own.matrix._view.storage.values, own.magnitudes._view.storage.values, own.left, own.right
        return self._factors.nbytes + sum(each.nbytes for each in arrays)

    def describe(self) -> str:
        return f"{self._factors.title}, of {self._factors.entries:,} entries" if self._factors else "empty factors"

    def apply(self, x: Array, y: Array, stream: Any, is_adjoint: bool = False) -> None:
        place = Place.on(self.device, stream=stream)
        with self._lock, np.errstate(all="ignore"):
            if not (factors := self._factors):
                return
            scaled = self._scaled
            if self._is_overwritten:  # a copy for that case would double the memory of each update
                factors.factorize(place, scaled.matrix._view.storage.values)
                self._is_overwritten = False
            before, after = (scaled.right, scaled.left) if is_adjoint else (scaled.left, scaled.right)
            y[...] = after * refined(factors, scaled, place, before * x, is_adjoint)
            place.wait()  # an update on another stream may free what this reads

    def adjoint(self) -> Operator:
        return _Adjoint(self)


class _Adjoint(Operator):
    def __init__(self, factors: Factors) -> None:
        self._factors, self.shape, self.dtype, self.device = factors, factors.shape, factors.dtype, factors.device

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        self._factors.apply(x, y, stream, is_adjoint=True)

    def adjoint(self) -> Operator:
        return self._factors


def _tried(factors: Factorization, scaled: Scaled, setting: Setting) -> Verdict:
    if not factors.factorize(setting.place, scaled.matrix._view.storage.values):
        return Verdict.UNSTABLE
    return judged(factors, scaled, setting)


def _without_the_host(a: SparseMatrix, device: int) -> Factors:
    if device != CPU and (reason := why_no_cudss(device)):
        raise DynamicLibNotFoundError(
            f'factorize on a GPU needs cuDSS. Install plait\'s extra cu{cuda_major()}-direct, or pass device="cpu" '
            f"for SuperLU.\n{reason}"
        )
    return Factors(a, device)


@untraced
def factorize(A: Any, *, device: Any = None) -> Preconditioner:
    """Factorises A, so that `M @ b` solves A x = b: by cuDSS on a GPU, and by SuperLU on the CPU.

    Each solution is refined until its residual is rounding. A matrix that is singular in its precision is an error.
    """
    return made_from(A, device, _without_the_host)
