"""Sorts out a call of a public operation while JAX is tracing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._blocks.tensor import BlockTensor
from plait._core.choice import check_backend_name
from plait._core.operation import PUBLIC
from plait._einsum.operation import Contraction
from plait._einsum.parse.expression import split_arguments
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.operands import is_sparse
from plait._frameworks.cuts import tape_for_einsum
from plait._frameworks.jax.constants import arguments_in, is_own, is_traced, on_constants
from plait._frameworks.jax.step import ARRAYS, JaxStep, in_jaxs_precision
from plait._frameworks.pytrees import Structure, leaf_of
from plait._frameworks.step import Options
from plait._linalg.choice import check_names
from plait._linalg.solve import GuessedSolve
from plait._matrix import external
from plait._matrix import matrix as matrices
from plait._matrix.building.checks import check_data
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.matrix import SparseMatrix, matrix
from plait._matrix.plan_cache import PlanCache
from plait._ops.gather import gathered
from plait._runtime.arrays import NUMPY, as_array, describe, jax_kind
from plait._runtime.devices import CPU
from plait._runtime.numbers.halves import common_dtype, is_half, is_number
from plait._runtime.numbers.scalars import is_scalar
from plait._runtime.numbers.sparse_types import matrix_dtype, sum_dtype

_DECIDED_BY_JAX = ("out", "stream", "device", "devices", "allocator")
_SPARSE_PLACES = {"multiply": (), "add": (0, 1), "einsum": ()}  # the others take a matrix first, and nowhere else


def any_traced(arguments: Sequence[Any]) -> bool:
    return any(map(is_traced, arguments_in([*arguments])))


def call(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """A call with an array of JAX becomes a step, as JAX's own operations do."""
    name = "multiply" if function.__name__ == "matmul" else function.__name__
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise InvalidTypeError(f"{name}() {error}") from None
    given = [*arguments_in([*arguments, *options.values()])]
    subscripts, operands = split_arguments(arguments) if name == "einsum" else (None, arguments)
    rest = {key: value for key, value in options.items() if value is not None or key == "preconditioner"}
    refusal = _why_no_step(name, operands, rest)
    if not any(map(is_traced, given)) and (refusal or not (any(map(_is_of_jax, given)) or name == "gathered")):
        return on_constants(function, arguments, options)
    if refusal:
        raise InvalidTypeError(f"under JAX's transforms, {refusal}")

    check_backend_name(rest.get("backend", "auto"), {*SPARSE_BACKENDS, *(TENSOR_BACKENDS if name == "einsum" else ())})
    operands = [_as_operand(each, f"operand {place}") for place, each in enumerate(operands)]
    alpha, beta = rest.pop("alpha", 1), rest.pop("beta", 1)
    if name == "add":
        operands, alpha = [operands[0] * _number(alpha, "alpha"), operands[1] * _number(beta, "beta")], 1
    if type(alpha) is int and alpha == 1:
        return _run(name, subscripts, operands, rest)
    dtype, last = common_dtype([each.dtype for each in operands]), operands[-1]
    if is_half(dtype):  # the sums are scaled before they are rounded
        operands[-1] = last._changed("widen") if isinstance(last, SparseMatrix) else last.astype(sum_dtype(dtype))
    return _scaled(_run(name, subscripts, operands, rest), alpha, dtype if is_half(dtype) else None)


def _is_of_jax(given: Any) -> bool:
    return isinstance(given, jax.Array) or (
        isinstance(given, SparseMatrix) and type(given._any_view.storage) is JaxStorage
    )


def _why_no_step(name: str, operands: Sequence[Any], options: Options) -> str | None:
    if refused := [key for key in _DECIDED_BY_JAX if key in options]:
        return f"{name} takes no {refused[0]}=, since JAX decides where the work runs and where its result goes"
    if name != "add" and not (is_scalar(beta := options.get("beta", 0)) and beta == 0):
        return f"{name} takes no beta=, since there is no out; add the term to the result"
    if traced := [key for key, value in options.items() if key not in ("alpha", "beta", "x0") and any_traced([value])]:
        return f"{traced[0]} must be known as the function is traced; close over it, or mark it as static"
    if any(isinstance(each, BlockTensor) for each in operands):
        return "einsum takes no BlockTensor; contract its to_dense(), or call it outside the function"
    are_sparse, places = [*map(is_sparse, operands)], _SPARSE_PLACES.get(name, (0,))
    if not all(are_sparse[place] for place in places) or (name == "multiply" and not any(are_sparse)):
        return f"{name} takes a sparse matrix, but got a {type(operands[0]).__name__}; make one with plait.matrix"
    if name not in _SPARSE_PLACES and any(are_sparse[1:]):
        return f"{name} takes dense operands after its matrix, but got a sparse one"
    if not isinstance(given := options.get("preconditioner"), str | None) and not is_own(given):
        return "the preconditioner must be a name or one of plait's own, since an operator cannot call JAX in a solve"
    return None


def _as_operand(operand: Any, role: str) -> Any:
    if is_sparse(operand):
        return operand if isinstance(operand, SparseMatrix) else matrix(operand)
    operand = jnp.asarray(operand) if any_traced([operand]) else operand  # it may be a list of tracers
    if not isinstance(operand, jax.Array):
        if (dense := describe(as_array(operand), role)).framework is not NUMPY:
            raise InvalidTypeError(
                f"JAX is tracing another operand, so {role} must be an array of JAX or NumPy, but it is a "
                f"{type(operand).__name__}; convert it with jax.numpy.from_dlpack"
            )
        operand = NUMPY.read(dense)
    if not isinstance(operand.dtype, np.dtype) or not is_number(operand.dtype):
        raise InvalidTypeError(f"{role} is of {operand.dtype}, but must hold numbers")
    return in_jaxs_precision(operand)


def _run(name: str, subscripts: Any, operands: list[Any], options: Options) -> Any:
    if name == "einsum":
        step = tape_for_einsum(JaxStep, Contraction(subscripts), operands, options, ()).last
    else:
        function, operation_for = PUBLIC[name]
        operation = operation_for([isinstance(each, SparseMatrix) for each in operands], options)
        if name == "solve":
            check_names(options.get("method", "auto"), options.get("preconditioner", "auto"))
        if "x0" in options:
            operation, operands = GuessedSolve(), [*operands, _as_operand(options.pop("x0"), "x0")]
        step = JaxStep(operation, function, options)
    assert isinstance(step, JaxStep)
    return step.in_kind(step.run(operands))


def _number(given: Any, name: str) -> Any:
    if is_scalar(given):
        return given
    if (array := _as_operand(given, name)).size != 1:
        raise InvalidValueError(f"{name} has shape {array.shape}; pass a number, or an array of one element")
    return array.reshape(())


def _scaled(result: Any, alpha: Any, half: Any) -> Any:
    """`half` is the type of a result that was widened."""
    if isinstance(result, SparseMatrix):
        return Structure.of(result).on(_scaled(leaf_of(result), alpha, half))
    scaled = result * _number(alpha, "alpha")
    return scaled if half is None or jnp.iscomplexobj(scaled) else scaled.astype(half)


def with_values(owner: SparseMatrix, data: Any, order: str) -> SparseMatrix:
    if not isinstance(data, jax.Array):
        return owner._with_values(data, order)
    storage = owner._any_view.whole_storage("with_values")
    source = external.source_of(storage, order)
    (own := JaxStorage.beside(storage, data, source is not None)).check(data)
    return matrices.on_external(own, PlanCache(), source)


def converted(a: SparseMatrix, device: Any, dtype: Any) -> SparseMatrix:
    """Does for traced values what `plait.matrix` does."""
    if device is not None:
        raise InvalidTypeError("a traced matrix is wherever JAX runs the function; move it outside, by jax.device_put")
    plain = a if a._any_view.is_whole else gathered(a)
    return Structure.of(plain).on(ARRAYS.cast(leaf_of(plain), matrix_dtype(a.dtype, dtype)))


def built(raw: RawMatrix, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    if any_traced([raw.first, raw.second]):
        raise InvalidTypeError(
            "a matrix's indices must be known as JAX traces the function, but these are traced. Make the matrix "
            "outside the function or from NumPy's indices, and give it values with with_values(data, order='source')"
        )
    if not any_traced([raw.data]):
        return on_constants(matrices.built, (raw, device, dtype, copy), {})
    data, owner = jnp.asarray(raw.data), on_constants(matrices.built, (raw._replace(data=None), device, None, copy), {})
    assembly, dense = owner._view.storage.assembly, jax_kind(CPU, data.dtype)
    dense.shape = data.shape
    check_data(dense, assembly.count, "entries")
    made = owner.with_values(ARRAYS.cast(data, matrix_dtype(data.dtype, dtype)), order="source")
    return made if made._view.is_plain else gathered(made)
