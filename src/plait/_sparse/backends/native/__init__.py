"""plait's own GPU kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from plait._planning.choice import NEEDS_A_GPU, Candidate, Declined
from plait._sparse.backends.native.on_pattern import Entrywise, Masked
from plait._sparse.backends.native.patterns import merged_sum, spans_many_windows, sparse_product
from plait._sparse.backends.native.products import for_a_vector, for_several_columns
from plait._sparse.backends.native.sampled import Sampled
from plait._sparse.backends.native.solve import Solve
from plait._sparse.dense_result.problem import NoEntries, SolveProblem
from plait._sparse.dtypes import index_dtype
from plait._sparse.sparse_result.problem import (
    EntrywiseProblem,
    MaskedProblem,
    ProductProblem,
    SampledProblem,
    SumProblem,
)


def candidates(problem: Any) -> Iterator[Candidate[Any] | Declined]:
    gpu = problem.place.gpu
    if not gpu:
        yield NEEDS_A_GPU
    elif isinstance(problem, SumProblem):
        yield Candidate("merge", lambda: merged_sum(gpu, problem))
    elif isinstance(problem, ProductProblem):
        yield Candidate("union", lambda: sparse_product(gpu, problem), last_resort=spans_many_windows(problem))
    elif isinstance(problem, SampledProblem):
        fits = index_dtype(problem.depth).itemsize == 4
        yield Candidate("csr", lambda: Sampled(gpu, problem)) if fits else Declined("it takes fewer than 2^31 columns")
    elif isinstance(problem, MaskedProblem):
        yield Candidate("search", lambda: Masked(gpu, problem))
    elif isinstance(problem, EntrywiseProblem):
        yield Candidate("entrywise", lambda: Entrywise(gpu, problem))
    elif not problem.pattern.nnz or not problem.form.width:
        yield Candidate("empty", lambda: NoEntries(problem))
    elif isinstance(problem, SolveProblem):
        yield Candidate("levels", lambda: Solve(gpu, problem))
    elif problem.form.width > 1:
        yield from for_several_columns(gpu, problem)
    else:
        yield from for_a_vector(gpu, problem)
