"""plait's own GPU kernels."""

from collections.abc import Iterator

import numpy as np

from plait._errors import OutOfMemoryError
from plait._planning.choice import Candidate, Declined
from plait._runtime.launch import WARP
from plait._sparse.backends.native.csr import CsrScatter, CsrTiles
from plait._sparse.backends.native.sliced import Sliced
from plait._sparse.spmv.problem import Kernel, Problem
from plait._sparse.spmv.vector_kernels import NoEntries


def spmv_candidates(problem: Problem) -> Iterator[Candidate[Kernel] | Declined]:
    gpu = problem.place.gpu
    if not gpu:
        yield Declined("it runs on a GPU, and the work is on the CPU; move the matrix, or pass device='cuda'")
        return
    if not problem.pattern.nnz:
        yield Candidate("empty", lambda: NoEntries(gpu, problem))
        return

    tiles: Candidate[Kernel] = Candidate("csr", lambda: CsrTiles(gpu, problem))
    sliced: Candidate[Kernel] | Declined = Candidate("sliced", lambda: Sliced(gpu, problem))
    if not problem.planned:
        sliced = Declined("its layout pays only in a plan", "sliced")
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
        pattern, _ = problem.orientation
        rows = pattern.shape[0]
        with problem.place.working("looking at the row lengths") as xp:
            outliers = int(xp.count_nonzero(xp.diff(pattern.indptr) > 2 * pattern.nnz // rows + 16))
    except OutOfMemoryError:
        if problem.deterministic:
            raise
        return False
    return 2 * outliers < rows / WARP
