"""Indexing, reductions and their like on traced values. The patterns are worked out as the function is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from plait._errors import InvalidTypeError
from plait._execution.entries import Work
from plait._frameworks.jax.matrices import blank_matrix
from plait._frameworks.jax.step import ARRAYS, checked, in_jaxs_precision
from plait._frameworks.pytrees import Structure, leaf_of
from plait._frameworks.routines import FrameworkRoutines
from plait._matrix.entries.routines import Entries, Function, Other, Routines
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.matrix import SparseMatrix
from plait._ops.gather import gathered
from plait._runtime.arrays import NUMPY, Array, Dense, DType, jax_kind
from plait._runtime.devices import CPU
from plait._runtime.numbers.scalars import Scalar
from plait._runtime.numbers.sparse_types import named_dtype
from plait._runtime.places import Place


def described(array: Any, role: str) -> Dense:
    """Describes a tracer. Whatever would read it describes its source again, and so refuses it."""
    array = jnp.asarray(array)  # it may be a list of them
    return Dense(jax_kind(CPU, array.dtype).framework, array, array.shape, array.dtype, CPU)


def with_gradients(work: Work, compute: Callable[..., Any], dtype: DType | None, like: Dense | None) -> Any:
    arrays, blanks = list[Any](), list[Any]()
    for operand in work.operands:
        if isinstance(operand, SparseMatrix):
            view = operand._view
            operand = operand if view.is_plain and isinstance(view.storage, JaxStorage) else gathered(operand)
            values = leaf_of(operand := checked(operand))
            arrays.append(ARRAYS.cast(values, dtype or operand.dtype))
            blanks.append(blank_matrix(Structure.of(operand), values.shape, operand.dtype))
        elif type(operand) is Dense:
            arrays.append(in_jaxs_precision(NUMPY.read(operand) if operand.framework is NUMPY else operand.source))
            blanks.append(None)
        else:
            arrays.append(None)
            blanks.append(operand)

    def on_tracers(routines: Routines, *brought: Any) -> Any:
        given = [
            each if array is None else array if each is None else each._replace(values=array)
            for each, array in zip(brought, arrays, strict=True)
        ]
        return compute(JaxRoutines(routines), *given)

    return _TracedWork(work.doing, blanks, work.device).run(on_tracers, None, None)


def as_constant(work: Work, compute: Callable[..., Any], dtype: DType | None, like: Dense | None) -> NoReturn:
    raise _pattern_from_values()


def _pattern_from_values() -> InvalidTypeError:
    return InvalidTypeError(
        "prune, comparisons and count_nonzero cannot take values that JAX is tracing, since a pattern must be known by "
        "then; work on A.values, as in A.with_values(jnp.where(A.values > 0, A.values, 0))"
    )


class _TracedWork(Work):
    def matrix(self, place: Place, made: Entries, is_shared: bool) -> SparseMatrix:
        place.wait()  # from here on, any stream may read the pattern
        return Structure(made.pattern, place.device).on(made.values)

    def array(self, place: Place, made: Array, model: Dense | None) -> Any:
        return made


class JaxRoutines(FrameworkRoutines):
    arrays = ARRAYS

    def _part(self, values: Any, is_imaginary: bool) -> Any:
        return values.imag if is_imaginary else values.real

    def _mask(self, function: Function, a: Entries, other: Other, dtype: DType) -> NoReturn:
        raise _pattern_from_values()

    def _extremes(self, values: Any, places: Any, count: int, terms: int, is_maximum: bool) -> Any:
        found = (jax.ops.segment_max if is_maximum else jax.ops.segment_min)(values, places, count)
        with_zero = (jnp.maximum if is_maximum else jnp.minimum)(found, 0)
        return jnp.where(jnp.bincount(places, length=count) == terms, found, with_zero)

    def added_to(self, dense: Array, a: Entries) -> Array:
        return dense.at[self._coordinates(a.pattern)].add(a.values, unique_indices=True)

    def filled(self, shape: tuple[int, ...], source: Any, dtype: DType, scale: Scalar = 1.0) -> Array:
        if not isinstance(source, jax.Array):
            return jnp.full(shape, source * scale, jax.dtypes.canonicalize_dtype(named_dtype(dtype)))
        return jnp.broadcast_to(self.converted(source, dtype, scale), shape)
