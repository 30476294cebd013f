"""values = alpha U W.T, at one task's entries.

Each entry is one dot product, summed in 8 lanes and then across them. No entry depends on another, so a piece of a
long row is like any other task. Scattered columns make it wait for memory.
"""

from typing import Any

from plait._backends.threads.kernels.lanes import (
    add_product,
    bytes_of,
    conjugate,
    count_of,
    load,
    prefetch_bytes,
    swapped,
    total,
    zeros,
)
from plait._backends.threads.kernels.machine import as_reals, at, inlined, is_complex

_ENTRIES_AHEAD = 16  # whose rows of W are fetched early
_MOST_BYTES_AHEAD = 256  # of each; the processor follows on from there


def sampled(jobs: Any, number: int, thread: int) -> None:
    job = jobs[0]
    task = at(job.tasks, 5 * number)
    first, last, start, high = task[0], task[1], task[2], task[3]
    bytes_ahead = min(job.depth * bytes_of(zeros(job.u, 1)), _MOST_BYTES_AHEAD)
    for row in range(first, last):
        u, end = at(job.u, row * job.u_stride), min(job.indptr[row + 1], high)
        for entry in range(start, end):
            later_column = job.indices[min(entry + _ENTRIES_AHEAD, job.nnz - 1)]
            prefetch_bytes(at(job.w, later_column * job.w_stride), bytes_ahead)
            _entry(job, u, at(job.w, job.indices[entry] * job.w_stride), as_reals(at(job.values, entry)))
        start = end


@inlined
def _entry(job: Any, u: Any, w: Any, value: Any) -> None:
    depth = job.depth
    real, imag = _dot(job, u, w, 0, depth & -8, zeros(u, 8))
    if depth & 7:
        real_of_pairs, imag_of_pairs = _dot(job, u, w, depth & -8, depth & -2, zeros(u, 2))
        real, imag = real + real_of_pairs, imag + imag_of_pairs
        if depth & 1:
            real += u[depth - 1] * w[depth - 1]
    if not is_complex(job.values):
        value[0] = job.alpha_real * real
    elif job.alpha_imag:
        value[0] = job.alpha_real * real - job.alpha_imag * imag
        value[1] = job.alpha_real * imag + job.alpha_imag * real
    else:  # a zero would make NaN of an infinite part
        value[0], value[1] = job.alpha_real * real, job.alpha_real * imag


@inlined
def _dot(job: Any, u: Any, w: Any, start: int, end: int, zero: Any) -> Any:
    straight = crossed = zero
    while start < end:
        of_u, of_w = load(at(u, start), zero), load(at(w, start), zero)
        straight, crossed = add_product(straight, of_u, of_w), add_product(crossed, of_u, swapped(of_w))
        start += count_of(zero)
    return total(conjugate(straight) if is_complex(job.values) else straight), total(crossed)
