"""ILU(0) on the host. Its two loops are plain Python, which Numba compiles for all but small matrices."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from plait._backends.threads import operands, pool
from plait._backends.threads.code import why_no_numba
from plait._backends.threads.jobs import ColorJob, FactorJob, Instance
from plait._errors import DeviceError
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place

_FEWEST_COMPILED_STEPS = 300_000  # which take the interpreter about as long as loading the machine code does


def color_rows(jobs: Any, number: int, thread: int) -> None:
    job = jobs[0]
    for row in range(job.rows):
        for entry in range(job.indptr[row], job.indptr[row + 1] - 1):
            job.marks[job.colors[job.indices[entry]]] = row
        color = 0
        while job.marks[color] == row:
            color += 1
        job.colors[row] = color


def factor_rows(jobs: Any, number: int, thread: int) -> None:
    job = jobs[0]
    indptr, indices, diagonal, values, places = job.indptr, job.indices, job.diagonal, job.values, job.places
    for row in range(job.rows):
        end = indptr[row + 1]
        for entry in range(indptr[row], end):
            places[indices[entry]] = entry
        for entry in range(indptr[row], diagonal[row]):
            above = indices[entry]
            factor = np.divide(values[entry], values[diagonal[above]])  # Numba's complex `/` may raise
            values[entry] = factor
            other, other_end = diagonal[above] + 1, indptr[above + 1]
            if other_end - other < 16 * (end - entry):
                for each in range(other, other_end):
                    if places[indices[each]] > entry:
                        values[places[indices[each]]] -= factor * values[each]
                continue
            for own in range(entry + 1, end):  # walking a far longer row for each of these would take quadratic time
                high = other_end
                while other < high:
                    middle = (other + high) // 2
                    other, high = (middle + 1, high) if indices[middle] < indices[own] else (other, middle)
                if other < other_end and indices[other] == indices[own]:
                    values[own] -= factor * values[other]
        if values[diagonal[row]] == 0:
            return


def _run(function: Callable[..., None], job: ColorJob | FactorJob, result: str, steps: float) -> None:
    arrays = {name: each for name, each in job._asdict().items() if isinstance(each, np.ndarray)}
    instance = Instance.of(function.__name__, **{name: each.dtype for name, each in arrays.items()})
    # The two ways round differently, so the size alone decides, and not what the process has done before.
    if not why_no_numba() and steps >= _FEWEST_COMPILED_STEPS:
        with suppress(DeviceError):
            return pool.run(operands.load(instance), job, 1, 1)
    lists = {name: each.tolist() for name, each in arrays.items()}
    with np.errstate(all="ignore"):
        function([job._replace(**lists)], 0, 0)
        arrays[result][...] = lists[result]


def find_colors(place: Place, lower: Pattern) -> Array:
    """`lower` is a symmetric pattern's lower triangle, with its whole diagonal."""
    rows, index = lower.shape[0], lower.indices.dtype
    job = ColorJob(*operands.plain_csr(lower, index), np.zeros(rows, index), np.full(rows + 1, -1, index), rows)
    _run(color_rows, job, "colors", lower.nnz)
    return job.colors


def factorize(place: Place, pattern: Pattern, diagonal: Array, values: Array) -> None:
    """Overwrites the values by the factors, up to the first pivot that is zero."""
    rows, index = pattern.shape[0], pattern.indices.dtype
    job = FactorJob(*operands.plain_csr(pattern, index), diagonal, values, np.zeros(rows, index), rows)
    _run(factor_rows, job, "values", pattern.nnz * (1 + pattern.mean_row / 4))
