"""The GPU kernels of products that have no terms. Before CUDA 13.0, cuSPARSE is wrong on a zero dimension."""

from collections.abc import Callable
from typing import Any

from plait._backends.shared.matrices.launches import bind_scale
from plait._core.choice import Candidate, Offers
from plait._core.kernel import GpuKernel
from plait._problems.dense_results import DenseResultProblem
from plait._problems.sparse_results import SampledProblem, SparseGpuKernel


def unless_empty(entry: Callable[[Any], Offers[Any]]) -> Callable[[DenseResultProblem], Offers[Any]]:
    """Gives an entry of a back end's table that asks `entry` only if there is something to multiply."""

    def offers(problem: DenseResultProblem) -> Offers[Any]:
        has_terms = problem.pattern.nnz and problem.layouts.width
        return entry(problem) if has_terms else [Candidate("empty", lambda: NoEntries(problem))]

    return offers


class NoEntries(GpuKernel):
    description = "there is nothing to multiply, so y is only scaled"

    def __init__(self, problem: DenseResultProblem) -> None:
        self.run = bind_scale(problem.gpu, problem.layouts.y_dtype, problem.y_shape)


class NoTerms(SparseGpuKernel):
    description = "there is nothing to multiply, so the values are only scaled"

    def __init__(self, problem: SampledProblem) -> None:
        self.pattern, self.run = problem.pattern, bind_scale(problem.gpu, problem.dtype, (problem.pattern.nnz, 1))
