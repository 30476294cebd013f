"""What is the same for each run of a call on a batch, and how it runs on the host."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._core.choice import Choice
from plait._core.prepared import closed_plan
from plait._execution.batches.task import VECTOR, Axes, as_stack, memory_order, stack_strides
from plait._execution.choice import kernel_for
from plait._execution.sparse_results.computation import locked
from plait._matrix.derived.csr import Step, after_steps
from plait._matrix.derived.selection import Selection, select
from plait._matrix.external import batch_result
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._matrix.view import View
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.numbers.scalars import Factor
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.batches.call import BatchCall


class BatchWork(ABC):
    """It keeps only what depends on the pattern, and reads the values at each run. So it has nothing to follow."""

    kernel: Any = None
    _is_closed = False
    choice: Choice
    doing = "a call without out=, or on operands that overlap or must be copied,"

    def __init__(self, call: BatchCall, place: Place, planned: bool) -> None:
        self.task = task = call.task
        self.shape, self.dtype, self.is_sparse = call.shape, call.dtype, call.is_sparse
        self.batch = call.shape[: -1 if task.result is VECTOR and not call.is_sparse else -2]
        self._tensor_kind, view = call.tensor_kind, task.entries
        self._holder = holder = view.storage.on(place)  # of the pattern
        self.storages = [holder]
        for each in call.matrices:
            if (storage := each._any_view.storage) is not holder and storage.device == holder.device:
                self.storages.append(storage)
        self._steps = view.steps_of_parts(place, holder) if view.parts else []
        stored = self._steps[-1].selection.pattern if view.parts else holder.pattern
        transpose = select(place, stored, "transpose", keep=True) if view.transposed else None
        self.pattern, self.order = (transpose.pattern, transpose.order) if transpose else (stored, None)
        if not task.is_linear and (view.scale != 1 or view.dtype != view.storage.dtype):
            scale = view.scale.conjugate() if view.conjugated else view.scale
            self._steps.append(Step(Selection(stored), view.dtype, scale))
        self._prepare(call, place, planned)

    def _prepare(self, call: BatchCall, place: Place, planned: bool) -> None:
        task, dense, dtypes = self.task, iter(call.dense.values()), []
        for each in task.inputs:
            if isinstance(each, View):
                dtypes.append((self._steps[-1] if self._steps else each.storage).dtype)
            else:
                dtypes.append(next(dense).dtype)
        fields = self.pattern, self.order, self.batch, task.width, (*dtypes, self.dtype), task.variant
        self._problem, options = task.problem_type(place, *fields, call.options.deterministic), call.options
        self.kernel, self.choice = kernel_for(
            self._problem, options.backend, tune=False, deterministic=options.deterministic
        )

    @property
    def title(self) -> str:
        return str(self._problem)

    @property
    def copies_values(self) -> bool:
        return bool(self._steps)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.order is None or not self.kernel else int(self.pattern.nbytes + self.order.nbytes)

    def run(self, dense: Sequence[Dense], out: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        """All arguments have been checked. `out` is the result's array, or that of its values."""
        with self._locked():
            if self._is_closed:
                raise closed_plan()
            if out:
                out.framework.prepare_to_write(out)
            if self.task.is_linear and self.task.entries.scale != 1:
                alpha = self._with_scale(alpha)
            return self._run(dense, out, alpha, beta, place)

    def written_by_graph(self, target: Storage) -> list[object]:
        """Notes that a graph will write that storage, and gives the list of what must last as long as the plan."""
        return []  # the run refuses the capture

    def _with_scale(self, alpha: Factor) -> Factor:
        return alpha * self.task.entries.scale

    def _run(self, dense: Sequence[Dense], out: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        with place.allocating(self.doing), np.errstate(all="ignore"):
            if not place.gpu:
                return self._compute(dense, out, alpha, beta, place)
            for usage in (usages := [storage.usage_on(place.stream) for storage in self.storages]):
                usage.enter(place.stream)
            try:
                return self._compute(dense, out, alpha, beta, place)
            finally:
                for usage in usages:
                    usage.leave(place.stream)
                for each in dense:
                    place.finish_reading(each)

    @abstractmethod
    def _compute(self, dense: Sequence[Dense], out: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        """Runs while `allocating`, in order with other uses of the matrices."""

    def _locked(self) -> AbstractContextManager[Any]:
        storages = self.storages
        return storages[0].lock if len(storages) == 1 else locked(storages)

    def _values(self, storage: Storage, place: Place) -> Dense:
        """Describes the values of the task's view of that storage, before its transposition."""
        if storage.device == place.device and not self._steps:
            return storage.current_values()
        if storage.gpu and storage.gpu is not place.gpu:
            with storage.reading(storage.place(), "copying a matrix's values to another device"):
                values = place.bring(storage.gpu.to_host(storage.values))
        else:
            values = place.fetch(storage.current_values())
        if storage.batch:
            values = values.reshape(math.prod(storage.batch), values.shape[-1])
        values = after_steps(place, values, self._steps)
        return describe(values.reshape(*storage.batch, values.shape[-1]), "the values")

    def inputs(self, dense: Sequence[Dense], place: Place) -> list[tuple[Dense, Axes]]:
        rest = iter(dense)
        return [
            (self._values(each.storage, place), VECTOR) if isinstance(each, View) else (next(rest), each)
            for each in self.task.inputs
        ]

    @property
    def _result_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.pattern.nnz) if self.is_sparse else self.shape

    def _layout(self, strides: Sequence[list[int]]) -> tuple[tuple[int, ...], list[int] | None]:
        """Gives the shape of a new result in memory, and the permutation that makes it the result, if any.

        It lies as the last input does, or for values as the first.
        """
        shape, order = self._result_shape, memory_order(strides[0 if self.is_sparse else -1], self.task.result)
        if not order:
            return shape, None
        return tuple([shape[axis] for axis in order]), sorted(range(len(order)), key=order.__getitem__)

    def _delivered(self, result: Array, dense: Sequence[Dense], out: Dense | None, place: Place) -> Any:
        """Gives what the call does for an array of NumPy or CuPy that is here."""
        if out or not self.is_sparse:
            return place.deliver(result, out or dense[-1], out)
        return self._matrix(result, place)

    def result_pattern(self, place: Place) -> Pattern:
        return self.pattern.for_all_results(Place(place.gpu, place.stream))

    def _matrix(self, values: Any, place: Place) -> SparseMatrix:
        holder, pattern = self._holder, self.result_pattern(place)
        if holder.gpu and not holder.family:  # with one, it has been told already
            holder.usage.share()
        if self.batch:
            is_same = pattern is holder.pattern
            family = holder.family if is_same else None
            made: Storage = batch_result(place, pattern, values, self._tensor_kind, family=family)
            holder.family = made.family if is_same else holder.family
        else:
            made = Storage(Place(place.gpu, place.stream), pattern, values, queued=True, shared_pattern=True)
            made.tensor_kind = self._tensor_kind
        return wrap(made)

    def close(self) -> None:
        with self._locked():
            self.kernel, self._is_closed = None, True


class HostWork(BatchWork):
    def _compute(self, dense: Sequence[Dense], out: Dense | None, alpha: Any, beta: Any, place: Place) -> Any:
        arrays, strides = [], []
        for (each, axes), given in zip(self.inputs(dense, place), self.task.inputs, strict=True):
            array = each.framework.read(each)
            strides.append(stack_strides(array.shape, array.strides, axes, len(self.batch)))
            array = as_stack(
                array.take(self.order, -1) if type(given) is View and self.order is not None else array, axes
            )
            arrays.append(np.broadcast_to(array, self.batch + array.shape[-2:]))
        shape, permutation = self._layout(strides)
        place.require_memory(math.prod(shape) * self.dtype.itemsize, f"a result of {math.prod(shape)} elements")
        result = np.empty(shape, self.dtype).transpose(permutation or range(len(shape)))
        if out and beta:
            result[...] = out.framework.read(out)
        if result.size:
            self.kernel.run(arrays, as_stack(result, self.task.result), alpha, beta)
        return self._delivered(result, dense, out, place)
