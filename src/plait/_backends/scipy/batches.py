"""The problems with leading axes, one member at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from plait._backends.scipy.dense_results import Multiply
from plait._backends.scipy.sampled import Sampled
from plait._backends.shared.matrices.members import ByMembers, MemberProducts, MemberSamples
from plait._core.kernel import HostKernel
from plait._matrix.entries.host import along_rows
from plait._matrix.pattern import cut_rows
from plait._problems.batches import BatchProblem
from plait._runtime.arrays import Array
from plait._runtime.numbers.sparse_types import sum_dtype

_TERMS_AT_ONCE = 1 << 17  # so that they stay in the cache


class _ByRows(ByMembers):
    def _of_rows(self, array: Array, rows: slice = slice(None)) -> Array:
        """Gives each entry its row of an array."""
        return array[rows].repeat(self.lengths[rows], axis=0)

    def _reduced(self, join: np.ufunc, terms: Array, rows: slice = slice(None)) -> Array:
        """Joins the terms of each row. An empty one gives 0."""
        indptr = self.pattern.indptr[rows.start :][: len(self.lengths[rows]) + 1]
        return along_rows(join, indptr - indptr[0], terms)

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        """Gives runs of rows and their entries, so that the terms never take much memory."""
        indptr = self.pattern.indptr
        for first, end in pairwise(cut_rows(indptr, _TERMS_AT_ONCE // max(self.problem.width, 1))):
            yield slice(first, end), slice(indptr[first], indptr[end])


class Extreme(_ByRows):
    def _of_member(self, *inputs: Array) -> Array:
        values, x = (np.ascontiguousarray(each, self.dtype) for each in inputs)
        join, columns = np.maximum if self.problem.variant == "max" else np.minimum, self.pattern.indices
        return np.concatenate(
            [self._reduced(join, values[some] * x.take(columns[some], 0), rows) for rows, some in self._chunks()]
        )


def product(problem: BatchProblem) -> HostKernel:
    return Extreme(problem) if problem.is_extreme else MemberProducts(problem, partial(Multiply, as_csc=False))


def sampled_product(problem: BatchProblem) -> HostKernel:
    return MemberSamples(problem, Sampled)


class _Chosen(_ByRows):
    def _terms(self, values: Array, x: Array, top: Array, first: Array, second: Array) -> Array:
        """All have a row for each entry. It gives first * second where value * x gave `top`, and else 0."""
        summed_in = sum_dtype(top.dtype)
        terms = (values.astype(summed_in) * x.astype(summed_in, copy=False)).astype(top.dtype, copy=False)
        products = first.astype(self.dtype, copy=False) * second.astype(self.dtype, copy=False)
        return np.where((terms == top) | (terms != terms), products, 0)


class ChosenProduct(_Chosen):
    def _of_member(self, *inputs: Array) -> Array:
        (values, x, top, weights, z), found = inputs, []
        for rows, some in self._chunks():
            columns = self.pattern.indices[some]
            pair = (
                (self._of_rows(x, rows), top[columns])
                if self.problem.variant
                else (x[columns], self._of_rows(top, rows))
            )
            other = z[columns] if len(z) > 1 else z
            found.append(self._reduced(np.add, self._terms(values[some], *pair, weights[some], other), rows))
        return np.concatenate(found)


class ChosenSampled(_Chosen):
    def _of_member(self, *inputs: Array) -> Array:
        (values, x, top, u, w), found = inputs, []
        for rows, some in self._chunks():
            columns = self.pattern.indices[some]
            factors = self._of_rows(u, rows), w[columns] if len(w) > 1 else w
            found.append(self._terms(values[some], x[columns], self._of_rows(top, rows), *factors).sum(1))
        return np.concatenate(found)[:, None]


class SampledAdd(_ByRows):
    def _of_member(self, *inputs: Array) -> Array:
        u, v = (each.astype(self.dtype, copy=False) for each in inputs)
        return self._of_rows(u) + v.take(self.pattern.indices, 0)


class Softmax(_ByRows):
    def _of_member(self, *inputs: Array) -> Array:
        values = inputs[0].astype(self.dtype, copy=False)
        powers = np.exp(values - self._of_rows(self._reduced(np.maximum, values)))
        return powers / self._of_rows(self._reduced(np.add, powers))


class SoftmaxGradient(_ByRows):
    def _of_member(self, *inputs: Array) -> Array:
        p, g = (each.astype(self.dtype, copy=False) for each in inputs)
        return p * (g - self._of_rows(self._reduced(np.add, p * g)))
