"""Launches the kernels in which one block factorises a whole matrix. They beat the library while that is small."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait._blocks.sectors import Integers, offsets_of
from plait._kernels import kernel
from plait._problems.decompositions import DecompositionProblem, SvdProblem
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import pack

_THREADS, _MOST_RANK = 512, 128  # as in householder.cuh
_OWN_SHARED_BYTES = 10 << 10  # for the reflectors and the lengths
MOST_SWEEPS = 40


class _Seconds(NamedTuple):
    """These were measured on an H100. Only their ratios matter."""

    product: float  # in one block, for each of rows x columns x rank
    rotation: float  # in one block, for each of rank^3
    matrix: float  # that one more matrix takes the libraries
    start: float  # that the first takes beyond that


_QR, _SVD = _Seconds(0.5e-9, 0, 0.25e-3, 0.25e-3), _Seconds(0.7e-9, 4e-9, 1.2e-3, 2.5e-3)


def _quicker_in_blocks(problem: DecompositionProblem, most_rank: int, costs: _Seconds) -> NDArray[np.bool_]:
    """Takes the lightest matrices: the launch lasts as long as its heaviest, but each saves the libraries a call."""
    elements, ranks = (problem.rows * problem.columns).astype(float), problem.ranks
    # A narrow matrix leaves most of its block's warps idle.
    seconds = costs.product * elements * np.maximum(ranks, 32) + costs.rotation * ranks**3.0
    seconds = np.where(ranks <= most_rank, seconds * (1.5 if problem.dtype.kind == "c" else 1), np.inf)
    limits = np.sort(np.append(seconds, 0))
    totals = limits + costs.matrix * np.arange(len(limits))[::-1]
    totals[:-1] += costs.start
    return seconds <= limits[totals.argmin()]


def suits_qr(problem: DecompositionProblem) -> NDArray[np.bool_]:
    return _quicker_in_blocks(problem, _MOST_RANK, _QR)


def suits_svd(problem: SvdProblem) -> NDArray[np.bool_]:
    assert problem.place.gpu
    fitting = math.isqrt((problem.place.gpu.most_shared_bytes - _OWN_SHARED_BYTES) // (2 * problem.dtype.itemsize))
    return _quicker_in_blocks(problem, min(fitting, _MOST_RANK), _SVD)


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
