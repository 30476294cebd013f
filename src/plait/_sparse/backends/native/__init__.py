"""plait's own GPU kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._errors import OutOfMemoryError
from plait._planning.choice import Candidate, Declined
from plait._runtime.launch import WARP
from plait._sparse.backends.native.csr import CsrColumns, CsrScatter, CsrTiles
from plait._sparse.backends.native.patterns import merged_sum, spans_many_windows, sparse_product
from plait._sparse.backends.native.sampled import Sampled
from plait._sparse.backends.native.sliced import Sliced
from plait._sparse.backends.native.solve import Solve
from plait._sparse.dense_result.problem import Kernel, NoEntries, Problem, SolveProblem
from plait._sparse.sparse_result.problem import ProductProblem, SampledProblem, SumProblem

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

# One block takes a whole row in csr_columns.cu, so a row with more than this share of the entries holds up the GPU.
_LARGEST_SHARE_OF_A_ROW = 1 / 5000
_HARMLESS_ROW = 4096


def candidates(problem: Any) -> Iterator[Candidate[Any] | Declined]:
    gpu = problem.place.gpu
    if not gpu:
        yield Declined("it runs on a GPU, and the work is on the CPU; move the matrix, or pass device='cuda'")
    elif isinstance(problem, SumProblem):
        yield Candidate("merge", lambda: merged_sum(gpu, problem))
    elif isinstance(problem, ProductProblem):
        yield Candidate("union", lambda: sparse_product(gpu, problem), last_resort=spans_many_windows(problem))
    elif isinstance(problem, SampledProblem):
        yield Candidate("csr", lambda: Sampled(gpu, problem))
    elif not problem.pattern.nnz or not problem.form.width:
        yield Candidate("empty", lambda: NoEntries(problem))
    elif isinstance(problem, SolveProblem):
        yield Candidate("levels", lambda: Solve(gpu, problem))
    elif problem.form.width > 1:
        yield Candidate("columns", lambda: CsrColumns(gpu, problem), last_resort=not _suits_row_groups(problem))
    else:
        yield from _for_a_vector(gpu, problem)


def _suits_row_groups(problem: Problem) -> bool:
    return problem.orientation.pattern.longest_row <= max(_HARMLESS_ROW, _LARGEST_SHARE_OF_A_ROW * problem.pattern.nnz)


def _for_a_vector(gpu: Gpu, problem: Problem) -> Iterator[Candidate[Kernel] | Declined]:
    tiles: Candidate[Kernel] = Candidate("csr", lambda: CsrTiles(gpu, problem))
    sliced: Candidate[Kernel] | Declined = Candidate("sliced", lambda: Sliced(gpu, problem))
    if not problem.planned:
        sliced = Declined("its layout pays only in a plan", "sliced")
    elif problem.volatile:
        sliced = Declined("the values are read anew at each call", "sliced")
    elif problem.pattern.indices.dtype != np.int32:
        sliced = Declined("it needs 32-bit indices", "sliced")

    if problem.transposed and not problem.planned and not problem.deterministic:
        yield Candidate("scatter", lambda: CsrScatter(gpu, problem))
    elif problem.planned and _slicing_pays(problem, gpu.cache_bytes):
        yield from (sliced, tiles)
    else:
        yield from (tiles, sliced)


def _slicing_pays(problem: Problem, cache_bytes: int) -> bool:
    # Compression saves memory traffic, of which there is none while the matrix stays in the cache.
    if problem.pattern.nbytes + problem.values.nbytes <= cache_bytes // 2:
        return False
    # Each row far longer than the mean gets a warp of its own. Where most slices have one, tiles balance better.
    try:
        pattern = problem.orientation.pattern
        rows = pattern.shape[0]
        with problem.place.working("looking at the row lengths") as xp:
            outliers = int(xp.count_nonzero(xp.diff(pattern.indptr) > 2 * pattern.nnz // rows + 16))
    except OutOfMemoryError:
        if problem.deterministic:
            raise
        return False
    return 2 * outliers < rows / WARP
