"""Chebyshev's iteration on the matrix scaled by its diagonal, as a preconditioner. It takes no dot products."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from plait._errors import UnsuitableMatrixError
from plait._linalg.engine.recording import Vector
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.preconditioners.jacobi import Jacobi
from plait._linalg.preconditioners.preconditioner import Preconditioner, made_from
from plait._linalg.setting import Setting, checked_count
from plait._matrix.matrix import SparseMatrix
from plait._runtime.hook import untraced

_STEPS, _MARGIN = 20, 1.1  # of the estimate of the largest eigenvalue


class Chebyshev(Jacobi):
    """It keeps the values that its bound was found for: with others, it might not be definite."""

    _values: SparseMatrix | None = None

    def __init__(self, a: SparseMatrix, device: int, degree: int) -> None:
        super().__init__(a, device)
        self._degree, self.title = degree, f"a Chebyshev polynomial of degree {degree}"
        self._spread = max(2 * (degree + 1) ** 2, 10)  # of the eigenvalues that it brings near 1

    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        inverse = self._found(a, setting.place.xp)
        if not np.isfinite(highest := _largest_eigenvalue(a, inverse, setting)):
            raise UnsuitableMatrixError(f"{self.title} needs a matrix with no infinity or NaN")
        if self._values is None:
            self._values, self.inverse = a, inverse
        else:
            self._values.set_values(a._view.storage.values)
            self.inverse[...] = inverse
        self._highest = highest

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.matrix.nnz * self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.title} in A over its diagonal, on [{self._highest / self._spread:.3g}, {self._highest:.3g}]"

    def record(self, x: Vector, y: Vector, conjugate: bool = False) -> None:
        assert self._values is not None
        run, values = x.recording, self._values.H if conjugate else self._values
        a = run.once((self, conjugate), partial(MatrixOperator, values, self.device, True))
        # The spread alone decides the recurrence. It is Saad's algorithm 12.1.
        ratio = (self._spread + 1) / (self._spread - 1)
        over_center = run.variable(read=lambda: 2 / (self._highest * (1 + 1 / self._spread)))
        inverse, rho = run.given(self.inverse), 1 / ratio
        scaled, residual = run.vector(x.length), run.vector(x.length)
        scaled.set_product(inverse, x, conjugate)
        # Two vectors take turns, so that a pass can write one while its product reads the other.
        step, product = run.vector(x.length).set(over_center * scaled), run.vector(x.length)
        total = [y, run.vector(x.length)][:: -1 if self._degree % 2 else 1]
        total[0].set(step)
        for _ in range(self._degree):
            rho, last = 1 / (2 * ratio - rho), rho
            scaled.set_product(inverse, residual.set(x - a(total[0], product)), conjugate)
            step.set(run.constant(rho * last) * step + (run.constant(2 * rho * ratio) * over_center) * scaled)
            total[1].set(total[0] + step)
            total.reverse()


def _largest_eigenvalue(a: SparseMatrix, inverse: Any, setting: Setting) -> float:
    """Gives the lower of Gershgorin's bound and Arnoldi's estimate with a margin, for A over its diagonal."""
    if not a.shape[0]:
        return 1.0
    bound, steps = float((abs(a).sum(axis=1) * abs(inverse)).max()), min(_STEPS, a.shape[0])
    if not np.isfinite(bound):
        return bound
    # Scaled on both sides, a Hermitian matrix stays so, and its Ritz values come nearest.
    run, basis = setting.recording(), setting.basis(steps)
    left, right = (run.given(each) for each in (inverse / abs(inverse) ** 0.5, abs(inverse) ** 0.5))
    with run.section("step"):
        v = run.vector(a.shape[0])
        v.set_product(right, run.given(basis.newest))
        w = setting.a(v)
        w.set_product(left, w)
        run.extend(basis, w)
    basis.newest[...] = setting.noise(0)
    basis.begin()
    basis.grow(setting.machine(run), steps)
    return min(bound, _MARGIN * float(abs(np.linalg.eigvals(basis.hessenberg()[:-1])).max()))


@untraced
def chebyshev(A: Any, degree: int = 3, *, device: Any = None) -> Preconditioner:
    """Gives a polynomial in A over its diagonal, for a definite A or one near that. It costs `degree` products."""
    return made_from(A, device, lambda a, device: Chebyshev(a, device, checked_count(degree, "degree", 3)))
