"""x = inverse(T) x, by plain substitution on the stored CSR arrays, on one core.

Each row's diagonal entry is its last or its first. The stored triangle's rows subtract their terms and then divide; its
transpose reads them as columns, which divide and then subtract from the rows to come. Either way the entry nearest to
the diagonal, for which the next row waits, takes the shortest way. A wide x goes 8 reals at a time.

Nothing is scaled or fused, and a real diagonal entry truly divides, so the result is that of the textbook's loop.
"""

from typing import Any

from plait._backends.threads.kernels.lanes import (
    add,
    conjugate,
    count_of,
    divided,
    load_first,
    load_number,
    store_first,
    subtract,
    swapped,
    times,
    zeros,
)
from plait._backends.threads.kernels.machine import at, inlined, is_complex, keep_loops_plain

# A complex divisor beyond this, or below its reciprocal, is first brought nearer to 1 by the scale. In any type, a
# dividend that the scale takes out of range has a quotient that is out of range too.
_FAR, _SCALE = 2.0**100, 2.0**60
_MOST_SCATTERED_SINGLY = 4  # reals of x: a load must wait for a partial store of 8 that overlaps it


def solve(jobs: Any, number: int, thread: int) -> None:
    keep_loops_plain()
    job = jobs[0]
    number_of_x = load_number(job.values)
    if job.width <= (_MOST_SCATTERED_SINGLY if job.transposed else count_of(number_of_x)):
        for column in range(0, job.width, count_of(number_of_x)):
            _substitute(job, at(job.x, column), number_of_x, 0)
    else:
        _substitute(job, job.x, zeros(job.x, 8), job.width)


@inlined
def _substitute(job: Any, first_row: Any, like: Any, width: int) -> None:
    """Solves for `width` reals of x, or for the one number that `like` holds."""
    inwards = 1 if job.stored_lower else -1  # the step along a row that leads to its diagonal
    step = -inwards if job.transposed else inwards
    row, stride = 0 if step > 0 else job.rows - 1, job.x_stride
    for _ in range(job.rows):
        start, last = job.indptr[row], job.indptr[row + 1] - 1
        outermost, diagonal = (start, last) if job.stored_lower else (last, start)
        column = 0
        while True:
            x, count = at(first_row, column), width - column
            own = load_first(at(x, row * stride), count, like)
            entry = outermost
            if job.transposed:
                own = _quotient(own, job.values, diagonal, job.imaginary_sign)
                while entry != diagonal:
                    other, term = at(x, job.indices[entry] * stride), _term(job.values, entry, job.imaginary_sign, own)
                    store_first(other, count, subtract(load_first(other, count, like), term))
                    entry += inwards
            else:
                while entry != diagonal:
                    known = load_first(at(x, job.indices[entry] * stride), count, like)
                    own = subtract(own, _term(job.values, entry, job.imaginary_sign, known))
                    entry += inwards
                own = _quotient(own, job.values, diagonal, job.imaginary_sign)
            store_first(at(x, row * stride), count, own)
            column += count_of(like)
            if count_of(like) <= 2 or column >= width:
                break
        row += step


@inlined
def _term(values: Any, entry: int, sign: float, lanes: Any) -> Any:
    value = values[entry]
    if not is_complex(values):
        return times(value.real, lanes)
    return add(times(value.real, lanes), times(sign * value.imag, swapped(conjugate(lanes))))


@inlined
def _quotient(lanes: Any, values: Any, entry: int, sign: float) -> Any:
    """Divides by a value. A complex one goes through Smith's reciprocal, which does not wait for the row's sum."""
    value = values[entry]
    if not is_complex(values) or value.imag == 0:
        return lanes if value.real == 1 else divided(lanes, value.real)
    size = max(abs(value.real), abs(value.imag))
    scale = _SCALE if size < 1 / _FAR else 1 / _SCALE if size > _FAR else 1.0
    real, imag, lanes = scale * value.real, scale * sign * value.imag, times(scale, lanes)
    if abs(real) >= abs(imag):
        of_real = 1 / (real + imag * (imag / real))
        of_imag = of_real * (imag / real)
    else:
        of_imag = 1 / (imag + real * (real / imag))
        of_real = of_imag * (real / imag)
    return subtract(times(of_real, lanes), times(of_imag, swapped(conjugate(lanes))))
