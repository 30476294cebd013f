"""y = alpha A x + beta y, on one task's rows of CSR.

A row's sums stay in registers, for up to 32 reals of x's width at a time; a wider or uneven x takes several walks
along the row, which is in the cache by then. Complex values keep the sums of their real and imaginary parts apart, so
that one loop serves all types. A piece of a long row leaves its unscaled sums for the caller to add up.

y must not overlap x, and is not read when beta is 0. Scattered columns make it wait for memory.
"""

from typing import Any

from plait._backends.threads.kernels.lanes import (
    add,
    add_product,
    bytes_of,
    conjugate,
    count_of,
    load,
    prefetch_bytes,
    store,
    swapped,
    times,
    zeros,
)
from plait._backends.threads.kernels.machine import at, inlined, is_complex, looked_up, prefetch

_ENTRIES_AHEAD = 16  # whose rows of x are fetched early
_BYTES_AHEAD = 4096  # of the values, for a narrow x: the processor does not look past the end of a page
_SHORTEST_UNROLLED = 16  # the row from which narrow sums go in four chains, since each add waits for the one before


def product(jobs: Any, number: int, thread: int) -> None:
    job = jobs[0]
    task = at(job.tasks, 5 * number)
    first, last, start, high, piece = task[0], task[1], task[2], task[3], task[4]
    y, stride, scalars = job.y, job.y_stride, (job.alpha_real, job.alpha_imag, job.beta_real, job.beta_imag)
    if piece >= 0:
        y, stride, scalars = at(job.pieces, piece * job.width), 0, (1.0, 0.0, 0.0, 0.0)
    if job.width == 1 and job.x_stride == 1:
        for row in range(first, last):
            end = min(job.indptr[row + 1], high)
            _panel(job, start, end, job.x, 1, at(y, row * stride), scalars, zeros(y, 1))
            start = end
    elif job.width == 2:
        for row in range(first, last):
            end = min(job.indptr[row + 1], high)
            _panel(job, start, end, job.x, job.x_stride, at(y, row * stride), scalars, zeros(y, 2))
            start = end
    else:
        for row in range(first, last):
            end = min(job.indptr[row + 1], high)
            _row(job, start, end, at(y, row * stride), scalars)
            start = end


@inlined
def _row(job: Any, start: int, end: int, y: Any, scalars: Any) -> None:
    x, stride, width = job.x, job.x_stride, job.width
    for column in range(0, width - 31, 32):
        _panel(job, start, end, at(x, column), stride, at(y, column), scalars, zeros(y, 32))
    if width & 16:
        _panel(job, start, end, at(x, width & -32), stride, at(y, width & -32), scalars, zeros(y, 16))
    if width & 8:
        _panel(job, start, end, at(x, width & -16), stride, at(y, width & -16), scalars, zeros(y, 8))
    if width & 4:
        _panel(job, start, end, at(x, width & -8), stride, at(y, width & -8), scalars, zeros(y, 4))
    if width & 2:
        _panel(job, start, end, at(x, width & -4), stride, at(y, width & -4), scalars, zeros(y, 2))
    if width & 1:
        _panel(job, start, end, at(x, width & -2), stride, at(y, width & -2), scalars, zeros(y, 1))


@inlined
def _panel(job: Any, start: int, end: int, x: Any, stride: int, y: Any, scalars: Any, zero: Any) -> None:
    """As many reals of one row of y as `zero` has."""
    sums = of_imaginary = zero
    if count_of(zero) <= 2:
        _prefetch_matrix(job, start)
    if count_of(zero) <= 2 and not is_complex(job.values) and end - start >= _SHORTEST_UNROLLED:
        a = b = c = zero
        while start + 4 <= end:
            _prefetch_matrix(job, start)
            value, row = _term(job, start, x, stride)
            a = add_product(a, value.real, load(row, zero))
            value, row = _term(job, start + 1, x, stride)
            b = add_product(b, value.real, load(row, zero))
            value, row = _term(job, start + 2, x, stride)
            c = add_product(c, value.real, load(row, zero))
            value, row = _term(job, start + 3, x, stride)
            sums = add_product(sums, value.real, load(row, zero))
            start += 4
        sums = add(add(a, b), add(c, sums))
    while start < end:
        if count_of(zero) > 2:
            prefetch_bytes(_term(job, min(start + _ENTRIES_AHEAD, job.nnz - 1), x, stride)[1], bytes_of(zero))
        value, row = _term(job, start, x, stride)
        sums = add_product(sums, value.real, load(row, zero))
        of_imaginary = add_product(of_imaginary, value.imag, load(row, zero))
        start += 1
    if is_complex(job.values):
        sums = add_product(sums, job.imaginary_sign, swapped(conjugate(of_imaginary)))

    alpha_real, alpha_imag, beta_real, beta_imag = scalars
    result = times(alpha_real, sums)
    if count_of(zero) > 1 and alpha_imag:  # a zero would make NaN of an infinite part
        result = add_product(result, alpha_imag, swapped(conjugate(sums)))
    if beta_real or beta_imag:
        result = add_product(result, beta_real, load(y, zero))
        if beta_imag:
            result = add_product(result, beta_imag, swapped(conjugate(load(y, zero))))
    store(y, result)


@inlined
def _prefetch_matrix(job: Any, entry: int) -> None:
    prefetch(at(job.values, entry), _BYTES_AHEAD)
    prefetch(at(job.indices, entry), _BYTES_AHEAD // 2)


@inlined
def _term(job: Any, entry: int, x: Any, stride: int) -> Any:
    return job.values[looked_up(job.order, entry)], at(x, job.indices[entry] * stride)
