"""One call of an operation on matrices: checks its arguments, and works out its dtype and its device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from plait._core.operation import Operation
from plait._core.options import Options
from plait._core.prepared import Prepared
from plait._errors import InvalidTypeError, InvalidValueError
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Dense, DType
from plait._runtime.devices import CPU, device_name, resolve_device
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.scalars import VALUE_NAMES, factor_of, is_value_type, on_device, promoted
from plait._runtime.places import Place


class MatrixOperation(Operation):
    dense_names: tuple[str, ...] = ()  # of the dense operands, in errors
    has_scalars = True

    @abstractmethod
    def formula(self, *matrices: str) -> str:
        """Spells the operation for `explain` and for errors, given how its matrices are spelled."""


class Call(ABC):
    operation: Any
    matrices: list[SparseMatrix]
    dense: dict[str, Dense]
    takes_batches = False

    def __init__(
        self,
        operation: MatrixOperation,
        operands: Sequence[SparseMatrix | Dense],
        out: Any,
        alpha: Any,
        beta: Any,
        options: Options,
    ) -> None:
        self.operation, self.options, self.matrices, self.dense = operation, options, [], {}
        self._external_values, home = [], CPU
        for operand in operands:  # one pass, since this is a fifth of a small call's time
            if isinstance(operand, Dense):
                self.dense[operation.dense_names[len(self.dense)]] = operand
            else:
                self.matrices.append(operand)
                storage = (operand._any_view if self.takes_batches else operand._view).storage
                self._external_values.append(storage.external_values)
                home = max(home, storage.device)
        operation.check(operands)
        self.shape, dtype, self.is_sparse = operation.result(operands)
        self.out = out = None if out is None else self._checked_out(out)
        self.alpha, self.beta = factor_of(alpha, "alpha"), factor_of(beta, "beta")
        self.dtype = _result_dtype(dtype, None if out is None else out.dtype, alpha, beta)
        self._arrays = {
            **self.dense,
            "out": None if self.is_sparse else out,
            **on_device(alpha=self.alpha, beta=self.beta),
        }
        self.device = work_device(options.device, home, self._arrays)

    def place_for(self, options: Options) -> Place:
        return options.place(self.device, *self._arrays.values(), *self._external_values)

    @abstractmethod
    def _checked_out(self, out: Any) -> Any: ...

    @abstractmethod
    def run(self) -> Any: ...

    @abstractmethod
    def prepare(self, tune: bool, mutable: bool) -> Prepared:
        """Does all that a plan does only once."""


def checked_out_shape(out: Any, shape: tuple[int, ...]) -> Any:
    if out.shape != shape:
        raise InvalidValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    return out


def _result_dtype(operands: DType, out: DType | None, alpha: Any, beta: Any) -> DType:
    """NumPy's promotion. An `out` sets the dtype, if it loses nothing of the operands."""
    dtype = promoted(operands, alpha, beta, has_out=out is not None)
    if out is None or out == dtype:
        return dtype
    if not is_value_type(out) or common_dtype([dtype, out]) != out:
        raise InvalidTypeError(
            f"out is {out}, but with these operands and scalars the result is {dtype}; "
            f"pass an out of that type or a wider one ({VALUE_NAMES})"
        )
    return out


def work_device(asked: object, matrix_device: int, operands: Mapping[str, Dense | None]) -> int:
    places = {name: operand.device for name, operand in operands.items() if operand}
    device = matrix_device
    if asked is not None:
        device = resolve_device(asked, matrix_device if matrix_device != CPU else max(places.values(), default=CPU))
    places["the matrix"] = matrix_device if device == CPU else CPU
    for name, found in places.items():
        if found not in (CPU, device):
            why = "where the matrix is" if asked is None else f"as device={asked!r} asks"
            raise InvalidValueError(
                f"the work is on {device_name(device)}, {why}, but {name} is on {device_name(found)}. "
                f"Pass device='{device_name(found)}', or move {name} to {device_name(device)}."
            )
    return device
