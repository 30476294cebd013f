"""The pattern of a transpose or of a part of a matrix, and where each of its values comes from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, TypeAlias

import numpy as np

from plait._matrix.entries import routines_at
from plait._matrix.pattern import Pattern, expand
from plait._runtime.arrays import Array
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.places import Place

Kind: TypeAlias = Literal["assembly", "transpose", "diagonal", "triangle", "unit triangle", "symmetric", "hermitian"]


class Rule(IntEnum):
    """A rule says what becomes of a selected value, as in select.cu."""

    AS_IT_IS = 0
    CONJUGATE = 1
    REAL_PART = 2
    ONE = 3


@dataclass(frozen=True, eq=False)
class Selection:
    pattern: Pattern
    order: Array | None = None  # where each entry stands in the source; None: they are the same entries
    rules: Array | None = None  # a `Rule` for each entry
    starts: Array | None = None  # if several values are summed into an entry, as in an `Assembly`

    @property
    def nbytes(self) -> int:
        if self.order is None:
            return 0
        return int(self.pattern.nbytes + self.order.nbytes + (0 if self.rules is None else self.rules.nbytes))


def select(place: Place, source: Pattern, kind: Kind, lower: bool = False, *, keep: bool = False) -> Selection:
    """Gives the selection of that kind from `source`, shared and kept as `Pattern.derive` says."""

    def work_out() -> Selection:
        with place.allocating("transposing a matrix" if kind == "transpose" else f"the first use of a {kind} view"):
            selection = _work_out(place, source, kind, lower)
            place.wait()  # from here on, any stream may read it
        return selection

    return source.derive(place, (kind, lower), work_out, keep)


def keeps_transpose(source: Pattern) -> bool:
    return ("transpose", False) in source.kept


def has_transpose(source: Pattern) -> bool:
    """Says whether anyone holds the transpose, so that `select` would give it at once."""
    return source.shared(("transpose", False)) is not None


def _work_out(place: Place, source: Pattern, kind: Kind, lower: bool) -> Selection:
    if kind == "transpose":
        return Selection(*source.transposed(place))
    if kind == "diagonal":
        return _chosen(place, source, expand(place, source.indptr, source.nnz) == source.indices)
    if kind == "triangle":
        if _is_triangular(place, source, lower):
            return Selection(replace(source))  # another object, or a pattern that keeps this would hold itself
        return _triangle(place, source, lower, with_diagonal=True)

    xp, strict = place.xp, _triangle(place, source, lower, with_diagonal=False)
    if kind == "unit triangle":
        ones = _identity(place, source)
        strict = _under_rule(place, strict, Rule.AS_IT_IS)
        return _side_by_side(place, *((strict, ones) if lower else (ones, strict)))

    stored = _triangle(place, source, lower, with_diagonal=True)
    pattern, order = strict.pattern.transposed(place)
    assert strict.order is not None
    mirror = Selection(pattern, strict.order[order])
    if kind == "hermitian":
        on_diagonal = expand(place, stored.pattern.indptr, stored.pattern.nnz) == stored.pattern.indices
        stored = replace(stored, rules=xp.where(on_diagonal, np.uint8(Rule.REAL_PART), np.uint8(Rule.AS_IT_IS)))
        mirror = _under_rule(place, mirror, Rule.CONJUGATE)
    return _side_by_side(place, *((stored, mirror) if lower else (mirror, stored)))


def _is_triangular(place: Place, source: Pattern, lower: bool) -> bool:
    if not source.nnz:
        return True
    xp, starts, ends = place.xp, source.indptr[:-1], source.indptr[1:]
    outermost, rows = source.indices[xp.clip(ends - 1 if lower else starts, 0, source.nnz - 1)], xp.arange(len(starts))
    return bool(((outermost <= rows if lower else outermost >= rows) | (starts == ends)).all())


def _triangle(place: Place, source: Pattern, lower: bool, with_diagonal: bool) -> Selection:
    rows = expand(place, source.indptr, source.nnz)
    small, large = (source.indices, rows) if lower else (rows, source.indices)
    return _chosen(place, source, small <= large if with_diagonal else small < large)


def _chosen(place: Place, source: Pattern, is_chosen: Array) -> Selection:
    routines = routines_at(place)
    pattern, order = routines.keep(routines.numbered(source), is_chosen)
    return Selection(pattern, order.astype(source.indices.dtype, copy=False))


def _identity(place: Place, like: Pattern) -> Selection:
    xp, dtype, length = place.xp, like.indices.dtype, min(like.shape)
    indptr = xp.minimum(xp.arange(like.shape[0] + 1, dtype=dtype), length)
    ones = Selection(Pattern.of(like.shape, indptr, xp.arange(length, dtype=dtype)), xp.zeros(length, dtype))
    return _under_rule(place, ones, Rule.ONE)


def _under_rule(place: Place, selection: Selection, rule: Rule) -> Selection:
    return replace(selection, rules=place.xp.full(selection.pattern.nnz, int(rule), np.uint8))


def _side_by_side(place: Place, left: Selection, right: Selection) -> Selection:
    """Joins the entries of both. In each row, all of `left`'s must stand before all of `right`'s."""
    xp, shape, nnz = place.xp, left.pattern.shape, left.pattern.nnz + right.pattern.nnz
    dtype = np.result_type(left.pattern.indices.dtype, index_dtype(nnz))
    indices, order = xp.empty(nnz, dtype), xp.empty(nnz, dtype)
    rules = None if left.rules is None else xp.empty(nnz, np.uint8)
    for side, others_before in ((left, right.pattern.indptr), (right, left.pattern.indptr[1:])):
        count = side.pattern.nnz
        places = xp.arange(count, dtype=dtype) + others_before[expand(place, side.pattern.indptr, count)]
        indices[places], order[places] = side.pattern.indices, side.order
        if rules is not None:
            rules[places] = side.rules
    indptr = left.pattern.indptr.astype(dtype) + right.pattern.indptr
    return Selection(Pattern.of(shape, indptr, indices), order, rules)
