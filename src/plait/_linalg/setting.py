"""What every call of `plait.linalg` settles first: its operators, its arrays, its type and its place."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from plait._core.options import Options, checked_options
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.call import work_device
from plait._kernels import kernel
from plait._linalg.engine.basis import Basis, HostBasis
from plait._linalg.engine.gpu import GpuMachine
from plait._linalg.engine.gpu_basis import GpuBasis
from plait._linalg.engine.host import HostMachine
from plait._linalg.engine.machine import Machine
from plait._linalg.engine.operator import ALONE, Operator, Ranks
from plait._linalg.engine.recording import Recording
from plait._linalg.operators import operator_for
from plait._matrix.derived.conversion import converted
from plait._runtime.arrays import NUMPY, Array, Dense, DType, describe
from plait._runtime.cuda.launch import blocks_for, launch
from plait._runtime.devices import CPU, device_name
from plait._runtime.numbers.scalars import host_number
from plait._runtime.numbers.sparse_types import check_convertible, real_dtype, sum_dtype


def options_of(device: Any, stream: Any, deterministic: Any) -> Options:
    return checked_options((), "auto", device, stream, None, deterministic)


def ranks_of(a: Any) -> Ranks:
    return a._ranks() if hasattr(type(a), "_ranks") else ALONE


def checked_real(value: Any, name: str) -> float:
    number = host_number(value)
    if not isinstance(number, int | float | np.integer | np.floating) or math.isnan(number):
        raise InvalidValueError(f"{name}={value!r} is not a real number")
    return float(number)


def checked_tolerance(value: Any, name: str) -> float:
    if (number := checked_real(value, name)) < 0:
        raise InvalidValueError(f"{name}={value!r} is negative; pass 0 or more")
    return number


def checked_count(value: Any, name: str, default: int, least: int = 0) -> int:
    if value is None:
        return default
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{name}={value!r} is not a whole number") from None
    if count < least:
        raise InvalidValueError(f"{name}={value!r} is too small; pass {least} or more")
    return count


def work_dtype(*dtypes: DType) -> DType:
    """NumPy's promotion, to a type in which a solver can work."""
    for each in dtypes:
        check_convertible(each, np.dtype(complex))
    common = np.result_type(*(each if each.kind in "biu" else sum_dtype(each) for each in dtypes))
    return np.dtype(float) if common.kind in "biu" else common


class Setting:
    def __init__(
        self, a: Any, arrays: dict[str, Any], options: Options, m: Any = None, ranks: Ranks = ALONE, copy: bool = False
    ) -> None:
        """The first of the `arrays` decides the kind of the results. Any may be None, and `a` and `m` an `Operator`."""
        self.options, self.ranks = options, ranks
        self.dense = {name: None if array is None else describe(array, name) for name, array in arrays.items()}
        given = [each for each in self.dense.values() if each]
        self.a = a if isinstance(a, Operator) else operator_for(a, "A", options, self.dense, self.ranks, copy)
        home = max((each.device for each in given), default=CPU) if self.a.device is None else self.a.device
        self.device = work_device(options.device, home, self.dense)
        self._require_here(self.a, "A")
        self.dtype = work_dtype(self.a.dtype, *(each.dtype for each in given))
        self.m = None if m is None else self.preconditioner(m, copy)
        self.place = options.place(self.device, *given)

    def take_arrays(self, dense: dict[str, Dense | None], stream: int | None) -> None:
        """Serves a plan's next call."""
        work_device(device_name(self.device), self.device, dense)
        for each in filter(None, dense.values()):
            check_convertible(each.dtype, self.dtype)
        options = self.options if stream is None else self.options._replace(stream=stream)
        self.dense, self.place = dense, options.place(self.device, *dense.values())

    def forget_operators(self) -> None:
        self.a, self.m = Operator(), None

    def _require_here(self, found: Operator, name: str) -> None:
        if found.device not in (None, self.device) and not found.is_foreign:
            raise InvalidValueError(
                f"the work is on {device_name(self.device)}, but {name} is on {device_name(found.device)}; "
                f"make it from a matrix on {device_name(self.device)}"
            )

    def preconditioner(self, m: Any, copy: bool) -> Operator:
        """Checks M, and widens the type of the work for it."""
        options = self.options._replace(device=device_name(self.device))
        found = m if isinstance(m, Operator) else operator_for(m, "M", options, self.dense, self.ranks, copy)
        if found.shape != self.a.shape:
            raise InvalidValueError(f"A has shape {self.a.shape}, but M has shape {found.shape}")
        self._require_here(found, "M")
        least = np.dtype("F" if found.dtype.kind == "c" else "f")
        self.dtype = work_dtype(self.dtype, least if found.is_foreign else found.dtype)
        return found

    def require_square(self, function: str, advice: str = "") -> int:
        rows, columns = self.a.shape
        if rows != columns:
            raise InvalidValueError(f"{function} needs a square matrix, but A has shape {self.a.shape}{advice}")
        return rows

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def recording(self) -> Recording:
        return Recording(self.dtype)

    def machine(self, recording: Recording) -> Machine:
        machine = (GpuMachine if self.place.gpu else HostMachine)(recording, self.place, self.ranks)
        machine.read_variables()
        return machine

    def basis(self, steps: int) -> Basis:
        return (GpuBasis if self.place.gpu else HostBasis)(self.place, self.ranks, self.a.shape[0], steps, self.dtype)

    @contextmanager
    def working(self, doing: str) -> Iterator[Any]:
        """Works like `Place.allocating`, and waits at the end, so that its memory may next serve any stream."""
        with self.place.allocating(doing) as xp:
            try:
                yield xp
            finally:
                self.place.wait()

    def columns(self, name: str, length: int) -> Array:
        """Brings the array here, as a matrix with a vector in each column. A vector may have a plan's axes."""
        dense = self.dense[name]
        assert dense
        shape = dense.shape
        if shape == getattr(self.a, "operand_shape", None) and math.prod(shape) == length:
            shape = (length,)
        if len(shape) not in (1, 2) or shape[0] != length:
            own = " on this rank" if self.ranks.are_several else ""
            raise InvalidValueError(
                f"A has shape {self.a.shape}{own}, so {name} must have shape ({length},) or ({length}, k), "
                f"but it has shape {shape}"
            )
        return self.place.fetch(dense).reshape(length, math.prod(shape[1:]))

    def noise(self, seed: int) -> Array:
        """Gives a random vector, with parts between -1 and 1, that only the seed decides."""
        place, part = self.place, real_dtype(self.dtype)
        parts = place.xp.empty(self.a.shape[0] * self.dtype.itemsize // part.itemsize, part)
        if place.gpu:
            launch(
                place.gpu,
                kernel("fill_with_noise", part),
                blocks_for(len(parts)),
                place.stream,
                parts,
                len(parts),
                seed,
            )
        else:
            parts[...] = np.random.default_rng(seed).uniform(-1, 1, len(parts))
        return parts.view(self.dtype)

    def load(self, vector: Array, column: Array) -> None:
        if len(vector):
            vector[...] = converted(self.place, self.place.xp.ascontiguousarray(column), self.dtype)

    def deliver(self, values: Array) -> Any:
        """Gives an array, which must be no one else's, in the kind of the call's first one."""
        model = next(filter(None, self.dense.values()), None)
        if not model and self.place.gpu:
            return values
        return self.place.deliver(values, model or Dense(NUMPY, None, (), values.dtype, CPU), None)
