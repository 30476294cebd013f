"""NumPy's kernels for the steps of a contraction on the CPU. A step's extents choose a kernel, which takes any."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from string import ascii_letters

import numpy as np

from plait._core.choice import Candidate, Offers
from plait._errors import InvalidValueError
from plait._problems.host_step import HostStep, HostStepKernel
from plait._problems.network import Term, distinct, size_of
from plait._problems.sizes import picker
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import Scalar

# In the time of one product in einsum's loop: a call of BLAS, and copying an element across its grain.
_CALL_PRODUCTS, _COPY_PRODUCTS = 100, 5
_SHORT_LOOP = 8


def subscripts_of(inputs: Sequence[Term], output: Term) -> str:
    labels = distinct(label for term in inputs for label in term)
    if len(labels) > len(ascii_letters):
        raise InvalidValueError(f"a step has {len(labels)} indices, so over 10^15 terms; that is too many for a CPU")
    letters = dict(zip(labels, ascii_letters, strict=False))
    *given, wanted = ("".join(letters[label] for label in term) for term in (*inputs, output))
    return f"{','.join(given)}->{wanted}"


def offers(step: HostStep) -> Offers[HostStepKernel]:
    if len(step.terms) == 1 and step.result == step.terms[0]:
        return [Candidate("copy", partial(_Copy, step))]
    if len(step.terms) == 2 and (product := _MatrixProduct(step.terms, step.result, step.extents)).pays(step.dtype):
        return [Candidate("matmul", lambda: product)]
    return [Candidate("einsum", partial(_Einsum, step))]


class _Copy(HostStepKernel):
    def __init__(self, step: HostStep) -> None:
        self.term, self._dtype = step.result, step.dtype

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        if out is None:
            return inputs[0].astype(self._dtype)
        out[...] = inputs[0]
        return out


class _Einsum(HostStepKernel):
    def __init__(self, step: HostStep) -> None:
        conversion = {"dtype": step.dtype, "casting": "unsafe"} if len(step.terms) == 1 else {}
        self.term, self._einsum = step.result, partial(np.einsum, subscripts_of(step.terms, step.result), **conversion)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        return self._einsum(*inputs, out=out)


class _MatrixProduct(HostStepKernel):
    def __init__(self, terms: Sequence[Term], result: Term, extents: Sequence[int]) -> None:
        batches = [label for label in result if all(label in term for term in terms)]
        free = [label for label in result if label not in batches]
        self._swapped = bool(free) and free[0] not in terms[0]
        left, right = terms[::-1] if self._swapped else terms
        rows, columns = ([label for label in free if label in term] for term in (left, right))

        def copied(summed: list[int]) -> int:
            """Counts the elements of one batch that must move if the sum takes its labels in this order."""
            return sum(
                size_of([*lines, *summed], extents)
                for term, lines in ((left, rows), (right, columns))
                if [*term] not in ([*batches, *lines, *summed], [*batches, *summed, *lines])
            )

        summed = min(([label for label in term if label not in result] for term in terms), key=copied)
        self._copied, self._has_batches, self._has_sum = copied(summed), bool(batches), bool(summed)
        self._sizes = [size_of(labels, extents) for labels in (rows, columns, summed)]
        self.term = (*batches, *rows, *columns)
        axes = [*terms[0], *terms[1]]
        self._shape_of = picker([axes.index(label) for label in self.term])
        self._groups = (left, batches, rows, summed, extents), (right, batches, summed, columns, extents)

    @cached_property
    def _views(self) -> list[Callable[[Array], Array]]:
        return [_as_matrices(*groups) for groups in self._groups]

    def pays(self, dtype: DType) -> bool:
        """Says whether it is faster than NumPy's einsum."""
        if not self._has_sum or (self._has_batches and dtype.kind not in "fc"):
            return False
        if not self._has_batches and (min(self._sizes) > 1 or not self._copied):
            return True
        return _CALL_PRODUCTS + _COPY_PRODUCTS * self._copied < math.prod(self._sizes)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        (a, b), (as_left, as_right) = inputs, self._views
        left, right = (as_left(b), as_right(a)) if self._swapped else (as_left(a), as_right(b))
        if out is None:
            return np.matmul(left, right).reshape(self._shape_of(a.shape + b.shape))
        if out.flags.c_contiguous:
            np.matmul(left, right, out=out.reshape(*left.shape[:-1], -1))
        else:
            out[...] = np.matmul(left, right).reshape(out.shape)
        return out


def _inner_loop(labels: list[int], term: Term, extents: Sequence[int]) -> int:
    """Gives the inner loop's length in a copy that ends in `labels`: the last of them that adjoin in `term` too."""
    first = len(labels) - 1
    while first and term.index(labels[first - 1]) + 1 == term.index(labels[first]):
        first -= 1
    return size_of(labels[first:], extents)


def _as_matrices(
    term: Term, batches: list[int], rows: list[int], columns: list[int], extents: Sequence[int]
) -> Callable[[Array], Array]:
    """Gives a function that arranges an array as matrices: as a view, where strides allow one.

    A copy keeps the fastest axis last, unless that makes its inner loop short.
    """
    transposed = term[-1] in rows
    last, other = (rows, columns) if transposed else (columns, rows)
    can_turn = rows and columns and [*term] != [*batches, *other, *last]
    if can_turn and _inner_loop(last, term, extents) < min(_inner_loop(other, term, extents), _SHORT_LOOP):
        transposed = not transposed
    groups = [*([batches] if batches else []), *((columns, rows) if transposed else (rows, columns))]
    axes = [term.index(label) for group in groups for label in group]
    cut = len(axes) - len(groups[-1])
    outer, inner = slice(len(batches), cut), slice(cut, None)

    def arranged(array: Array) -> Array:
        shape = (array := array.transpose(axes)).shape
        if batches:
            matrices = array.reshape(-1, math.prod(shape[outer]), math.prod(shape[inner]))
        else:
            matrices = array.reshape(-1, math.prod(shape[inner]))
        if matrices.strides[-1] != matrices.itemsize or matrices.strides[-2] <= 0:  # matmul would not call BLAS
            matrices = np.ascontiguousarray(matrices)
        return matrices.mT if transposed else matrices

    return arranged
