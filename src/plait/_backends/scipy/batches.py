"""The problems with leading axes, one member at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from plait._backends.scipy.dense_results import Multiply
from plait._backends.scipy.sampled import Sampled
from plait._core.kernel import HostKernel
from plait._matrix.pattern import cut_rows
from plait._problems.batches import BatchProblem
from plait._problems.dense_results import MultiplyProblem, OperandLayouts
from plait._problems.layouts import DenseLayout
from plait._problems.sparse_results import SampledProblem
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype

_TERMS_AT_ONCE = 1 << 17  # so that they stay in the cache


class _ByMembers(HostKernel, ABC):
    description = "one member of the batch at a time"

    def __init__(self, problem: BatchProblem) -> None:
        self.problem, self.pattern, self.dtype = problem, problem.pattern, sum_dtype(problem.dtypes[-1])
        self.lengths = np.diff(problem.pattern.indptr)

    @abstractmethod
    def _of_member(self, *inputs: Array) -> Array:
        """Gives a new array, of `dtype`."""

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        assert out is not None
        for member in np.ndindex(self.problem.batch):
            result = scale_in_place(self._of_member(*(each[member] for each in inputs)), alpha)
            out[member] = result + scale_in_place(out[member].astype(self.dtype), beta) if beta else result
        return out

    def _of_rows(self, array: Array, rows: slice = slice(None)) -> Array:
        """Gives each entry its row of an array."""
        return array[rows].repeat(self.lengths[rows], axis=0)

    def _reduced(self, join: np.ufunc, terms: Array, rows: slice = slice(None)) -> Array:
        """Joins the terms of each row. An empty one gives 0."""
        starts, is_filled = self.pattern.indptr[:-1][rows], self.lengths[rows] > 0
        result = np.zeros((len(starts), terms.shape[1]), terms.dtype)
        result[is_filled] = join.reduceat(terms, starts[is_filled] - starts[0], axis=0)
        return result

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        """Gives runs of rows and their entries, so that the terms never take much memory."""
        indptr = self.pattern.indptr
        for first, end in pairwise(cut_rows(indptr, _TERMS_AT_ONCE // max(self.problem.width, 1))):
            yield slice(first, end), slice(indptr[first], indptr[end])


class Product(_ByMembers):
    def _of_member(self, *inputs: Array) -> Array:
        (values, x), problem = inputs, self.problem
        layouts, is_conjugated = OperandLayouts.of_vectors(x.dtype, self.dtype), "conjugated" in problem.variant
        single = MultiplyProblem(problem.place, self.pattern, values[:, 0], False, is_conjugated, layouts)
        sums = Multiply(single, as_csc=False).run([x], None, 1.0, 0.0)
        if problem.variant.startswith("mean"):
            for part in (sums.real, sums.imag) if self.dtype.kind == "c" else (sums,):
                part /= np.maximum(self.lengths, 1)[:, None]
        return sums


class Extreme(_ByMembers):
    def _of_member(self, *inputs: Array) -> Array:
        values, x = (np.ascontiguousarray(each, self.dtype) for each in inputs)
        join, columns = np.maximum if self.problem.variant == "max" else np.minimum, self.pattern.indices
        return np.concatenate(
            [self._reduced(join, values[some] * x.take(columns[some], 0), rows) for rows, some in self._chunks()]
        )


def product(problem: BatchProblem) -> HostKernel:
    return (Extreme if problem.variant in ("max", "min") else Product)(problem)


class _Chosen(_ByMembers):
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


class SampledProduct(_ByMembers):
    @cached_property
    def _single(self) -> Sampled:
        any_layout = DenseLayout((0, 0), self.dtype, None)
        return Sampled(SampledProblem(self.problem.place, self.dtype, False, self.pattern, any_layout, any_layout))

    def _of_member(self, *inputs: Array) -> Array:
        return self._single.run(inputs, None, 1.0, 0.0)[:, None]


class SampledAdd(_ByMembers):
    def _of_member(self, *inputs: Array) -> Array:
        u, v = (each.astype(self.dtype, copy=False) for each in inputs)
        return self._of_rows(u) + v.take(self.pattern.indices, 0)


class Softmax(_ByMembers):
    def _of_member(self, *inputs: Array) -> Array:
        values = inputs[0].astype(self.dtype, copy=False)
        powers = np.exp(values - self._of_rows(self._reduced(np.maximum, values)))
        return powers / self._of_rows(self._reduced(np.add, powers))


class SoftmaxGradient(_ByMembers):
    def _of_member(self, *inputs: Array) -> Array:
        p, g = (each.astype(self.dtype, copy=False) for each in inputs)
        return p * (g - self._of_rows(self._reduced(np.add, p * g)))
