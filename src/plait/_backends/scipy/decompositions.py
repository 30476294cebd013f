"""SVD and QR by SciPy's LAPACK, one matrix after the other, on as many threads as its BLAS takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg

from plait._core.choice import Backend, only
from plait._problems.decompositions import (
    DecompositionProblem,
    Keep,
    QrKernel,
    QrProblem,
    SvdKernel,
    SvdProblem,
    Tall,
    rows_at,
)
from plait._runtime.arrays import Array

_DRIVERS = "gesdd", "gesvd"  # the first is several times faster, but fails on a few matrices
_HEADROOM = 2.0**32  # between the largest element and the largest number, so that no reflector overflows


def _largest_part(problem: DecompositionProblem, matrices: Array) -> float:
    parts = matrices.view(matrices.real.dtype)
    if not np.isfinite(largest := np.maximum(parts.max(), -parts.min())):  # on which LAPACK may never end
        raise problem.not_finite()
    return float(largest)


class Svd(SvdKernel):
    def __init__(self, problem: SvdProblem) -> None:
        self._problem = problem

    def run(self, matrices: Array, keep: Keep) -> Array:
        problem = self._problem
        _largest_part(problem, matrices)
        vectors, values = np.empty(problem.left_offsets[-1], problem.dtype), np.empty(problem.value_offsets[-1])
        talls = [Tall(*row) for row in problem.tall.tolist()]
        for tall in talls:
            u, tall.values(values)[...], tall.short_vectors(vectors)[...] = self._factors(tall, matrices)
            tall.long_vectors(vectors)[...] = u.T
        counts = keep(values)
        for power, offsets, lengths in zip(
            problem.powers, (problem.left_offsets, problem.right_offsets), (problem.rows, problem.columns), strict=True
        ):
            for tall, offset, count, length in zip(talls, offsets, counts, lengths, strict=False) if power else ():
                rows_at(vectors, offset, count, length)[...] *= tall.values(values)[:count, None] ** power
        return vectors

    def _factors(self, tall: Tall, matrices: Array) -> Any:
        for driver in _DRIVERS:
            try:
                u, s, vh = scipy.linalg.svd(tall.columns(matrices).T, False, check_finite=False, lapack_driver=driver)
            except np.linalg.LinAlgError:
                continue
            if np.isfinite(u.sum() + vh.sum()) and not np.isnan(s).any():  # gesdd can also fail without a word
                return u, s, vh
        raise self._problem.not_converged(tall, " or ".join(_DRIVERS))


class Qr(QrKernel):
    def __init__(self, problem: QrProblem) -> None:
        self._problem = problem

    def run(self, matrices: Array) -> Array:
        problem, most = self._problem, float(np.finfo(matrices.dtype).max)
        if is_huge := _largest_part(problem, matrices) > most / _HEADROOM:
            matrices *= 1 / _HEADROOM
        vectors = np.empty(problem.left_offsets[-1], problem.dtype)
        fields = problem.offsets, problem.rows, problem.columns, problem.left_offsets, problem.right_offsets
        for offset, rows, columns, left, right in zip(*(each.tolist() for each in fields), strict=False):
            matrix = rows_at(matrices, offset, columns, rows).T
            q, r = scipy.linalg.qr(matrix, overwrite_a=True, mode="economic", check_finite=False)
            signs = np.copysign(1, r.diagonal().real)[:, None]  # LAPACK's diagonal is real
            if is_huge:
                if abs(r).max() > most / _HEADROOM:
                    raise problem.overflow()
                r *= _HEADROOM
            np.multiply(q.T, signs, out=rows_at(vectors, left, len(r), rows))
            np.multiply(r, signs, out=rows_at(vectors, right, len(r), columns))
        return vectors


BACKEND = Backend[Any](on_gpu=False, table={SvdProblem: only("gesdd", Svd), QrProblem: only("geqrf", Qr)})
