"""Reads subscripts such as "astb->ask,ktb"."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from plait._errors import InvalidTypeError, InvalidValueError

_EXAMPLE = '"astb->ask,ktb"'


class Side(NamedTuple):
    """A side is one factor's share of the indices: the rows or the columns of the matrix."""

    axes: tuple[int, ...]  # of the operand, in the factor's order
    new_axis: int  # the place of the new index in the factor


def sides_of(function: str, subscripts: Any, shape: tuple[int, ...]) -> tuple[Side, Side]:
    if not isinstance(subscripts, str):
        raise InvalidTypeError(
            f"{function} takes subscripts such as {_EXAMPLE} and then the tensor, but got a {type(subscripts).__name__}"
        )
    left, right = _parsed(function, subscripts)
    if (count := len(left.axes) + len(right.axes)) != len(shape):
        raise InvalidValueError(f'{function}("{subscripts}") names {count} axes, but the tensor has shape {shape}')
    return left, right


@lru_cache(maxsize=256)
def _parsed(function: str, subscripts: str) -> tuple[Side, Side]:
    def error(fault: str) -> InvalidValueError:
        return InvalidValueError(f'{function}("{subscripts}"): {fault}. Write subscripts such as {_EXAMPLE}.')

    operand, _, factors = "".join(subscripts.split()).partition("->")
    if factors.count(",") != 1:
        raise error("it needs '->' and then two factors")
    left, right = factors.split(",")
    for term in operand, left, right:
        for index in term:
            if index.isascii() and not index.isalpha():
                raise error(f"{index!r} is not a letter")
            if term.count(index) > 1:
                raise error(f"index {index!r} is repeated in {term!r}")
    new = {*left, *right} - {*operand}
    if len(new) != 1 or not new <= {*left} & {*right}:
        raise error("the factors must share exactly one new index, which the tensor lacks")
    for index in operand:
        if (index in left) == (index in right):
            raise error(f"index {index!r} must be in exactly one factor")
    (bond,) = new
    first, second = (
        Side(tuple(map(operand.index, term.replace(bond, ""))), term.index(bond)) for term in (left, right)
    )
    return first, second
