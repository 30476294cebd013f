"""The table of plait's own GPU kernels for matrices."""

from __future__ import annotations

from typing import Any

from plait._backends.native.batches.stacks import OnStacks
from plait._backends.native.products.offers import for_a_vector, for_several_columns
from plait._backends.native.solve import Solve
from plait._backends.native.sparse_results.on_pattern import Entrywise, Masked
from plait._backends.native.sparse_results.patterns import spans_many_windows, sparse_product
from plait._backends.native.sparse_results.sampled import Sampled
from plait._backends.native.sparse_results.sums import merged_sum
from plait._backends.shared.matrices.empty import unless_empty
from plait._core.choice import Backend, Candidate, Declined, Offers, only
from plait._problems.batches import BatchProblem
from plait._problems.dense_results import MultiplyProblem, SolveProblem
from plait._problems.sparse_results import EntrywiseProblem, MaskedProblem, ProductProblem, SampledProblem, SumProblem
from plait._runtime.numbers.sparse_types import index_dtype


def _multiply(problem: MultiplyProblem) -> Offers[Any]:
    return for_several_columns(problem) if problem.layouts.width > 1 else for_a_vector(problem)


def _sparse_product(problem: ProductProblem) -> Offers[Any]:
    yield Candidate("union", lambda: sparse_product(problem), last_resort=spans_many_windows(problem))


def _sampled(problem: SampledProblem) -> Offers[Any]:
    fits = index_dtype(problem.depth).itemsize == 4
    yield Candidate("csr", lambda: Sampled(problem)) if fits else Declined("it takes fewer than 2^31 columns")


BACKEND = Backend[Any](
    on_gpu=True,
    table={
        MultiplyProblem: unless_empty(_multiply),
        SolveProblem: unless_empty(only("levels", Solve)),
        SumProblem: only("merge", merged_sum),
        ProductProblem: _sparse_product,
        SampledProblem: _sampled,
        MaskedProblem: only("search", Masked),
        EntrywiseProblem: only("entrywise", Entrywise),
        **dict.fromkeys(BatchProblem.__subclasses__(), only("stacks", OnStacks)),
    },
)
