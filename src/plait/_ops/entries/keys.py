"""Checks what stands in the brackets of `A[...]`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait._errors import InvalidIndexError
from plait._execution.entries import Indices
from plait._matrix.entries.routines import Picks, Routines
from plait._matrix.on_gpu.checking import READ_AS_THEY_ARE
from plait._runtime.arrays import Array, describe, framework_of, is_array_like
from plait._runtime.hook import untraced
from plait._runtime.places import Place

Index: TypeAlias = int | range | Indices  # only the values of the last are unchecked

_SPECIAL = {type(None), type(...)}
_AXES = ("row", "column")


class Key(NamedTuple):
    rows: Index
    columns: Index
    new_axis: int | None  # where None stands among the result's axes


def checked_key(key: Any, shape: tuple[int, int]) -> Key:
    items = key if isinstance(key, tuple) else (key, slice(None)) if key is not None and key is not ... else (key,)
    if len(items) == 2 and not _SPECIAL.intersection(map(type, items)):
        return Key(checked_index(items[0], 0, shape), checked_index(items[1], 1, shape), None)
    given = [each for each in items if each is not None and each is not ...]
    dots = [place for place, each in enumerate(items) if each is ...]
    if len(given) > 2 or len(dots) > 1:
        raise InvalidIndexError(
            f"a matrix of shape {shape} takes at most two indices and one ..., but got {len(items)}"
        )
    at = dots[0] if dots else len(items)
    items = (*items[:at], *[slice(None)] * (2 - len(given)), *items[at + 1 :])
    axes = iter(range(2))
    checked = [None if each is None else checked_index(each, next(axes), shape) for each in items]
    rows, columns = (each for each in checked if each is not None)
    if len(checked) == 2:
        return Key(rows, columns, None)
    in_result = [each is None for each in checked if not isinstance(each, int)]
    if sorted(in_result) != [False, True] or any(
        isinstance(each, Indices) and len(each.dense.shape) > 1 for each in checked
    ):
        raise InvalidIndexError("None can only turn one row or column into a matrix, as in A[None, 2] or A[:, 2, None]")
    return Key(rows, columns, in_result.index(True))


def checked_index(index: Any, axis: int, shape: tuple[int, int]) -> Index:
    extent = shape[axis]
    if isinstance(index, slice):
        try:
            picked = range(extent)[index]
        except (TypeError, ValueError) as error:
            raise InvalidIndexError(f"the {_AXES[axis]} index {index} is not valid: {error}") from None
        return picked if len(picked) > 1 else range(first := picked[0] if picked else 0, first + len(picked))
    if type(index) is not int and not isinstance(index, np.integer):
        if not framework_of(index) and not isinstance(index, list | tuple | range) and not is_array_like(index):
            raise _not_an_index(f"a {type(index).__name__}", axis)
        dense = describe(index, f"the {_AXES[axis]} index")
        if dense.dtype.kind not in ("biu" if dense.shape else "iu") and 0 not in dense.shape:
            raise _not_an_index(f"an array of {dense.dtype}", axis)
        if dense.dtype.kind == "b" and dense.shape != (extent,):
            raise InvalidIndexError(
                f"a mask of the {_AXES[axis]}s of a matrix of shape {shape} must have shape ({extent},), but this has "
                f"shape {dense.shape}"
            )
        if len(dense.shape) > 2:
            raise InvalidIndexError(
                f"the {_AXES[axis]} index has shape {dense.shape}, but a result has two axes at most"
            )
        if dense.shape:
            return Indices(dense)
        index = dense.source
    if not -extent <= (number := operator.index(index.item() if framework_of(index) else index)) < extent:
        raise out_of_range(number, axis, shape)
    return number % extent


def _not_an_index(found: str, axis: int) -> InvalidIndexError:
    return InvalidIndexError(
        f"the {_AXES[axis]} index is {found}; pass an integer, a slice, or an array of integers or booleans"
    )


def out_of_range(number: int, axis: int, shape: tuple[int, int]) -> InvalidIndexError:
    return InvalidIndexError(f"{_AXES[axis]} index {number} is out of range for a matrix of shape {shape}")


def integers(routines: Routines, array: Array) -> Array:
    """Gives an array of `Indices` as int32 or int64, and a mask as its places."""
    xp = routines.xp
    if array.dtype.kind == "b":
        return xp.flatnonzero(array)
    if array.dtype == np.uint64:  # the largest would come to count from the end
        array = xp.minimum(array, 2**63 - 1)
    return array if array.dtype in READ_AS_THEY_ARE else array.astype(np.int64)


def picks(routines: Routines, index: int | range | Array) -> Picks:
    if isinstance(index, int | range):
        return index if isinstance(index, range) else range(index, index + 1)
    listed = routines.xp.ascontiguousarray(integers(routines, index).reshape(-1))
    return listed if len(listed) else range(0)


@untraced
def find_out_of_range(indices: tuple[Index, Index], shape: tuple[int, int]) -> InvalidIndexError | None:
    """Looks for what a routine has refused."""
    for axis, index in enumerate(indices):
        if isinstance(index, Indices) and index.dense.dtype.kind != "b" and 0 not in index.dense.shape:
            with (place := Place.on(index.dense.device, index.dense)).allocating("checking an index"):
                array = place.fetch(index.dense)
                for number in (array.max().item(), array.min().item()):
                    if not -shape[axis] <= number < shape[axis]:
                        return out_of_range(number, axis, shape)
    return None
