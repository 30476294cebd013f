"""Keeps a compiled function true to the matrices that it has closed over, when they get new values.

A step reads them whenever it runs. Any other call runs once, as the function is traced, and leaves a check behind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, partial_eval

from plait._errors import InvalidValueError
from plait._frameworks.jax import ffi
from plait._frameworks.step import Options
from plait._matrix.building.foreign import is_jax_sparse
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.matrix import SparseMatrix
from plait._matrix.storage import Storage
from plait._matrix.vector import SparseVector
from plait._runtime.arrays import describe, framework_of, jax_kind
from plait._runtime.arrays.cupy_arrays import CuPy
from plait._runtime.jax_private import keep_with_executable
from plait._runtime.places import Place

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # their names for lowering, and for handlers
_UNCHANGED = Primitive("plait_unchanged")
_platforms_in_use: set[str] = set()


def custom_call(work: ffi.Work, platform: str, context: Any, values: Sequence[Any], **options: Any) -> Sequence[Any]:
    keep_with_executable(context, work)
    return jax.ffi.ffi_lowering(ffi.target_for(platform)[0], **options)(
        context, *values, key=np.int64(ffi.key_of(work))
    )


def wait_before_changes(storages: Iterable[Storage], platform: str) -> None:
    _platforms_in_use.add(platform.lower())
    for storage in storages:
        storage.wait_for_readers = _wait_for_jax


def _wait_for_jax() -> None:
    """A call returns before it has run, and must still see the old values. Only its result tells when it has."""
    for platform in [*_platforms_in_use]:
        for array in jax.live_arrays(platform):
            with suppress(RuntimeError):  # it is donated, or its error is for whoever reads it
                array.block_until_ready()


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


def call_untraced(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """Calls a function that is no step. With a tracer it must cope, or refuse."""
    given = [*arguments_in([*arguments, *options.values()])]
    return function(*arguments, **options) if any(map(is_traced, given)) else on_constants(function, arguments, options)


def on_constants(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """Calls a function as if JAX were not tracing, so that it refuses a tracer."""
    given = [*arguments_in([function, *arguments, *options.values()])]
    with jax.core.eval_context():
        result = function(*arguments, **options)
        if _is_of_cupy(result) and not any(map(_is_of_cupy, given)):  # which JAX's functions would not take
            with Place.on(device := describe(result, "the result").device).allocating("giving JAX an array"):
                result = (kind := jax_kind(device, result.dtype)).framework.adopt(result, kind)
    require_unchanged([storage for each in given for storage in _storages_of(each)])
    return result


def _is_of_cupy(given: Any) -> bool:
    return isinstance(framework_of(given), CuPy)


def _storages_of(given: Any) -> Iterable[Storage]:
    if isinstance(given, SparseMatrix):
        return [given._any_view.storage]
    return filter(None, (each() for each in getattr(given, "_followed", ()))) if is_own(given) else ()


def is_own(given: Any) -> bool:
    return type(given).__module__.startswith("plait.")


class _Unchanged:
    def __init__(self, storages: Iterable[Storage]) -> None:
        self.versions = [(ref(each), each.version) for each in storages]
        self.by_address: dict[int, ffi.ByAddress] = {}

    def __call__(self, *unused: object) -> None:
        for storage, version in self.versions:
            if (alive := storage()) and alive.version != version:
                raise InvalidValueError(
                    "a matrix got new values, but this function has read the old ones as JAX traced it, in a call "
                    "with no traced argument, such as A.values or A.diagonal(). Pass the matrix as an argument"
                )


def require_unchanged(storages: Sequence[Storage]) -> None:
    """Makes the function that is being traced raise, once one of these has other values than now."""
    if changeable := [each for each in storages if not isinstance(each, JaxStorage)]:
        _UNCHANGED.bind(check=_Unchanged(changeable))


def _check(*, check: _Unchanged) -> Sequence[Any]:
    check()
    return []


def _lower(platform: str, context: Any, *, check: _Unchanged) -> Sequence[Any]:
    wait_before_changes(filter(None, (storage() for storage, _ in check.versions)), platform)
    return custom_call(check, platform, context, (), has_side_effect=True)


_UNCHANGED.multiple_results = True
_UNCHANGED.def_abstract_eval(lambda check: [])
_UNCHANGED.def_impl(_check)
# One of JAX's effects would keep it too, but would make every call of the function take the slow way.
partial_eval.dce_rules[_UNCHANGED] = lambda *given: ([], given[-1])
for _name, _platform in PLATFORMS.items():
    mlir.register_lowering(_UNCHANGED, partial(_lower, _platform), platform=_name)
