"""Iterative refinement. It makes each solution accurate, and it tells whether factors are of any use."""

from __future__ import annotations

import math
from enum import Enum, auto
from functools import partial

import numpy as np

from plait._backends.shared.factorization import Factorization
from plait._linalg.direct.scaling import Scaled
from plait._linalg.setting import Setting
from plait._ops.multiply import multiply
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place

_ROUNDINGS = 32  # of each row's terms, that its residual may have
_MOST_STEPS = 60  # each gains a bit at least
_LEAST_GAIN = 4  # of a step, with factors that are taken
_times = partial(multiply, deterministic=True)


class Verdict(Enum):
    SOUND = auto()
    SINGULAR = auto()
    UNSTABLE = auto()  # the matrix may still be regular


def judged(factors: Factorization, scaled: Scaled, setting: Setting) -> Verdict:
    """Refines a random vector towards the solution of A x = 0. Only a regular A and good factors take it to zero.

    Unlike a bound on the pivots or on the condition number, this does not depend on the scales of rows and columns.
    """
    x, left = setting.noise(1), 1.0
    for step in range(_MOST_STEPS):
        x = x - factors.solve(setting.place, _times(scaled.matrix, x), False)
        size = float(abs(x).max())
        left *= size
        # Far below a rounding, since a null vector may be only a small part of the start.
        if left <= setting.eps**1.5:
            return Verdict.SOUND
        if not math.isfinite(size):
            return Verdict.UNSTABLE
        x /= size
        if step and size > 1 / _LEAST_GAIN:
            break
    is_null = abs(_times(scaled.matrix, x)).max() <= _ROUNDINGS * setting.eps * _times(scaled.magnitudes, abs(x)).max()
    return Verdict.SINGULAR if is_null else Verdict.UNSTABLE


def refined(factors: Factorization, scaled: Scaled, place: Place, b: Array, is_adjoint: bool) -> Array:
    """Solves with the scaled matrix, until each row's residual is rounding in b's type or gains no more."""
    a, magnitudes = scaled.matrix, scaled.magnitudes
    if is_adjoint:
        a, magnitudes = a.H, magnitudes.T
    limits = np.finfo(b.dtype)
    x, last = _solved(factors, a.dtype, place, b, is_adjoint), (math.inf, math.inf)
    for _ in range(_MOST_STEPS):
        residual = b - _times(a, x)
        sizes = abs(residual)
        worst = float((sizes / (_times(magnitudes, abs(x)) + abs(b) + limits.tiny)).max())
        if not worst > _ROUNDINGS * limits.eps:
            break
        # Where b and x are nearly zero, a row's share may stay large while the residual falls.
        if (largest := float(sizes.max())) > last[1] / 2 and worst > last[0] / 2:
            break
        x, last = x + _solved(factors, a.dtype, place, residual, is_adjoint), (worst, largest)
    return x


def _solved(factors: Factorization, dtype: DType, place: Place, b: Array, is_adjoint: bool) -> Array:
    """`b` may have a wider type than the factors' `dtype`."""
    if b.dtype == dtype:
        return factors.solve(place, b, is_adjoint)
    solve = partial(_solved, factors, dtype, place, is_adjoint=is_adjoint)
    if b.dtype.kind == "c" and dtype.kind != "c":
        return solve(b.real) + 1j * solve(b.imag)
    size = float(abs(b).max()) or 1.0  # single precision has a smaller range
    return solve((b / size).astype(dtype)).astype(b.dtype) * size
