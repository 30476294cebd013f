"""NVIDIA's cuSPARSE. Its bindings are not imported until a GPU product asks."""

from collections.abc import Iterator
from functools import cache, partial

from plait._errors import PlaitError
from plait._planning.choice import Candidate, Declined
from plait._sparse.backends.cusparse.library import Library, open_library
from plait._sparse.backends.cusparse.rules import ALGORITHMS, why_not
from plait._sparse.backends.cusparse.spmv import Spmv
from plait._sparse.spmv.problem import Kernel, Problem
from plait._sparse.spmv.vector_kernels import NoEntries


@cache  # a search that fails takes far longer than a product
def _library_for(architecture: int) -> Library | Declined:
    try:
        return open_library(architecture)
    except PlaitError as error:
        return Declined(str(error))


def spmv_candidates(problem: Problem) -> Iterator[Candidate[Kernel] | Declined]:
    gpu = problem.place.gpu
    if not gpu:
        yield Declined("it runs on a GPU, and the work is on the CPU; move the matrix, or pass device='cuda'")
        return
    library = _library_for(gpu.architecture)
    if isinstance(library, Declined):
        yield library
        return
    if not problem.pattern.nnz:  # before CUDA 13.0, cuSPARSE is wrong on a zero dimension
        yield Candidate("empty", lambda: NoEntries(gpu, problem))
        return
    # Without a plan, reading a transpose as CSC saves making a copy of it.
    for algorithm in sorted(ALGORITHMS, key=lambda each: problem.planned or each.format != "csc"):
        if algorithm.format == "csc" and not problem.transposed:
            continue
        if reason := why_not(algorithm, problem, library.version):
            yield Declined(reason, algorithm.name)
        else:
            yield Candidate(algorithm.name, partial(Spmv, gpu, library, problem, algorithm))
