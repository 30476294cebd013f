"""A chosen kernel that follows its matrix's values, and how it runs on the host. A solve counts as a product."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from plait._core.kernel import Commit, HostKernel
from plait._core.prepared import closed_plan
from plait._errors import InvalidValueError, OutOfMemoryError
from plait._execution.choice import kernel_for
from plait._execution.dense_results.diagonal import Diagonal, singular
from plait._execution.dense_results.operation import DenseResultOperation
from plait._matrix.claims import Claim
from plait._matrix.derived.csr import DerivedCsr
from plait._matrix.storage import Storage
from plait._matrix.view import View
from plait._problems.dense_results import OperandLayouts, SolveProblem
from plait._runtime.arrays import Array, Dense
from plait._runtime.devices import device_name
from plait._runtime.numbers.scalars import missing_out
from plait._runtime.numbers.sparse_types import dtype_name, sum_dtype
from plait._runtime.places import Place


class Product(ABC):
    kernel: Any = None  # None once closed
    claims: tuple[Claim, ...] = ()  # a plan's, on its matrix
    is_shared = False  # whether it serves several matrices, as `SharedProduct` does

    def __init__(
        self,
        operation: DenseResultOperation,
        view: View,
        storage: Storage,
        place: Place,
        layouts: OperandLayouts,
        backend: str,
        tune: bool,
        **traits: Any,
    ) -> None:
        """`storage` is the view's, or its replica at `place`. `traits` are the flags of `DenseResultProblem`."""
        # Until closed: either may be a copy that nothing else holds.
        self.origin: Storage | None = view.storage
        self._storage: Storage | None = storage
        self._lock = storage.lock
        self.gpu, self.device, self.tensor = storage.gpu, storage.device, view.storage.tensor
        self.operation, self.rows, self.layouts = operation, view.shape[0], layouts
        self.title = _title(operation, view, place, layouts)
        self.captured = False
        self.outlives_its_owner = False  # once captured, until it is closed
        self._allocator = place.allocator

        steps = view.steps_of_parts(place, storage)
        parts = DerivedCsr(place, storage.pattern, storage.values, steps, filled=not self.is_shared)
        self._parts: DerivedCsr | None = parts
        fields = place, parts.pattern, parts.values, view.transposed, view.conjugated, layouts
        traits |= {"changes_externally": view.storage.changes_externally, **operation.own_fields(view)}
        problem = operation.problem_type(*fields, title=self.title, **traits)
        self._diagonal: Diagonal | None = None
        if isinstance(problem, SolveProblem):
            self._diagonal = Diagonal(place, parts.pattern, problem.stored_lower, parts.values)
        self.must_catch_up = bool(self._diagonal or view.storage.external_values)
        self._zero_row: int | None = None  # of the diagonal, as last seen
        self._diagonal_is_checked = True
        self.kernel, self.choice = kernel_for(problem, backend, tune=tune, deterministic=problem.deterministic)

    @property
    def workspace_bytes(self) -> int:
        kernel, parts = self.kernel, self._parts
        return int(kernel.workspace_bytes + parts.workspace_bytes) if kernel and parts else 0

    @abstractmethod
    def run(self, x: Dense, y: Dense | None, alpha: Any, beta: Any, stream: int | None) -> Any:
        """Gives the result in kind. The operands and the `Factor`s have been checked against the problem."""

    @abstractmethod
    def catch_up(self, stream: int) -> None:
        """Reads the values that change externally, and refuses a singular triangle. It comes before each run."""

    @property
    def can_refresh(self) -> bool:
        return bool(self.gpu and self.kernel and self.kernel.can_refresh)

    def refresh(self, stream: int) -> object:
        assert self.kernel and self._parts
        self._parts.refresh(stream)
        self.kernel.refresh(stream)
        self._diagonal_is_checked = False
        return self.kernel, self._parts

    def stage(self, values: Array, place: Place) -> Commit:
        place = replace(place, allocator=self._allocator)
        parts, kernel, diagonal = self._parts, self.kernel, self._diagonal
        if not parts or not kernel:
            raise closed_plan()
        with place.allocating("changing a matrix's values"):
            values = parts.of(values, place)
            zero_row = diagonal.first_zero(values) if diagonal else None
            if zero_row is not None and self.captured:
                raise InvalidValueError(
                    f"the new values make the diagonal entry of row {zero_row} zero, and a solve that is captured "
                    "in a CUDA graph could not report that. Close its plan first."
                )
            staged: Commit = kernel.stage(values, place, self.captured)

        def commit() -> None:
            if place.gpu:
                parts.refresh(place.stream)
            else:
                parts.values = values
            staged()
            self._note_diagonal(zero_row)
            if place.gpu and place.allocator:
                place.gpu.hold_until_done(staged, place.stream)

        return commit

    def _note_diagonal(self, zero_row: int | None) -> None:
        self._zero_row, self._diagonal_is_checked = zero_row, True

    def _refuse_singular(self) -> None:
        if (row := self._zero_row) is not None:
            raise singular(row, "zero")

    def close(self) -> None:
        with self._lock:
            if self._storage:
                self._storage.followers.discard(self)
            self.kernel = self._storage = self.origin = self._parts = self._diagonal = self.tensor = None
            self.claims = ()


def _title(operation: DenseResultOperation, view: View, place: Place, layouts: OperandLayouts) -> str:
    pattern, operand = view.storage.pattern, operation.dense_names[0]
    work = operation.formula(view.spelled("A"))
    width = "" if layouts.width == 1 else f" with {layouts.width} columns"
    return (
        f"{work} on {device_name(place.device)}, where A is {pattern.shape[0]} x {pattern.shape[1]} with "
        f"{pattern.nnz} {dtype_name(view.storage.dtype)} entries, {operand} is {dtype_name(layouts.x_dtype)}{width} "
        f"and the result is {dtype_name(layouts.y_dtype)}"
    )


class HostProduct(Product):
    kernel: HostKernel | None

    @property
    def parts(self) -> DerivedCsr:
        """Gives the view's entries, before any transposition."""
        assert self._parts
        return self._parts

    def catch_up(self, stream: int) -> None:
        storage, parts = self._storage, self._parts
        if not storage or not parts:
            raise closed_plan()
        if storage.changes_externally:
            storage.catch_up(storage, 0)
            # Otherwise the kernel reads the array itself, and nothing need be checked.
            if self._diagonal or self.workspace_bytes or parts.values is not storage.values:
                with storage.lock:
                    self.stage(storage.values, Place())()
        self._refuse_singular()

    def run(self, x: Dense, y: Dense | None, alpha: Any, beta: Any, stream: int | None) -> Any:
        if not (kernel := self.kernel):
            raise closed_plan()
        if y:
            y.framework.prepare_to_write(y)
        elif beta:
            raise missing_out(beta)
        self.catch_up(0)
        try:
            inputs, summed_in = (x.framework.read(x),), sum_dtype(self.layouts.y_dtype)
            if y and y.dtype == summed_in and not y.framework.reads_a_copy(y):
                kernel.run(inputs, y.framework.read(y), alpha, beta)
                return y.source
            result = kernel.run(inputs, y.framework.read(y).astype(summed_in) if y and beta else None, alpha, beta)
            result = result.astype(self.layouts.y_dtype, copy=False)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.title}, ran out of memory: {error}") from None
        if not y:
            return x.framework.adopt(result, x)
        y.framework.write(y, result)
        return y.source
