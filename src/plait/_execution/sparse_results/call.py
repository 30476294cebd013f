"""An operation that gives a sparse matrix, and one call of it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait._core.operation import Spec
from plait._core.options import Options
from plait._core.prepared import OneKernel, Prepared
from plait._errors import InvalidTypeError
from plait._execution.call import Call, MatrixOperation, checked_out_shape
from plait._execution.sparse_results.computation import Computation, HostComputation
from plait._execution.sparse_results.fast_call import fast_call
from plait._execution.sparse_results.gpu_computation import GpuComputation
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import SparseResultProblem
from plait._runtime.arrays import Dense, tensor_kind
from plait._runtime.devices import device_name
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.scalars import missing_out, planned_factor
from plait._runtime.numbers.sparse_types import dtype_name


class SparseResultOperation(MatrixOperation):
    beta_scales_out = True  # or else the second matrix
    scales_operands = False  # whether the views' scales reach their values, and not alpha and beta

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(operands[0].shape, common_dtype(each.dtype for each in operands), is_sparse=True)

    @abstractmethod
    def problem(self, call: SparseResultCall, patterns: list[Pattern], planned: bool) -> SparseResultProblem:
        """`patterns` are those of the call's views."""


class SparseResultCall(Call):
    operation: SparseResultOperation

    def __init__(
        self,
        operation: SparseResultOperation,
        operands: Sequence[SparseMatrix | Dense],
        out: Any,
        alpha: Any,
        beta: Any,
        options: Options,
    ) -> None:
        super().__init__(operation, operands, out, alpha, beta, options)
        self.place = self.place_for(options)
        self.views = [each._view for each in self.matrices]
        # A sampled product's values are of its dense operands' kind.
        kinds = self.dense.values() or [view.storage.tensor_kind for view in self.views]
        self.tensor_kind = tensor_kind(self.device, *kinds)

    def _checked_out(self, out: Any) -> SparseMatrix | None:
        return checked_out(out, self.shape)

    @property
    def title(self) -> str:
        names, facts = [], ""
        for name, view in zip("AB", self.views, strict=False):
            storage = view.storage
            rows, columns = storage.pattern.shape
            facts += f", {name} is {rows} x {columns} with {storage.nnz} {dtype_name(storage.dtype)} entries"
            names.append(view.spelled(name))
        for name, each in self.dense.items():
            facts += f", {name} is {each.shape[0]} x {each.shape[1]} and {dtype_name(each.dtype)}"
        work = f"{self.operation.formula(*names)} on {device_name(self.device)}"
        return f"{work}, where{facts[1:]} and the result is {dtype_name(self.dtype)}"

    def computation(self, options: Options, *, planned: bool = False, tune: bool = False) -> Computation:
        return (GpuComputation if self.place.gpu else HostComputation)(self, options, planned=planned, tune=tune)

    def run(self) -> SparseMatrix:
        if self.beta and self.operation.beta_scales_out and self.out is None:  # before the work of finding the pattern
            raise missing_out(self.beta)
        if (result := fast_call(self)) is not None:
            return result
        with self.place.in_order():
            computation = self.computation(self.options)
            return computation.run([*self.dense.values()], self.out, self.alpha, self.beta, self.place.stream)

    def prepare(self, tune: bool, mutable: bool) -> Prepared:
        with replace(self.place, allocator=None).allocating("making a plan"):
            for matrix in self.matrices:
                matrix._make_writable(self.place)
        computation = self.computation(self.options, planned=True, tune=tune)
        if self.out is not None and isinstance(computation, GpuComputation):
            computation.expect_out(self.out, self.place)
        prepared = _PreparedComputation(computation, self.dense)
        prepared.claims = [each._claims() for each in self.matrices if not self.dense]  # or only the pattern counts
        return prepared


class _PreparedComputation(OneKernel[Computation]):
    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        computation, dense = self.chosen, self.as_planned(operands)
        out, dtype, device = checked_out(out, computation.shape), computation.dtype, computation.device
        if out is not None and out.dtype != dtype:
            raise InvalidTypeError(f"the plan gives {dtype}, but out is {out.dtype}. Convert it, or make another plan.")
        scalars = planned_factor(alpha, "alpha", dtype, device), planned_factor(beta, "beta", dtype, device)
        return computation.run(dense, out, *scalars, stream)


def checked_out(out: Any, shape: tuple[int, ...]) -> SparseMatrix | None:
    if out is None:
        return None
    if not isinstance(out, SparseMatrix):
        raise InvalidTypeError(
            f"out is a {type(out).__name__}, but the result is sparse; pass a SparseMatrix that an earlier call gave"
        )
    out._settable_storage("out")
    return checked_out_shape(out, shape)
