"""A chosen kernel that gives a sparse matrix, and how it runs on the host.

It keeps only what depends on patterns, and reads the operands' values at each run. So it has nothing to follow.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from plait._backends.shared.matrices.rounded import Rounded
from plait._core.options import Options
from plait._core.prepared import closed_plan
from plait._errors import InvalidValueError
from plait._execution.choice import kernel_for
from plait._matrix.derived.csr import DerivedCsr
from plait._matrix.matrix import SparseMatrix, wrap
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._problems.sparse_results import SparseHostKernel
from plait._runtime.arrays import Array, Dense
from plait._runtime.devices import CPU
from plait._runtime.numbers.scalars import missing_out, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.sparse_results.call import SparseResultCall


def locked(storages: Iterable[Storage]) -> ExitStack:
    """Always in one order, so that A + B in one thread and B + A in another cannot wait for each other."""
    held = ExitStack()
    for lock in sorted({storage.lock for storage in storages}, key=id):
        held.enter_context(lock)
    return held


class Computation(ABC):
    kernel: Any = None  # None once closed

    def __init__(self, call: SparseResultCall, options: Options, *, planned: bool = False, tune: bool = False) -> None:
        place, views = call.place, call.views
        self.shape, self.dtype, self.device = call.shape, call.dtype, call.device
        self._allocator, self._tensor_kind = place.allocator, call.tensor_kind
        self._scales = [view.scale for view in views]
        self._beta_scales_out = call.operation.beta_scales_out
        self._equal_patterns: WeakSet[Pattern] = WeakSet()
        self._origins = [view.storage for view in views]
        with locked(self._origins), ExitStack() as reading:
            self._storages = [origin.on(place) for origin in self._origins]
            for storage in {*self._storages}:
                reading.enter_context(storage.reading(place, "preparing an operation that gives a sparse matrix"))
            steps = [
                view.steps(place, storage, sum_dtype(self.dtype), call.operation.scales_operands)
                for view, storage in zip(views, self._storages, strict=True)
            ]
            # A sampled product reads no matrix's values.
            self._csrs = [
                DerivedCsr(place, storage.pattern, storage.values, own_steps, filled=False)
                for storage, own_steps in ([] if call.dense else zip(self._storages, steps, strict=True))
            ]
            problem = call.operation.problem(call, [own_steps[-1].selection.pattern for own_steps in steps], planned)
            self.title = problem.title
            kernel, self.choice = kernel_for(problem, options.backend, tune=tune, deterministic=options.deterministic)
            self.kernel = Rounded(kernel, problem, self.dtype) if place.gpu and problem.dtype != self.dtype else kernel

    @property
    def workspace_bytes(self) -> int:
        kernel = self.kernel
        return int(kernel.workspace_bytes + sum(csr.workspace_bytes for csr in self._csrs)) if kernel else 0

    def run(
        self, dense: list[Dense], out: SparseMatrix | None, alpha: Any, beta: Any, stream: int | None
    ) -> SparseMatrix:
        """`dense` is U and V, or empty. They, `out`'s shape and dtype, and the `Factor`s have been checked."""
        if not self._beta_scales_out:
            alpha, beta = alpha * self._scales[0], beta * self._scales[1]
        elif beta and out is None:
            raise missing_out(beta)
        return self._run([dense[0], dense[1].transposed()] if dense else [], out, alpha, beta, stream)

    @abstractmethod
    def _run(
        self, dense: list[Dense], out: SparseMatrix | None, alpha: Any, beta: Any, stream: int | None
    ) -> SparseMatrix: ...

    @abstractmethod
    def write_values(self, dense: list[Dense], values: Array, stream: int) -> None:
        """Writes the unscaled values into a contiguous array. `dense` is U and V.T on this device, or empty."""

    def _matrix(self, storage: Storage) -> SparseMatrix:
        storage.tensor_kind = self._tensor_kind
        return wrap(storage)

    def _check_pattern(self, out: Storage, pattern: Pattern, place: Place) -> None:
        if out.pattern is pattern or out.pattern in self._equal_patterns:
            return
        with place.allocating("comparing out's pattern with the result's") as xp:
            pairs = zip(out.pattern.csr, pattern.csr, strict=True)
            if out.pattern.nnz != pattern.nnz or not all(
                xp.array_equal(self._here(own, out, place), other) for own, other in pairs
            ):
                raise InvalidValueError(
                    f"out must have the result's pattern, but its {out.pattern.nnz} entries are not the result's "
                    f"{pattern.nnz}. Pass a matrix that an earlier call gave; to add another one, use plait.add."
                )
        self._equal_patterns.add(out.pattern)

    def _here(self, array: Array, owner: Storage, place: Place) -> Array:
        """Brings the owner's array here. Call while `allocating`, and for values while reading."""
        return place.bring(array if owner.device in (CPU, place.device) else array.get())

    def _old_values(self, out: Storage, place: Place) -> Array:
        """Gives a copy of `out`'s values. Call while `allocating`."""
        with out.reading(place if out.device == place.device else out.place(), "reading out's values"):
            return self._here(out.values, out, place).copy()

    def close(self) -> None:
        with locked(self._origins):
            self.kernel, self._origins, self._storages, self._csrs = None, [], [], []


class HostComputation(Computation):
    kernel: SparseHostKernel | None

    def _run(
        self, dense: list[Dense], out: SparseMatrix | None, alpha: Any, beta: Any, stream: int | None
    ) -> SparseMatrix:
        place = Place()
        with place.allocating(f"{self.title},"):
            pattern, result = self._compute(dense, alpha, beta)
            if out is None:
                return self._matrix(Storage(place, pattern, result.astype(self.dtype, copy=False)))
            target = out._view.storage
            self._check_pattern(target, pattern, place)
            with target.lock:
                if beta and self._beta_scales_out:
                    result += scale_in_place(self._old_values(target, place).astype(result.dtype, copy=False), beta)
                out._take_values(result)
            return out

    def write_values(self, dense: list[Dense], values: Array, stream: int) -> None:
        with Place().allocating(f"{self.title},"):
            values[...] = self._compute(dense, 1.0, 0.0)[1]

    def _compute(self, dense: list[Dense], alpha: Any, beta: Any) -> tuple[Pattern, Array]:
        with locked(storages := self._storages):
            kernel, csrs = self.kernel, self._csrs
            if not kernel:
                raise closed_plan()
            for storage in storages:
                storage.catch_up(storage, 0)
            values = [storage.values for storage in storages]
        operands = [each.framework.read(each) for each in dense]
        operands = operands or [csr.of(own, Place()) for csr, own in zip(csrs, values, strict=True)]
        result = kernel.run(operands, None, alpha, beta)
        assert kernel.pattern
        return kernel.pattern, result
