"""Steps on the CPU. Each is a function of arrays whose axes are its inputs' labels, and gives a new array."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from plait._errors import InvalidValueError
from plait._runtime.arrays import Array, DType
from plait._tensor.network import Term, distinct, size_of
from plait._tensor.schedule import result_order

_FEWEST_FOR_BLAS = 64  # terms of each of many dot products


class HostStep(NamedTuple):
    run: Callable[..., Array]
    term: Term  # of the result
    description: str


def subscripts_of(inputs: Sequence[Term], output: Term) -> str:
    labels = distinct(label for term in inputs for label in term)
    if len(labels) > len(ascii_letters):
        raise InvalidValueError(f"a step has {len(labels)} indices, so over 10^15 terms; that is too many for a CPU")
    letters = dict(zip(labels, ascii_letters, strict=False))
    *given, wanted = ("".join(letters[label] for label in term) for term in (*inputs, output))
    return f"{','.join(given)}->{wanted}"


def step_for(terms: Sequence[Term], kept: Collection[int], extents: Sequence[int], dtype: DType) -> HostStep:
    """The inputs of a product are of `dtype` already, and each summed label is in both."""
    if len(terms) == 1:
        return _single(terms[0], kept, dtype)
    result = result_order(terms, kept, extents)
    leader = max(terms, key=lambda term: (_is_matrix(term, kept), size_of(term, extents)))
    summed = [label for label in leader if label not in kept]
    batches = [label for label in result if all(label in term for term in terms)]
    if not summed:
        return _product(terms, result, extents)
    if batches and len(batches) == len(result) and not _suits_blas(terms, summed, extents):
        subscripts = subscripts_of(terms, result)
        return HostStep(lambda a, b: np.einsum(subscripts, a, b), result, "einsum")
    return _matrix_product(terms, result, batches, summed, extents)


def _is_matrix(term: Term, kept: Collection[int]) -> bool:
    """Whether its summed labels lie together at one end, so that their order there saves it a copy."""
    return sum(1 for _ in groupby(term, kept.__contains__)) <= 2


def _suits_blas(terms: Sequence[Term], summed: list[int], extents: Sequence[int]) -> bool:
    return size_of(summed, extents) >= _FEWEST_FOR_BLAS and all([*term[-len(summed) :]] == summed for term in terms)


def _single(term: Term, kept: Collection[int], dtype: DType) -> HostStep:
    result = tuple(label for label in term if label in kept)
    if result == term:
        return HostStep(lambda array: array.astype(dtype), result, "copy")
    subscripts = subscripts_of([term], result)
    return HostStep(lambda array: np.einsum(subscripts, array, dtype=dtype, casting="unsafe"), result, "einsum")


def _product(terms: Sequence[Term], result: Term, extents: Sequence[int]) -> HostStep:
    first, second = ([term.index(label) for label in result if label in term] for term in terms)
    wide_first, wide_second = ([extents[label] if label in term else 1 for label in result] for term in terms)

    def run(a: Array, b: Array) -> Array:
        return np.multiply(a.transpose(first).reshape(wide_first), b.transpose(second).reshape(wide_second))

    return HostStep(run, result, "multiply")


def _matrix_product(
    terms: Sequence[Term], result: Term, batches: list[int], summed: list[int], extents: Sequence[int]
) -> HostStep:
    free = [label for label in result if label not in batches]
    swapped = bool(free) and free[0] not in terms[0]
    left, right = terms[::-1] if swapped else terms
    rows, columns = ([label for label in free if label in term] for term in (left, right))
    as_left, as_right = (
        _as_matrices(left, batches, rows, summed, extents),
        _as_matrices(right, batches, summed, columns, extents),
    )
    term = (*batches, *rows, *columns)
    shape = [extents[label] for label in term]

    def run(a: Array, b: Array) -> Array:
        return (as_left(b) @ as_right(a) if swapped else as_left(a) @ as_right(b)).reshape(shape)

    return HostStep(run, term, "matmul")


def _as_matrices(
    term: Term, batches: list[int], rows: list[int], columns: list[int], extents: Sequence[int]
) -> Callable[[Array], Array]:
    """A view where strides allow one. A copy keeps the fastest axis on the fast side."""
    transposed = term[-1] in rows
    groups = [*([batches] if batches else []), *((columns, rows) if transposed else (rows, columns))]
    axes, shape = (
        [term.index(label) for group in groups for label in group],
        [size_of(each, extents) for each in groups],
    )

    def arranged(array: Array) -> Array:
        matrices = array.transpose(axes).reshape(shape)
        if matrices.strides[-1] != matrices.itemsize or matrices.strides[-2] <= 0:  # matmul would not call BLAS
            matrices = np.ascontiguousarray(matrices)
        return matrices.mT if transposed else matrices

    return arranged
