"""Runs a step on arrays of NumPy or CuPy that lie on JAX's memory. Nothing here may call JAX, which would deadlock."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait._core.cache import BoundedCache
from plait._core.operation import Spec
from plait._core.options import DEFAULTS
from plait._core.plan import Plan, plan
from plait._execution.batches.by_address import work_by_address
from plait._execution.batches.call import BatchCall
from plait._execution.batches.fast_call import NEVER_PREPARED
from plait._execution.batches.task import BatchOperation
from plait._execution.dense_results.by_address import ProductByAddress
from plait._execution.dense_results.call import DenseResultCall
from plait._execution.sparse_results.call import SparseResultOperation
from plait._frameworks.jax.ffi import ByAddress
from plait._frameworks.jax.matrices import blank_matrix, following, moved, reading
from plait._frameworks.jax.step import JaxStep, SavedMatrix
from plait._linalg.solve import LinearSolve, solve
from plait._matrix.derived.selection import select
from plait._matrix.matrix import SparseMatrix
from plait._ops.gather import Gather
from plait._ops.multiply import Multiply, MultiplyFromLeft
from plait._ops.sampled import Sampled
from plait._ops.solve import Solve
from plait._problems.step import row_major_byte_strides
from plait._runtime.arrays import Array, describe
from plait._runtime.devices import CPU
from plait._runtime.places import Place

_MOST_ADDRESSES = 16  # a loop has the same at each step, and the allocator soon repeats those of whole runs
_BY_COLUMNS: dict[type, tuple[int, ...]] = {Sampled: (2,), MultiplyFromLeft: (0, -1)}


def by_columns(step: JaxStep) -> list[bool]:
    """Says which inputs, and last whether the output, should lie with the last two axes swapped, for the kernels."""
    swapped = _BY_COLUMNS.get(type(step.operation), ())
    is_vector = bool(swapped) and len(step.shapes[swapped[0]]) < 2
    return [place in swapped and not is_vector for place in (*step.places, -1)]


class Runner:
    """It runs a step at one place. Use it while `allocating` there."""

    def __init__(self, step: JaxStep, place: Place, repeats: bool) -> None:
        operation, self._step, self._place = step.operation, step, place
        self._is_planned = repeats and isinstance(operation, LinearSolve | SparseResultOperation)
        self._is_planned &= isinstance(operation, LinearSolve) or len(step.output.shape) == 1
        self._plan: Plan | None = None
        self._sparse_out: SparseMatrix | None = None
        # A matrix on new memory is cheap only for these. For the others one lasts, and its values are copied in.
        is_cheap = place.gpu and isinstance(operation, BatchOperation) and not isinstance(operation, Solve)
        self._copies: dict[int, Array] = {}
        self._lasting: dict[int, SparseMatrix] = {}
        for at, saved in enumerate(step.matrices):
            if saved and not (saved.is_passed and (is_cheap or not repeats)):
                self._lasting[at] = self._lasting_matrix(at, saved)
        self._reads_other_arrays = bool(place.gpu) and any(each.external_values for each in step.held)

    def _lasting_matrix(self, at: int, saved: SavedMatrix) -> SparseMatrix:
        if saved.held is not None:
            return following(saved.held, self._place)
        structure = moved(saved.structure, self._place)
        if not saved.is_passed:
            return blank_matrix(structure, saved.values_shape, saved.dtype)
        self._copies[at] = self._place.xp.empty(saved.values_shape, saved.dtype)
        return reading(structure, self._copies[at])

    def operands(self, arrays: Sequence[Array]) -> list[Any]:
        found: dict[int, Any] = dict(zip(self._step.places, arrays, strict=True)) | self._lasting
        for at, saved in enumerate(self._step.matrices):
            if saved and at not in self._lasting:
                found[at] = reading(structure := moved(saved.structure, self._place), found[at])
                if structure.transposed and not structure.parts:  # or each product with a vector would add atomically
                    select(self._place, structure.pattern, "transpose", keep=True)
        return [found[at] for at in range(len(found))]

    def run(self, arrays: Sequence[Array], operands: Sequence[Any], out: Array) -> None:
        for at, copy in self._copies.items():
            copy[...] = arrays[self._step.places.index(at)]
        gpu, stream = self._place.gpu, self._place.stream
        if not gpu or not self._reads_other_arrays:
            return self._compute(operands, out)
        gpu.order(0, stream)  # their libraries write them on the default stream
        self._compute(operands, out)
        gpu.order(stream, 0)

    def _compute(self, operands: Sequence[Any], out: Array) -> None:
        step = self._step
        if isinstance(step.operation, LinearSolve):
            out[...] = self._solution(*operands)
        elif not step.pattern:
            step.function(*operands, out=out)
        elif not self._is_planned:
            out[...] = step.function(*operands)._any_view.storage.values
        else:
            self._plan = self._plan or plan(step._function, *operands, tune=False, **step.all_options)
            dense = [each for each in operands if not isinstance(each, SparseMatrix)]
            self._sparse_out = self._plan(*dense, out=self._sparse_out)
            out[...] = self._sparse_out._view.storage.values

    def _solution(self, a: SparseMatrix, b: Array, x0: Array = None) -> Array:
        if not self._is_planned:
            return solve(a, b, x0=x0, **self._step.all_options)
        self._plan = self._plan or plan(solve, a, b, x0=x0, **self._step.all_options)
        return self._plan(b, x0=x0)

    def by_address(self, arrays: Sequence[Array], operands: Sequence[Any], out: Array) -> ByAddress | None:
        """Gives a quicker way to repeat a step that is a single kernel."""
        step, operation = self._step, self._step.operation
        if not self._place.gpu or not isinstance(operation, BatchOperation) or isinstance(operation, Gather):
            return None
        is_empty = any(not each.size for each in arrays) or any(0 in each for each in step.shapes)
        if is_empty or self._reads_other_arrays or self._copies:
            return None
        given = [each if isinstance(each, SparseMatrix) else describe(each, "an operand") for each in operands]
        options, is_single = (
            DEFAULTS._replace(**step.options, stream=self._place.stream),
            max(map(len, step.shapes)) == 2,
        )
        if is_single and isinstance(operation, Multiply) and operation.reduce == "sum":
            product = ProductByAddress(DenseResultCall(operation, given, describe(out, "out"), 1, 0, options))
            return product.function(len(arrays) == 2, operation.from_left)
        # A large sampled product repays its plan, and the copy of its result.
        is_large = is_single and isinstance(operation, Sampled) and out.size * step.shapes[1][1] > NEVER_PREPARED
        if is_large or isinstance(operation, Solve) or options.backend not in ("auto", "native"):
            return None
        if found := work_by_address(BatchCall(operation, given, None, 1, 0, options), arrays, out):
            self._plan = self._sparse_out = None
        return found


class Site:
    """This is a step in one compiled function, with what it has prepared on each device."""

    def __init__(self, step: JaxStep) -> None:
        self._step, self._lock = step, threading.Lock()
        self._by_stream: dict[int, _OnStream] = {}
        self.by_address: dict[int, ByAddress] = {}

    def __call__(self, addresses: list[int], stream: int, find_device: Callable[[], int] | None) -> None:
        with self._lock:
            if not (own := self._by_stream.get(stream)):
                place = Place.on(find_device() if find_device else CPU, stream=stream)
                own = self._by_stream[stream] = _OnStream(self._step, place)
            if found := own.run(addresses):
                self.by_address[stream] = found

    def __reduce__(self) -> Any:
        raise TypeError("a compiled function that calls plait cannot be serialized; compile it in each process")


class _OnStream:
    def __init__(self, step: JaxStep, place: Place) -> None:
        self._place, self._is_new, self._known = place, True, BoundedCache[Any](_MOST_ADDRESSES)
        self._layouts = [*zip([*step.inputs, step.output], by_columns(step), strict=True)]
        with place.allocating("a compiled call"):
            self._runner = Runner(step, place, repeats=True)

    def run(self, addresses: list[int]) -> ByAddress | None:
        """The first run may give a quicker way for the others."""
        with self._place.allocating("a compiled call"):
            if not (known := self._known.get(key := (*addresses,))):
                *arrays, out = (self._array(each, *layout) for each, layout in zip(key, self._layouts, strict=True))
                self._known.put(key, known := (arrays, self._runner.operands(arrays), out))
            self._runner.run(*known)
            is_new, self._is_new = self._is_new, False
            return self._runner.by_address(*known) if is_new else None

    def _array(self, address: int, spec: Spec, is_by_columns: bool) -> Array:
        shape, dtype, _ = spec
        shape = (*shape[:-2], shape[-1], shape[-2]) if is_by_columns else shape
        if gpu := self._place.gpu:
            array = gpu.array_at(address, shape, dtype, row_major_byte_strides(shape, dtype), None)
        else:
            memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
            array = np.ndarray(shape, dtype, memory)
        return array.swapaxes(-1, -2) if is_by_columns else array
