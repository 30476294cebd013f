"""The host's kernels for a batch, which take one member at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from plait._core.kernel import HostKernel
from plait._problems.batches import BatchProblem
from plait._problems.dense_results import MultiplyProblem, OperandLayouts
from plait._problems.layouts import DenseLayout
from plait._problems.sparse_results import SampledProblem
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype


class ByMembers(HostKernel, ABC):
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


class MemberProducts(ByMembers):
    """Sums and means, by a back end's kernel for one matrix."""

    def __init__(self, problem: BatchProblem, build: Callable[[MultiplyProblem], HostKernel]) -> None:
        super().__init__(problem)
        self._build = build

    def _of_member(self, *inputs: Array) -> Array:
        (values, x), problem = inputs, self.problem
        layouts, is_conjugated = OperandLayouts.of_vectors(x.dtype, self.dtype), "conjugated" in problem.variant
        single = MultiplyProblem(problem.place, self.pattern, values[:, 0], False, is_conjugated, layouts)
        sums = self._build(single).run([x], None, 1.0, 0.0)
        if problem.variant.startswith("mean"):
            for part in (sums.real, sums.imag) if self.dtype.kind == "c" else (sums,):
                part /= np.maximum(self.lengths, 1)[:, None]
        return sums


def one_sampled_product(problem: BatchProblem) -> SampledProblem:
    any_layout = DenseLayout((0, problem.width), dtype := problem.dtypes[-1], None)
    return SampledProblem(problem.place, dtype, False, problem.pattern, any_layout, any_layout)


class MemberSamples(ByMembers):
    def __init__(self, problem: BatchProblem, build: Callable[[SampledProblem], HostKernel]) -> None:
        super().__init__(problem)
        self._single = build(one_sampled_product(problem))

    def _of_member(self, *inputs: Array) -> Array:
        return self._single.run(inputs, None, 1.0, 0.0)[:, None]
