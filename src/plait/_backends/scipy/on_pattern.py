"""The products of two sparse matrices whose pattern is known beforehand, which SciPy lacks."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from plait._matrix.pattern import Pattern, cut_rows, expand
from plait._problems.sparse_results import EntrywiseProblem, MaskedProblem, SparseHostKernel
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.places import Place

_TERMS_AT_A_TIME = 1 << 16


class Entrywise(SparseHostKernel):
    description = "one pass over the values"
    pattern: Pattern

    def __init__(self, problem: EntrywiseProblem) -> None:
        self.pattern = problem.pattern

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        return scale_in_place(inputs[0] * inputs[1] if len(inputs) > 1 else inputs[0].copy(), alpha)


class Masked(SparseHostKernel):
    description = "a search of the longer row for each column of the shorter"
    pattern: Pattern

    def __init__(self, problem: MaskedProblem) -> None:
        self.pattern, self._dtype, u, w = problem.pattern, problem.dtype, problem.a, problem.b
        if max(u.shape[0], w.shape[0]) * u.shape[1] >= 2**63:  # or the keys would overflow
            used = np.union1d(u.indices, w.indices)
            u, w = u.on_columns(problem.place, used), w.on_columns(problem.place, used)
        self._operands = u, w

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        mask, (u, w), (first, second) = self.pattern, self._operands, inputs
        values = np.zeros(mask.nnz, self._dtype)
        rows, columns = expand(Place(), mask.indptr, mask.nnz), mask.indices
        walks_u = np.diff(u.indptr)[rows] <= np.diff(w.indptr)[columns]
        _add_terms(values, np.flatnonzero(walks_u), (u, first, rows), (w, second, columns))
        _add_terms(values, np.flatnonzero(~walks_u), (w, second, columns), (u, first, rows))
        return scale_in_place(values, alpha)


def _add_terms(
    sums: Array, entries: Array, shorter: tuple[Pattern, Array, Array], longer: tuple[Pattern, Array, Array]
) -> None:
    """Adds the terms of `entries` to `sums`. Each side is a pattern, its values, and its row for each mask entry."""
    (walked, walked_values, walked_rows), (searched, searched_values, searched_rows) = shorter, longer
    width = np.int64(searched.shape[1])
    keys = expand(Place(), searched.indptr, searched.nnz) * width + searched.indices
    lengths = np.diff(walked.indptr)[walked_rows[entries]]
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    for start, end in pairwise(cut_rows(ends, _TERMS_AT_A_TIME)):
        owners = np.repeat(np.arange(start, end), lengths[start:end])
        targets = entries[owners]
        places = walked.indptr[walked_rows[targets]] + np.arange(ends[start], ends[end]) - ends[owners]
        wanted = searched_rows[targets] * width + walked.indices[places]
        found = np.minimum(np.searchsorted(keys, wanted), searched.nnz - 1)
        meets = keys[found] == wanted
        np.add.at(sums, targets[meets], walked_values[places[meets]] * searched_values[found[meets]])
