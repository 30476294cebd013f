"""A step on JAX's arrays. It is the one parameter of plait's one primitive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from plait._core.operation import Operation, Spec
from plait._execution.batches.task import BatchOperation
from plait._frameworks.arrays import Arrays
from plait._frameworks.jax.changes import readers_of
from plait._frameworks.jax.constants import claims_on
from plait._frameworks.jax.matrices import blank_matrix, pattern_of_view, same_or_new
from plait._frameworks.pytrees import Structure, leaf_of
from plait._frameworks.saved import Saved
from plait._frameworks.step import Options, Step
from plait._matrix.external import one_matrix_only
from plait._matrix.jax_storage import JaxStorage
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._problems.network import Term
from plait._runtime.arrays import Array, Dense, DType, describe, jax_kind
from plait._runtime.devices import CPU
from plait._runtime.numbers.halves import FLOAT32
from plait._runtime.places import Place

PRIMITIVE = Primitive("plait")


def default_device() -> int:
    device = jax.config.jax_default_device or jax.default_backend()
    device = jax.devices(device)[0] if isinstance(device, str) else device
    return CPU if device.platform == "cpu" else device.local_hardware_id


def in_jaxs_precision(array: Any) -> Any:
    """Unless `jax_enable_x64` is on, a traced function has no 64-bit types."""
    return jnp.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))


class HeldArray(Operation):
    """It gives an array that plait holds. As a constant of the program, XLA would spend seconds folding it."""

    def __init__(self, array: Array) -> None:
        self._copies = {(dense := describe(array, "the indices")).device: array}
        self._dense = dense

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(self._dense.shape, self._dense.dtype)

    def __call__(self, out: Array) -> None:
        place = Place.on(describe(out, "out").device)
        if place.device not in self._copies:
            self._copies[place.device] = place.fetch(self._dense)
        out[...] = self._copies[place.device]


class JaxArrays(Arrays):
    xp = jnp

    def kind_of(self, array: Any) -> Dense:
        return jax_kind(default_device(), array.dtype)

    def constant(self, place: Place, array: Array) -> Any:
        place.wait()  # XLA's stream will read it
        return JaxStep(held := HeldArray(array), held, {}).run(())

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))

    def moved(self, array: Any, axis: int, target: int) -> Any:
        return jnp.moveaxis(array, axis, target)

    def taken(self, array: Any, places: Any) -> Any:
        if not array.shape[-1]:  # JAX takes nothing from nothing
            return array
        return array.at[..., places].get(mode="promise_in_bounds")

    def summed_at(self, array: Any, places: Any, count: int) -> Any:
        return jnp.zeros((*array.shape[:-1], count), array.dtype).at[..., places].add(array, mode="promise_in_bounds")


ARRAYS = JaxArrays()


class SavedMatrix(Saved):
    """A matrix on JAX's array passes that to the primitive. Any other is `held`, and read whenever the step runs."""

    arrays = ARRAYS

    def __init__(self, matrix: SparseMatrix, is_read: bool) -> None:
        super().__init__(matrix)
        storage = matrix._any_view.storage
        self.structure, self.dtype = Structure.of(matrix), storage.dtype
        self.is_passed = is_read and isinstance(storage, JaxStorage)
        self.held = matrix if is_read and not self.is_passed else None

    def matrix(self, values: Any) -> SparseMatrix:
        if self.held is not None:
            return self.held
        return self.structure.on(values if self.is_passed else jax.ShapeDtypeStruct(self.values_shape, self.dtype))

    @property
    def values_shape(self) -> tuple[int, ...]:
        return (*self.batch, self._assembly.count if self.structure.in_source_order else self._pattern.nnz)

    def _ones(self, pattern: Pattern) -> SparseMatrix:
        return Structure(pattern, self._device).on(jnp.ones((*[1] * len(self.batch), pattern.nnz), FLOAT32))

    def _values_of(self, matrix: SparseMatrix) -> Any:
        return leaf_of(matrix)


class JaxStep(Step):
    """An operand is an array of JAX, or a matrix. The primitive gets the arrays of those at `places`."""

    arrays = ARRAYS
    matrices: list[SavedMatrix | None]

    def note(self, operands: Sequence[Any]) -> None:
        operation, self.shapes = self.operation, [tuple(each.shape) for each in operands]
        self.matrices = [
            SavedMatrix(each, place not in operation.pattern_only) if isinstance(each, SparseMatrix) else None
            for place, each in enumerate(operands)
        ]
        self.places = [place for place, each in enumerate(self.matrices) if not each or each.is_passed]
        for storage in self.held:
            readers_of(storage).steps.add(self)
        self.inputs = [Spec(each.shape, each.dtype) for each in self.arrays_of(operands)]
        specs = [Spec(each.shape, each.dtype, isinstance(each, SparseMatrix)) for each in operands]
        if not isinstance(operation, BatchOperation) and (batches := [x for x in specs if x.is_sparse and x.shape[2:]]):
            raise one_matrix_only(batches[0].shape)
        operation.check(operands)
        shape, dtype, is_sparse = operation.result(specs)
        if isinstance(operation, BatchOperation):
            operation.check_result_type(dtype)
        if is_sparse:
            self.pattern, self.device = self._pattern_of_result(operands)
            shape = (*shape[:-2], self.pattern.nnz)
        self.output = Spec(shape, dtype)  # as plait computes it
        self.result = jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype))

    def _pattern_of_result(self, operands: Sequence[Any]) -> tuple[Pattern, int]:
        places = self.operation.pattern_only or [self.operation.same_entries]
        with jax.core.eval_context():
            if places[0] is not None:
                return pattern_of_view(operands[places[0]])
            # Patterns are structural, so any values give the result's.
            blanks = [
                blank_matrix(matrix.structure, matrix.values_shape, matrix.dtype)
                if matrix
                else np.broadcast_to(np.ones((), each.dtype), each.shape)
                for each, matrix in zip(operands, self.matrices, strict=True)
            ]
            options = {name: value for name, value in self.all_options.items() if name != "progress"}
            result = self._function(*blanks, **options)
            return same_or_new(result, [each.structure for each in self.matrices if each])

    @property
    def held(self) -> list[Storage]:
        return [each.held._any_view.storage for each in self.matrices if each and each.held is not None]

    def arrays_of(self, operands: Sequence[Any]) -> list[Any]:
        return [leaf_of(operands[place]) if self.matrices[place] else operands[place] for place in self.places]

    def by_operand(self, listed: Sequence[Any]) -> list[Any]:
        """Spreads a list that follows `places` over all operands."""
        given = dict(zip(self.places, listed, strict=True))
        return [*map(given.get, range(len(self.shapes)))]

    def operands_for(self, arrays: Sequence[Any]) -> list[Any]:
        """Gives None for an operand whose array is None."""
        given = dict(zip(self.places, arrays, strict=True))
        return [
            None if given.get(place, True) is None else matrix.matrix(given.get(place)) if matrix else given[place]
            for place, matrix in enumerate(self.matrices)
        ]

    def run(self, operands: Sequence[Any]) -> Any:
        self._claims = claims_on(operands)
        return super().run([*map(checked, operands)])

    def compute(self, operands: Sequence[Any]) -> Any:
        return self(*self.arrays_of(operands))

    def __call__(self, *arrays: Any) -> Any:
        """JAX's caches hold a parameter only weakly if it is callable."""
        return PRIMITIVE.bind(*arrays, step=self)

    def function(self, *operands: Any, **options: Any) -> Any:
        return self._function(*operands, **self.all_options, **options)

    def in_kind(self, values: Any) -> Any:
        """Gives the result as the user sees it."""
        return Structure(self.pattern, self.device).on(values) if self.pattern and values is not None else values

    def gradients(
        self, saved: Sequence[Any], needed: Sequence[bool], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        """All lists follow `places`. The operations' gradients are adjoints, and JAX's are plain transposes."""
        of_operands = [bool(each) for each in self.by_operand(wanted)]
        operands = self.operands_for(saved)
        found = self.operation.gradients(
            self, operands, self.in_kind(result), self.in_kind(gradient.conj()), of_operands
        )
        return [
            _fitted(found[place], spec) if own else None
            for place, spec, own in zip(self.places, self.inputs, wanted, strict=True)
        ]

    def recorded(self, operation: Any, operands: Sequence[Any], options: Options) -> Any:
        return (step := JaxStep(operation, operation, options)).in_kind(step.run(operands))

    def ones(self, length: int, like: Any) -> Any:
        return jnp.ones(length, jax.dtypes.canonicalize_dtype(like.dtype))

    def _resolved(self, array: Any, conjugate: bool) -> Any:
        return array.conj() if conjugate else array

    def _spread(self, array: Any, labels: Term, shape: tuple[int, ...]) -> Any:
        extents = dict(zip(labels, shape, strict=True))
        array = jnp.broadcast_to(array, (*extents.values(),))
        if len(extents) == len(labels):
            return array
        places = dict(zip(extents, jnp.indices((*extents.values(),), sparse=True), strict=True))
        return jnp.zeros(shape, array.dtype).at[tuple(places[label] for label in labels)].add(array)

    def __repr__(self) -> str:
        return type(self.operation).__name__


def checked(operand: Any) -> Any:
    """Gives an operand in the precision of JAX, and refuses a leaf that does not fit its pattern."""
    if not isinstance(operand, SparseMatrix):
        return in_jaxs_precision(operand)
    if not isinstance(storage := operand._any_view.storage, JaxStorage):
        return operand
    if isinstance(leaf := leaf_of(operand), jax.ShapeDtypeStruct):  # only its pattern counts
        return operand
    storage.check(leaf if hasattr(leaf, "dtype") else np.asarray(leaf))
    return Structure.of(operand).on(in_jaxs_precision(leaf))


def _fitted(gradient: Any, like: Spec) -> Any:
    """Conjugates it. A real operand's gradient is the real part, and a broadcast one's the sum."""
    if added := gradient.ndim - len(like.shape):
        gradient = gradient.sum(tuple(range(added)))
    if spread := tuple(axis for axis, extent in enumerate(like.shape) if extent != gradient.shape[axis]):
        gradient = gradient.sum(spread, keepdims=True)
    return (gradient.conj() if like.dtype.kind == "c" else gradient.real).astype(like.dtype)
