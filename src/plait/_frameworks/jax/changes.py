"""Keeps JAX's functions true to the matrices that they have closed over, when those get new values.

A step reads them whenever it runs. That leaves calls that are queued, values that were read as a function was traced,
and pullbacks, which hold intermediates of the old values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from traceback import walk_stack
from typing import Any
from weakref import WeakSet, ref

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from plait._errors import InvalidValueError
from plait._frameworks.jax import ffi
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.storage import Storage
from plait._runtime.jax_private import CALLBACK_MODULES, is_on_one_device

_UNCHANGED, _STAMP, _STAMPED = map(Primitive, ("plait_unchanged", "plait_stamp", "plait_stamped"))
_is_staging = ContextVar("is_staging", default=False)  # whether JAX records its calls for later
_widths = count(1_987_654_321)  # which no array of a user's has


def _backends() -> list[str]:
    """Gives the default one, and the CPU if JAX has that too."""
    with suppress(RuntimeError):
        return [*{jax.default_backend(), jax.devices("cpu")[0].platform}]
    return [jax.default_backend()]


class _Readers:
    """This is a storage's `wait_for_readers`. Its *stamps* are empty arrays, which pullbacks hold among their own."""

    def __init__(self) -> None:
        self.steps, self.checks, self.stamp_shape = WeakSet[object](), WeakSet[object](), (0, next(_widths))

    def __call__(self) -> None:
        if self.steps and _is_staging.get():
            raise InvalidValueError(
                "a matrix cannot get new values while JAX traces a function, since the calls on it that came before "
                "would read them too; make a new one, as in A.with_values(values) or A = A * factor"
            )
        if not (self.steps or self.checks) or _is_in_callback():  # which would wait for itself
            return
        # A call returns before it has run, and only its results and its effects tell when it has.
        for array in [each for platform in _backends() for each in jax.live_arrays(platform)]:
            with suppress(RuntimeError):  # it is donated, or its error is for whoever reads it
                array.block_until_ready()
                if array.shape[-2:] == self.stamp_shape:
                    array.delete()
        with suppress(RuntimeError):
            jax.effects_barrier()


def _is_in_callback() -> bool:
    return any(frame.f_globals.get("__name__") in (*CALLBACK_MODULES, ffi.__name__) for frame, _ in walk_stack(None))


def readers_of(storage: Storage) -> _Readers:
    """New values wait for JAX's work for as long as one of its `steps` or `checks` lives."""
    return vars(storage).get("wait_for_readers") or vars(storage).setdefault("wait_for_readers", _Readers())


@contextmanager
def untracing() -> Iterator[None]:
    """Runs a call on constants at once."""
    token = _is_staging.set(_is_staging.get() or isinstance(jax.lax.iota(np.int32, 0), jax.core.Tracer))
    try:
        with jax.core.eval_context():
            yield
    finally:
        _is_staging.reset(token)


def stamped(tangent: Any, storages: Iterable[Storage]) -> Any:
    """Makes a derivative that outlasts its function's call fail, once one of these has new values."""
    for storage in storages:
        tangent = _STAMPED.bind(tangent, _STAMP.bind(shape=readers_of(storage).stamp_shape))
    return tangent


def _check_stamp(tangent: Any, stamp: Any) -> Any:
    if stamp.is_deleted():
        raise InvalidValueError(
            "a matrix got new values between jax.vjp or jax.linearize and the derivative, which needs the old ones; "
            "pass the matrix as an argument of the function, or give the new values to a copy"
        )
    return tangent


def _state_of(storage: Storage) -> int:
    """No one announces the changes of an array of `with_values`, so its contents must tell."""
    if not storage.changes_externally:
        return storage.version
    with storage.reading(storage.place(), "checking a matrix's values"):
        return hash((storage.gpu.to_host(storage.values) if storage.gpu else storage.values).tobytes())


class _Unchanged:
    def __init__(self, storages: Iterable[Storage], claims: Sequence[object]) -> None:
        self._versions, self._claims = [(ref(each), _state_of(each)) for each in storages], claims
        self.by_address: dict[int, ffi.ByAddress] = {}

    def __call__(self, *unused: object) -> None:
        for storage, version in self._versions:
            if (alive := storage()) and _state_of(alive) != version:
                raise InvalidValueError(
                    "a matrix got new values, but this function has read the old ones as JAX traced it, in a call "
                    "with no traced argument, such as A.values or A.diagonal(). Pass the matrix as an argument"
                )


def require_unchanged(storages: Sequence[Storage], claims: Sequence[object] = ()) -> None:
    """Makes the function that is being traced hold the claims, and raise once one of these has new values."""
    if (changeable := [each for each in storages if not isinstance(each, JaxStorage)]) or claims:
        check = _Unchanged(changeable, claims)
        for storage in changeable:
            readers_of(storage).checks.add(check)
        _UNCHANGED.bind(check=check)


def _lower_check(platform: str, context: Any, *, check: _Unchanged) -> Sequence[Any]:
    if is_on_one_device(context):
        return ffi.custom_call(check, platform, context, (), has_side_effect=True)
    # JAX's own callback is slower, but XLA knows on which device to put it.
    return mlir.lower_fun(lambda: jax.debug.callback(check) or [])(context)


# It has the effect of JAX's callbacks, which no transform drops and every loop allows.
_EFFECTS = jax.make_jaxpr(partial(jax.debug.callback, print))().effects
_UNCHANGED.multiple_results = True
_UNCHANGED.def_effectful_abstract_eval(lambda check: ([], _EFFECTS))
_UNCHANGED.def_impl(lambda check: check() or [])
ffi.register_lowering(_UNCHANGED, _lower_check)

_STAMP.def_abstract_eval(lambda shape: jax.core.ShapedArray(shape, np.dtype(bool)))
_STAMP.def_impl(lambda shape: jax.device_put(np.zeros(shape, bool)))
mlir.register_lowering(_STAMP, mlir.lower_fun(partial(jax.numpy.zeros, dtype=bool), multiple_results=False))

_STAMPED.def_abstract_eval(lambda tangent, stamp: tangent)
_STAMPED.def_impl(_check_stamp)
mlir.register_lowering(_STAMPED, lambda context, tangent, stamp: [tangent])
ad.defjvp(_STAMPED, lambda change, tangent, stamp: _STAMPED.bind(change, stamp), None)
ad.primitive_transposes[_STAMPED] = lambda gradient, tangent, stamp: (
    _STAMPED.bind(ad.instantiate_zeros(gradient), stamp),
    None,
)
batching.primitive_batchers[_STAMPED] = lambda arrays, axes: (_STAMPED.bind(*arrays), axes[0])
