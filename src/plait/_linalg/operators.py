"""Takes what a user passes as A or M, and makes it an `Operator`."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from plait._core.options import Options
from plait._core.plan import Plan
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.call import work_device
from plait._execution.operands import as_matrices, is_sparse
from plait._linalg.engine.operator import Operator, Ranks
from plait._linalg.engine.recording import Vector
from plait._linalg.matrix_operator import MatrixOperator
from plait._runtime.arrays import Array, Dense, DType, describe, framework_of, is_array_like
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.numbers.sparse_types import check_convertible
from plait._runtime.places import Place


def operator_for(
    given: Any, name: str, options: Options, dense: dict[str, Dense | None], ranks: Ranks, copy: bool
) -> Operator:
    """`dense` has the call's arrays. With `copy`, the operator outlasts the call."""
    if as_operator := getattr(type(given), "_as_operator", None):  # a preconditioner, or a distributed matrix
        return as_operator(given, options, ranks)
    if is_sparse(given):
        (a,) = as_matrices([given], dense, options, copy)
        return MatrixOperator(a, work_device(options.device, a._view.storage.device, dense), options.deterministic)
    if isinstance(given, Plan):
        return PlanOperator(given, name)
    if (
        framework_of(given)
        or isinstance(given, list | tuple)
        or (is_array_like(given) and not hasattr(given, "matvec"))
    ):
        return _DenseOperator(describe(given, name), name, options)
    if hasattr(given, "matvec") and hasattr(given, "shape"):
        return _ForeignOperator(given, name, next(filter(None, dense.values()), None))
    raise InvalidTypeError(
        f"{name} is a {type(given).__name__}; pass a matrix, a plan with one dense operand, or a LinearOperator"
    )


class Composition(Operator):
    """This applies its operators one after the other."""

    def __init__(self, *operators: Operator) -> None:
        self._operators = operators
        self.shape, self.device = (operators[-1].shape[0], operators[0].shape[1]), operators[0].device
        self.dtype = np.result_type(*(each.dtype for each in operators))

    def record(self, x: Vector, y: Vector) -> None:
        for each in self._operators[:-1]:
            x = each(x)
        self._operators[-1](x, y)

    def adjoint(self) -> Operator:
        return Composition(*(each.adjoint() for each in reversed(self._operators)))


class _ThroughFunction(Operator):
    """Its function takes arrays on one device, maybe of one type, and the work may be on another and in another."""

    is_foreign = True
    _home: int | None  # None if it is the device of the work
    _like: Dense | None = None  # an array of the library, and so of the stream, that it works with
    _name: str

    def product(self, x: Array) -> Any:
        raise NotImplementedError

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        here = Place() if isinstance(y, np.ndarray) else Place.on(y.data.device_id, stream=stream)
        there = Place.on(here.device if self._home is None else self._home, self._like)
        if there != here:
            here.wait()
        with there.allocating(f"a product with {self._name}"):
            result = describe(self.product(there.fetch(describe(x, "x"))), f"the result of {self._name}")
            if there != here:
                there.wait()
        if math.prod(result.shape) != len(y):
            raise InvalidValueError(f"{self._name} has {len(y)} rows, but gave a result of shape {result.shape}")
        if result.dtype.kind == "c" and y.dtype.kind != "c":
            raise InvalidTypeError(f"{self._name} gave a complex result for real operands; give it a complex dtype")
        y[...] = here.fetch(result).reshape(-1)
        here.finish_reading(result)


class _ForeignOperator(_ThroughFunction):
    def __init__(self, given: Any, name: str, like: Dense | None, is_adjoint: bool = False) -> None:
        self._given, self._name, self._like, self._is_adjoint = given, name, like, is_adjoint
        rows, columns = map(int, given.shape[::-1] if is_adjoint else given.shape)
        self.shape, self._home = (rows, columns), None
        of_cupy = sys.modules.get("cupyx.scipy.sparse.linalg")
        of_scipy = sys.modules.get("scipy.sparse.linalg")
        if of_cupy and isinstance(given, of_cupy.LinearOperator):
            self._home = self.device = resolve_device("cuda", like.device if like else CPU)
            self._like = None
        elif of_scipy and isinstance(given, of_scipy.LinearOperator):
            self._home, self._like = CPU, None
        elif like:
            self._home = like.device
        try:
            self.dtype = np.dtype(given.dtype)
        except (AttributeError, TypeError):
            self.dtype = like.dtype if like else np.dtype(float)

    def product(self, x: Array) -> Any:
        x = self._like.framework.adopt(x.copy(), self._like) if self._like else x.copy()  # it may keep or change it
        if not self._is_adjoint:
            return self._given.matvec(x)
        try:
            return self._given.rmatvec(x)
        except NotImplementedError:
            return super().adjoint()

    def adjoint(self) -> Operator:
        if not hasattr(self._given, "rmatvec"):
            return super().adjoint()
        return _ForeignOperator(self._given, self._name, self._like, not self._is_adjoint)


class _DenseOperator(_ThroughFunction):
    def __init__(self, dense: Dense, name: str, options: Options, is_adjoint: bool = False) -> None:
        if len(dense.shape) != 2:
            raise InvalidValueError(f"{name} has shape {dense.shape}, but a matrix has two dimensions")
        check_convertible(dense.dtype, np.dtype(complex))
        self._dense, self._name, self._options, self._is_adjoint = dense, name, options, is_adjoint
        self._home = self.device = work_device(options.device, dense.device, {})
        with (place := options.place(self.device, dense)).allocating("reading a dense matrix"):
            self._array = place.fetch(dense)
        rows, columns = dense.shape
        self.shape, self.dtype = (columns, rows) if is_adjoint else (rows, columns), dense.dtype

    def product(self, x: Array) -> Array:
        return (x.conj() @ self._array).conj() if self._is_adjoint else self._array @ x

    def adjoint(self) -> Operator:
        return _DenseOperator(self._dense, self._name, self._options, not self._is_adjoint)


def _digits(dtype: DType) -> int:
    """Ranks types by the bytes of their real part. Integers have none."""
    return 0 if dtype.kind in "biu" else dtype.itemsize // (2 if dtype.kind == "c" else 1)


class PlanOperator(_ThroughFunction):
    """The plan's operand and result may have any number of axes, which count as one."""

    def __init__(self, plan: Plan, name: str) -> None:
        if len(kinds := plan._operand_kinds()) != 1:
            raise InvalidValueError(
                f"{name} is a plan with {len(kinds)} dense operands, but an operator has one. For einsum, list the "
                "places of the others in constants="
            )
        ((self.operand_shape, self._operand_dtype, self._home),) = kinds
        self._plan, self._name, self.device = plan, name, self._home
        with Place.on(self._home).allocating("trying a plan") as xp:
            result = describe(self._call(xp.zeros(self.operand_shape, self._operand_dtype)), "the plan's result")
        self._result_shape, self.dtype = result.shape, result.dtype
        if _digits(self._operand_dtype) < max(_digits(self.dtype), 1):
            raise InvalidTypeError(
                f"{name} is a plan that takes {self._operand_dtype} and gives {self.dtype}, so a solver's vectors "
                "would be rounded. Plan it on a floating-point operand that is as precise as its result"
            )
        self.shape = math.prod(result.shape), math.prod(self.operand_shape)

    def _call(self, x: Array, **options: Any) -> Any:
        """The plan's own stream gives way to that of the work, which is CuPy's current one."""
        stream = {} if self._home == CPU else {"stream": Place.on(x.data.device_id).stream}
        return self._plan._call_on_arrays(x, **options, **stream)

    def product(self, x: Array) -> Array:
        if x.dtype.kind == "c" and self._operand_dtype.kind != "c":
            return self.product(x.real) + 1j * self.product(x.imag)
        operand = x.astype(self._operand_dtype).reshape(self.operand_shape)
        result = describe(self._call(operand), "the plan's result")
        return result.framework.read(result)

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        if x.dtype == self._operand_dtype == self.dtype and isinstance(x, np.ndarray) == (self._home == CPU):
            self._call(x.reshape(self.operand_shape), out=y.reshape(self._result_shape))
        else:
            super().apply(x, y, stream)
