"""Scales a matrix's rows and columns until their largest entries are near 1. Powers of two change no digit."""

from __future__ import annotations

from typing import NamedTuple

from plait._backends.shared.factorization import Traits
from plait._errors import UnsuitableMatrixError
from plait._linalg.preconditioners.jacobi import first_not_finite
from plait._linalg.setting import Setting
from plait._linalg.symmetry import has_hermitian_entries
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.pattern import expand
from plait._runtime.arrays import Array

_MOST_SWEEPS = 12  # each halves the exponents
_STRONG = 0.01  # of a scaled diagonal entry


class Scaled(NamedTuple):
    """`matrix` is diag(left) A diag(right), and `magnitudes` is its `abs`."""

    matrix: SparseMatrix
    magnitudes: SparseMatrix
    left: Array
    right: Array
    traits: Traits


def equilibrated(a: SparseMatrix, setting: Setting) -> Scaled:
    """This is Ruiz's iteration. A Hermitian matrix stays so. `a` is a `snapshot`, and the operator of `setting`."""
    place, storage = setting.place, a._view.storage
    xp, values, columns = place.xp, storage.values, storage.pattern.indices
    rows = expand(place, storage.pattern.indptr, a.nnz)
    if (entry := first_not_finite(xp, values)) is not None:
        raise UnsuitableMatrixError(f"A cannot be factorised: row {int(rows[entry])} has an infinity or a NaN")
    is_hermitian, diagonal = has_hermitian_entries(setting, a), a.diagonal()
    sizes, magnitudes = abs(values), abs(a)
    left = right = xp.ones(a.shape[0], sizes.dtype)
    for sweep in range(_MOST_SWEEPS):
        of_rows = magnitudes.max(axis=1)
        of_columns = of_rows if is_hermitian else magnitudes.max(axis=0)
        for name, largest in [("row", of_rows), ("column", of_columns)] * (sweep == 0):
            if not largest.all():
                raise UnsuitableMatrixError(f"A is singular: {name} {int(largest.argmin())} has only zeros")
        steps = [xp.exp2(-xp.floor(xp.log2(each) / 2 + 0.5)) for each in (of_rows, of_columns)]
        if ((steps[0] == 1) & (steps[1] == 1)).all():
            break
        left, right = left * steps[0], right * steps[1]
        magnitudes = wrap(storage.sibling(place, sizes * left.take(rows) * right.take(columns)))
    if is_negative := bool((diagonal.real < 0).all()):
        left = -left
    is_strong = bool((abs(diagonal * left * right) >= _STRONG).all())
    traits = Traits(is_hermitian, is_strong, is_negative or bool((diagonal.real > 0).all()))
    scaled = wrap(storage.sibling(place, values * left.take(rows) * right.take(columns)))
    return Scaled(scaled, magnitudes, left, right, traits)
