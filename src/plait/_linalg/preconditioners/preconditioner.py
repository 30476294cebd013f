"""What all preconditioners share: the matrix that they follow, and the public object."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import ref

from plait._core.options import DEFAULTS, Options
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.operands import is_sparse
from plait._linalg.application import Application
from plait._linalg.engine.operator import ALONE, Operator, Ranks
from plait._linalg.matrix_operator import MatrixOperator, snapshot
from plait._linalg.setting import Setting, ranks_of
from plait._matrix.matrix import SparseMatrix, matrix
from plait._runtime.arrays import DType
from plait._runtime.devices import device_name, resolve_device
from plait._runtime.hook import needs_gradient, pytorch, untraced
from plait._runtime.numbers.sparse_types import sum_dtype


class Approximation(Operator, ABC):
    """This is an approximate inverse of a matrix. A solver's graph follows `update`: its arrays never move, or
    the mark of its operator changes.
    """

    device: int
    title: str
    is_costly = False  # whether an update costs more than an iteration or two
    has_structure_of_values = False  # whether the first values decide a part that updates keep

    def __init__(self, a: SparseMatrix, device: int) -> None:
        self.matrix, self.shape, self.dtype, self.device = a, a.shape, sum_dtype(a.dtype), device
        self._claims = a._claims()

    def update(self) -> None:
        """Takes the matrix's present values. If it raises, nothing has changed."""
        values = snapshot(self.matrix, self.device)
        setting = Setting(MatrixOperator(values, self.device, True), {}, DEFAULTS._replace(deterministic=True))
        with setting.working(f"making {self.title}"):
            self._take(values, setting)

    @abstractmethod
    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        """`a` is a `snapshot`, and the operator of `setting`."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    def describe(self) -> str:
        return self.title

    def details(self) -> list[str]:
        """Gives further lines for `explain`."""
        return []


def made_from(a: Any, device: Any, make: Callable[[SparseMatrix, int], Approximation]) -> Preconditioner:
    with (ranks := ranks_of(a)).together():
        if ranks is not ALONE:
            own = a._as_operator(DEFAULTS, ranks).own_block
        elif is_sparse(a):
            own = a if isinstance(a, SparseMatrix) else matrix(a, device=device)
        else:
            raise InvalidTypeError(f"a preconditioner needs a sparse matrix's entries, but got a {type(a).__name__}")
        if own._view.shape[0] != own.shape[1]:
            raise InvalidValueError(f"a preconditioner needs a square matrix, but this has shape {own.shape}")
        made = object.__new__(Preconditioner)
        made._start(make(own, resolve_device(device, own._view.storage.device)), a)
        _outside_autograd(own, made._approximation.update)
    return made


def _outside_autograd(a: SparseMatrix, function: Callable[..., Any], *arguments: Any) -> Any:
    """A preconditioner changes no solution, so it has no part in a gradient."""
    return pytorch().without_gradients(function, *arguments) if needs_gradient(a) else function(*arguments)


class Preconditioner:
    """This approximates a matrix's inverse. `jacobi`, `chebyshev`, `ilu0`, `ic0`, `amg` and `factorize` make one."""

    __array_ufunc__ = None

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make a Preconditioner with linalg.jacobi, chebyshev, ilu0, ic0, amg or factorize")

    def _start(self, approximation: Approximation, source: Any) -> None:
        self._approximation, self._source, self._lock = approximation, source, threading.Lock()
        self._applications: dict[tuple[DType, bool], Application] = {}
        self._followed = [ref(approximation.matrix._view.storage)]  # as a plan has

    def _as_operator(self, options: Options, ranks: Ranks) -> Operator:
        return self._approximation

    @property
    def shape(self) -> tuple[int, int]:
        return self._approximation.shape

    @property
    def dtype(self) -> DType:
        return self._approximation.dtype

    @property
    def device(self) -> str:
        return device_name(self._approximation.device)

    @untraced
    def update(self) -> None:
        """Takes the matrix's new values, and keeps what its pattern has decided. If it raises, nothing changes."""
        own = self._approximation.matrix
        with ranks_of(self._source).together(), self._lock:
            if is_sparse(self._source) and self._source is not own:  # another library's
                new = matrix(self._source, device=own.device)
                if new.nnz != own.nnz or not ((new.indptr == own.indptr).all() and (new.indices == own.indices).all()):
                    raise InvalidValueError("the matrix's pattern has changed; make a new preconditioner")
                own.set_values(new.values)
            _outside_autograd(own, self._approximation.update)

    def explain(self) -> str:
        """Says what it is, and how it is applied."""
        return "\n".join([self._title(), *self._approximation.details()])

    def _title(self) -> str:
        rows = self.shape[0]
        return f"{self._approximation.describe()}, for a {rows} x {rows} matrix of {self.dtype} on {self.device}"

    @untraced
    def _times(self, r: Any, is_adjoint: bool) -> Any:
        setting = Setting(self._approximation, {"r": r}, DEFAULTS)
        return _outside_autograd(self._approximation.matrix, self._apply, setting, is_adjoint)

    def _apply(self, setting: Setting, is_adjoint: bool) -> Any:
        dense, key = setting.dense["r"], (setting.dtype, is_adjoint)
        assert dense
        with self._lock, setting.working("applying a preconditioner"):
            columns = setting.columns("r", self.shape[0])
            if application := self._applications.get(key):
                application.move_to(setting)
            else:
                operator = self._approximation.adjoint() if is_adjoint else self._approximation
                application = self._applications[key] = Application(setting, operator)
            result = setting.place.result(columns.shape, setting.dtype)
            for column in range(columns.shape[1]):
                result[:, column] = application.of(columns[:, column])
            setting.dense = {}  # the application keeps the setting
            return setting.place.deliver(result.reshape(dense.shape), dense, None)

    def matvec(self, r: Any) -> Any:
        """Gives M @ r, for a vector or for each column."""
        return self._times(r, False)

    def rmatvec(self, r: Any) -> Any:
        """Gives M.H @ r."""
        return self._times(r, True)

    __matmul__ = matmat = matvec
    rmatmat = rmatvec

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a preconditioner cannot be copied or pickled; make another from the matrix")

    def __repr__(self) -> str:
        return f"<plait.linalg.Preconditioner: {self._title()}>"
