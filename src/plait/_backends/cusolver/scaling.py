"""Measures and scales pieces of a flat array. CuPy's own kernels would flush subnormal float32 numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from plait._blocks.sectors import Integers
from plait._kernels import kernel
from plait._problems.decompositions import DecompositionProblem, Reals, numbered
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import launch
from plait._runtime.places import Place

_RUN = 4096  # real numbers for one block
_EXPONENT_OF_ZERO = -4000  # which turns any noise in a zero matrix's results back into zeros


class Sizes(NamedTuple):
    """A piece's norm is its fraction times 2 to its exponent. A NaN or an infinity makes the fraction a NaN."""

    fractions: Reals
    exponents: Any
    largest: Reals  # of its real and imaginary parts


def _runs(flat: Array, starts: Integers, lengths: Integers, fields: int) -> tuple[Integers, Integers]:
    """Cuts the pieces into runs. Gives each run's piece, and a table that starts with its start and its length."""
    parts = 2 if flat.dtype.kind == "c" else 1
    pieces, numbers = numbered(-(-parts * lengths // _RUN))
    table = np.empty((len(pieces), fields), np.int64)
    table[:, 0] = parts * starts[pieces] + _RUN * numbers
    table[:, 1] = np.minimum(parts * lengths[pieces] - _RUN * numbers, _RUN)
    return pieces, table


def sizes_of(place: Place, flat: Array, offsets: Integers) -> Sizes:
    """Measures pieces that follow each other."""
    assert place.gpu
    pieces, table = _runs(flat, offsets[:-1], offsets[1:] - offsets[:-1], 2)
    results, real = place.xp.empty((len(table), 2)), np.finfo(flat.dtype).dtype
    launch(place.gpu, kernel("measure_runs", real), len(table), place.stream, flat, place.bring(table), results)
    largest, squares = place.gpu.to_host(results).T
    firsts = pieces.searchsorted(np.arange(len(offsets) - 1))
    with np.errstate(all="ignore"):
        exponents = np.frexp(of_pieces := np.maximum.reduceat(largest, firsts))[1]
        sums = np.add.reduceat(squares * np.ldexp(largest, -exponents[pieces]) ** 2, firsts)
        fractions, more = np.frexp(np.sqrt(sums))
    return Sizes(fractions, exponents + more, of_pieces)


def scale(place: Place, flat: Array, starts: Integers, lengths: Integers, factors: Reals, exponents: Any) -> None:
    """Multiplies each piece by its factor, and by 2 to the power of its exponent."""
    assert place.gpu
    pieces, table = _runs(flat, starts, lengths, 4)
    table[:, 2], table[:, 3] = exponents[pieces], factors[pieces].view(np.int64)
    real = np.finfo(flat.dtype).dtype
    launch(place.gpu, kernel("scale_runs", real), len(table), place.stream, flat, place.bring(table))


def normalize(problem: DecompositionProblem, matrices: Array) -> Any:
    """Divides each matrix by the power of two that brings its norm just below 1, and gives the exponents."""
    fractions, exponents, _ = sizes_of(problem.place, matrices, problem.offsets)
    if not np.isfinite(fractions).all():
        raise problem.not_finite()
    scale(
        problem.place,
        matrices,
        problem.offsets[:-1],
        problem.rows * problem.columns,
        np.ones(len(exponents)),
        -exponents,
    )
    return np.where(fractions, exponents, _EXPONENT_OF_ZERO)
