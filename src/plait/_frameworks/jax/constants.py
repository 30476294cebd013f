"""Calls that JAX need not follow. They run once, as the function is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GeneratorType
from typing import Any

import jax

from plait._frameworks.jax.changes import require_unchanged, untracing
from plait._frameworks.step import Options
from plait._matrix.building.foreign import is_jax_sparse
from plait._matrix.claims import Claim
from plait._matrix.matrix import SparseMatrix
from plait._matrix.storage import Storage
from plait._matrix.vector import SparseVector
from plait._runtime.arrays import describe, framework_of, jax_kind
from plait._runtime.arrays.cupy_arrays import CuPy
from plait._runtime.places import Place


def arguments_in(given: Any) -> Iterator[Any]:
    """Goes through lists and tuples, and gives the arrays of JAX's sparse matrices."""
    if type(given) in (list, tuple):
        for each in given:
            yield from arguments_in(each)
    elif is_jax_sparse(given):
        yield from jax.tree.leaves(given)
    else:
        yield given._row if isinstance(given, SparseVector) else given


def is_traced(argument: Any) -> bool:
    if isinstance(argument, SparseMatrix):
        argument = getattr(argument._any_view.storage, "leaf", None)
    return isinstance(argument, jax.core.Tracer)


def claims_on(given: Sequence[Any]) -> list[Claim]:
    """A traced function has copied each view's scale, so `*=` must refuse to change it."""
    matrices = [each for each in given if isinstance(each, SparseMatrix) and not is_traced(each)]
    return [claim for each in matrices for claim in each._claims()]


def call_untraced(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """Calls a function that is no step. With a tracer it must cope, or refuse."""
    arguments = [[*each] if isinstance(each, GeneratorType) else each for each in arguments]  # to see its matrices
    given = [*arguments_in([*arguments, *options.values()])]
    return function(*arguments, **options) if any(map(is_traced, given)) else on_constants(function, arguments, options)


def on_constants(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """Calls a function as if JAX were not tracing, so that it refuses a tracer."""
    given = [*arguments_in([function, *arguments, *options.values()])]
    with untracing():
        result = function(*arguments, **options)
        if _is_of_cupy(result) and not any(map(_is_of_cupy, given)):  # which JAX's functions would not take
            with Place.on(device := describe(result, "the result").device).allocating("giving JAX an array"):
                result = (kind := jax_kind(device, result.dtype)).framework.adopt(result, kind)
    require_unchanged([storage for each in given for storage in _storages_of(each)], claims_on(given))
    return result


def _is_of_cupy(given: Any) -> bool:
    return isinstance(framework_of(given), CuPy)


def _storages_of(given: Any) -> Iterable[Storage]:
    if isinstance(given, SparseMatrix):
        return [given._any_view.storage]
    followed = getattr(given, "_followed", ()) if is_own(given) or hasattr(given, "rmatvec") else ()
    return filter(None, (each() for each in followed))


def is_own(given: Any) -> bool:
    return type(given).__module__.startswith("plait.")
