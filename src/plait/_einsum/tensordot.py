"""`plait.tensordot` and `plait.transpose`. With `einsum`, they make plait a back end of opt_einsum and autoray.

`torch.compile` reads this code.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from operator import index
from string import ascii_letters
from typing import Any, TypeAlias

from plait._blocks.layout import checked_permutation
from plait._blocks.tensor import BlockTensor
from plait._einsum.einsum import einsum
from plait._errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from plait._runtime.arrays import as_array, describe, framework_of
from plait._runtime.hook import is_traced, untraced

Axes: TypeAlias = tuple[int, ...]

_FIRST_OTHER_LABEL = 0x4E00  # einsum takes any character beyond ASCII


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sums the products of `a` and `b` over pairs of axes, as `numpy.tensordot` does, by a call of `einsum`.

    `axes` is a number n, for the last n axes of `a` and the first n of `b`, or a list of axes for each of the two.
    The result has the other axes of `a`, then those of `b`. The operands and the options are einsum's.
    """
    a, b = _operand(a, "a"), _operand(b, "b")
    of_a, of_b = _listed(axes)
    left, right = a.shape, b.shape
    subscripts = (_subscripts if is_traced() else _kept_subscripts)(len(left), len(right), of_a, of_b)
    # einsum would broadcast an extent of 1. Two block tensors meet by their sectors, which it checks.
    if not (isinstance(a, BlockTensor) and isinstance(b, BlockTensor)):
        for first, second in zip(of_a, of_b, strict=True):
            if left[first] != right[second]:
                raise InvalidValueError(
                    f"tensordot pairs axis {first} of a, shape {tuple(left)}, with axis {second} of b, shape "
                    f"{tuple(right)}, but their extents are {left[first]} and {right[second]}. Name axes of equal "
                    "extents; only einsum broadcasts an extent of 1"
                )
    return einsum(subscripts, a, b, **options)


def transpose(a: Any, axes: Any = None) -> Any:
    """Permutes the axes as `numpy.transpose` does, and by default reverses them.

    The result is of the kind of `a`, and shares its memory where that kind has views.
    """
    a = _operand(a, "a")
    count = len(a.shape)
    order = tuple(range(count))[::-1] if axes is None else checked_permutation(_as_list(axes), count, "axes")
    if _is_sparse(a) and count <= 2:  # the method of most sparse matrices takes no axes
        return a.T if order == (1, 0) else a
    if _is_sparse(a) and hasattr(type(a), "with_values"):
        if order[:-2] != tuple(range(count - 2)):
            raise InvalidValueError(f"a batch of matrices can swap only its last two axes, not take {axes=}; write B.T")
        return a.T if order[-1] < order[-2] else a
    if not _is_tensor(a):
        return a.transpose(order)
    if count == 2:  # PyTorch's compressed matrices cannot be permuted
        return a.transpose(0, order[0])
    return a.permute(order)


def _operand(given: Any, name: str) -> Any:
    """Gives it with a shape. An array-like is read here, and so only once."""
    is_array = _is_tensor(given) if is_traced() else framework_of(given)
    return given if is_array or isinstance(given, BlockTensor) or _is_sparse(given) else _read(given, name)


def _is_tensor(given: Any) -> bool:
    """Unlike `framework_of`, this has no table for the compiler to watch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(given, torch.Tensor)


def _is_sparse(given: Any) -> bool:
    """Unlike `is_sparse`, this imports no SciPy. einsum refuses a kind that it does not know."""
    return hasattr(type(given), "nnz")


@untraced
def _read(given: Any, name: str) -> Any:
    return describe(as_array(given), name).source


def _is_number(axes: Any) -> bool:
    if isinstance(axes, (int, tuple, list)):  # the compiler cannot ask its own integers for attributes
        return isinstance(axes, int)
    return hasattr(axes, "__index__") and not getattr(axes, "ndim", 0)


def _as_list(axes: Any) -> Any:
    return (axes,) if _is_number(axes) else axes


def _listed(axes: Any) -> tuple[Axes, Axes]:
    """Gives the summed axes of each operand."""
    try:
        if not _is_number(axes):
            first, second = axes
            return tuple(map(index, _as_list(first))), tuple(map(index, _as_list(second)))
        count = index(axes)
    except (TypeError, ValueError) as error:
        raise (InvalidTypeError if isinstance(error, TypeError) else InvalidValueError)(
            f"tensordot got axes={axes!r}; pass a number of axes, or a list for each operand, as in ([1, 2], [0, 1])"
        ) from None
    if count < 0:
        raise InvalidValueError(f"tensordot cannot sum over {count} axes; to name an axis of each, pass ([-1], [0])")
    return tuple(range(-count, 0)), tuple(range(count))


def _subscripts(count_a: int, count_b: int, of_a: Axes, of_b: Axes) -> str:
    if len(of_a) != len(of_b):
        raise InvalidValueError(
            f"tensordot sums over pairs of axes, but got {of_a} for a and {of_b} for b; list as many for each"
        )
    of_a, of_b = _from_the_start(of_a, count_a, "a"), _from_the_start(of_b, count_b, "b")
    left = [_label(axis) for axis in range(count_a)]
    right = [left[of_a[of_b.index(axis)]] if axis in of_b else _label(count_a + axis) for axis in range(count_b)]
    result = [label for label in left + right if not (label in left and label in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join(result)}"


_kept_subscripts = lru_cache(4096)(_subscripts)  # the compiler would warn of the cache


def _from_the_start(axes: Axes, count: int, name: str) -> Axes:
    if not all(-count <= axis < count for axis in axes):
        raise InvalidIndexError(
            f"tensordot is to sum over the axes {axes} of {name}, which has {count} axes; "
            "pass axes= with those that it has, or 0 for an outer product"
        )
    found = tuple(axis % count for axis in axes)
    if len(set(found)) < len(found):
        raise InvalidValueError(f"tensordot got the axes {axes} of {name}, which name one twice; einsum has diagonals")
    return found


def _label(number: int) -> str:
    return ascii_letters[number] if number < len(ascii_letters) else chr(_FIRST_OTHER_LABEL + number)
