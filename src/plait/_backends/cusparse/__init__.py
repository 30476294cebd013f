"""NVIDIA's cuSPARSE. Its bindings are not imported until work on a GPU asks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from plait._backends.cusparse import rules
from plait._backends.cusparse.library import Library, open_library
from plait._backends.cusparse.multiply import Spmm, Spmv
from plait._backends.cusparse.patterns import product_by_spgemm, sum_by_csrgeam
from plait._backends.cusparse.pieces import InPieces
from plait._backends.cusparse.rules import Algorithm, Fault
from plait._backends.cusparse.sampled import Sddmm
from plait._backends.cusparse.solve import Solve
from plait._backends.shared.matrices.empty import NoTerms, unless_empty
from plait._core.choice import Backend, Candidate, Declined, Offers
from plait._core.kernel import GpuKernel
from plait._errors import PlaitError
from plait._problems.base import MatrixProblem
from plait._problems.dense_results import MultiplyProblem, SolveProblem
from plait._problems.sparse_results import ProductProblem, SampledProblem, SumProblem
from plait._runtime.numbers.sparse_types import index_dtype, sum_dtype

_NEEDS_32_BITS = "it takes fewer than 2^31 rows and entries here"


@cache  # a search that fails takes far longer than a product
def _library_for(architecture: int) -> Library | Declined:
    try:
        return open_library(architecture)
    except PlaitError as error:
        return Declined(str(error))


def _with_library(entry: Callable[[Library, Any], Offers[Any]]) -> Callable[[Any], Offers[Any]]:
    def offers(problem: MatrixProblem) -> Offers[Any]:
        library = _library_for(problem.gpu.architecture)
        return [library] if isinstance(library, Declined) else entry(library, problem)

    return offers


def _sum(library: Library, problem: SumProblem) -> Offers[Any]:
    fits = index_dtype(problem.a.shape[0], problem.a.nnz + problem.b.nnz).itemsize == 4
    yield Candidate("csrgeam2", partial(sum_by_csrgeam, library, problem)) if fits else Declined(_NEEDS_32_BITS)


def _sparse_product(library: Library, problem: ProductProblem) -> Offers[Any]:
    fits = index_dtype(problem.b.shape[0], problem.b.nnz).itemsize == 4
    yield Candidate("spgemm", partial(product_by_spgemm, library, problem)) if fits else Declined(_NEEDS_32_BITS)


def _too_many(library: Library, entries: int) -> Declined | None:
    if index_dtype(entries).itemsize > 4 and Fault.LARGE_COUNTS.afflicts(library.version):
        return Declined(Fault.LARGE_COUNTS.reason(library.version))
    return None


def _sampled(library: Library, problem: SampledProblem) -> Offers[Any]:
    if not problem.pattern.nnz or not problem.depth:
        return [Candidate("empty", lambda: NoTerms(problem))]
    return [_too_many(library, problem.pattern.nnz) or Candidate("sddmm", partial(Sddmm, library, problem))]


def _solve(library: Library, problem: SolveProblem) -> Offers[Any]:
    if Fault.SOLVES.afflicts(library.version):
        return [Declined(Fault.SOLVES.reason(library.version))]
    name = "spsv" if problem.layouts.width == 1 else "spsm"
    candidate = Candidate(name, partial(Solve, library, problem), unless_asked=Fault.TINY_DIAGONAL.value[0])
    return [_too_many(library, problem.pattern.nnz) or candidate]


def _products(library: Library, problem: MultiplyProblem) -> Offers[Any]:
    if problem.layouts.width > 1:
        algorithms = [*rules.FOR_MATRICES]
    else:  # without a plan, reading a transpose as CSC saves making a copy of it
        algorithms = sorted(rules.FOR_VECTORS, key=lambda each: problem.planned or each.format != "csc")
    most_entries = rules.most_in_a_call(Fault.LARGE_COUNTS, library.version)
    most_columns = rules.most_in_a_call(Fault.WIDE_OPERAND, library.version)
    for algorithm in algorithms:
        if algorithm.format == "csc" and not problem.transposed:
            continue
        build, doubt = (
            partial(_one_call, library, algorithm),
            rules.doubt(algorithm, sum_dtype(problem.layouts.y_dtype)),
        )
        if reason := rules.why_not(algorithm, problem.deterministic, library.version):
            yield Declined(reason, algorithm.name)
        elif problem.pattern.nnz <= most_entries and problem.layouts.width <= most_columns:
            yield Candidate(algorithm.name, partial(build, problem), unless_asked=doubt)
        elif algorithm.format != "csc":  # the pieces are blocks of y's rows
            in_pieces = partial(InPieces, problem, most_entries, most_columns, build)
            candidate = Candidate(algorithm.name, in_pieces, unless_asked=doubt)
            yield _too_many(library, problem.orientation.pattern.longest_row) or candidate


def _one_call(library: Library, algorithm: Algorithm, problem: MultiplyProblem) -> GpuKernel:
    """Builds SpMV for any single column, since SpMM has misread strided and batched ones. Both use the same names."""
    return (Spmv if problem.layouts.width == 1 else Spmm)(library, problem, algorithm)


BACKEND = Backend[Any](
    on_gpu=True,
    table={
        MultiplyProblem: unless_empty(_with_library(_products)),
        SolveProblem: unless_empty(_with_library(_solve)),
        SumProblem: _with_library(_sum),
        ProductProblem: _with_library(_sparse_product),
        SampledProblem: _with_library(_sampled),
    },
)
