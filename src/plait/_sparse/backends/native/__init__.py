"""plait's own GPU kernels."""

from collections.abc import Iterator

import numpy as np

from plait._planning.choice import Candidate, Declined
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
    # Compression saves memory traffic, of which there is none while the matrix stays in the cache.
    elif problem.pattern.nbytes + problem.values.nbytes > gpu.cache_bytes // 2:
        yield from (sliced, tiles)
    else:
        yield from (tiles, sliced)
