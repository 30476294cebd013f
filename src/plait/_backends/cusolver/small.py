"""Launches the kernels in which one block factorises a whole matrix. They beat the library while that is small."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._kernels import kernel
from plait._problems.decompositions import DecompositionProblem, Integers, SvdProblem, offsets_of
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import pack

_THREADS, _MOST_RANK = 512, 128  # as in householder.cuh
_OWN_SHARED_BYTES = 10 << 10  # for the reflectors and the lengths
# Of rows x columns x rank, in real products. One block takes about as long for these as the libraries do.
_MOST_SVD_WORK, _MOST_QR_WORK = 5e6, 1e6
_MOST_SIDE = 4096
MOST_SWEEPS = 40


def _is_light(problem: DecompositionProblem, most_rank: int, most_work: float) -> NDArray[np.bool_]:
    work = problem.rows * problem.columns * problem.ranks * (2.0 if problem.dtype.kind == "c" else 1.0)
    return (
        (problem.ranks <= most_rank) & (work <= most_work) & (np.maximum(problem.rows, problem.columns) <= _MOST_SIDE)
    )


def suits_qr(problem: DecompositionProblem) -> NDArray[np.bool_]:
    return _is_light(problem, _MOST_RANK, _MOST_QR_WORK)


def suits_svd(problem: SvdProblem) -> NDArray[np.bool_]:
    assert problem.place.gpu
    fitting = math.isqrt((problem.place.gpu.most_shared_bytes - _OWN_SHARED_BYTES) // (2 * problem.dtype.itemsize))
    return _is_light(problem, min(fitting, _MOST_RANK), _MOST_SVD_WORK)


def _launch(problem: DecompositionProblem, name: str, tasks: Integers, shared_bytes: int, *arguments: Any) -> None:
    place, gpu = problem.place, problem.place.gpu
    assert gpu
    table = place.bring(np.ascontiguousarray(tasks))
    packed = pack(gpu, [table, *arguments])
    gpu.launcher(kernel(name, problem.dtype), len(tasks), packed, shared_bytes, _THREADS)(place.stream)


def queue_qr(problem: DecompositionProblem, tasks: Integers, matrices: Array, vectors: Array) -> None:
    _launch(problem, "small_qr", tasks, 0, matrices, vectors)


def queue_svd(problem: SvdProblem, chosen: Any, matrices: Array, vectors: Array, values: Array) -> None:
    offsets = offsets_of((problem.rows * problem.columns)[chosen])
    scratch = problem.place.xp.empty(int(offsets[-1]), problem.dtype)
    tasks = np.concatenate([problem.tall[chosen], offsets[:-1, None]], axis=1)
    shared_bytes = 2 * int(problem.ranks[chosen].max()) ** 2 * problem.dtype.itemsize
    _launch(problem, "small_svd", tasks, shared_bytes, matrices, scratch, vectors, values, MOST_SWEEPS)
