"""The copy of cuSOLVER that the toolchain chose, and the threads and streams on which its calls run side by side.

A matrix here is an array with a row for each column, which is the column-major matrix that the library expects.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from plait._backends.shared.cublas import Cublas, open_cublas
from plait._errors import DeviceError, OutOfMemoryError, PlaitError
from plait._runtime.arrays import Array
from plait._runtime.cuda.bindings import nvmath_bindings
from plait._runtime.numbers.contraction_types import LIBRARY_CODES
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

Task = TypeVar("Task")
Result = TypeVar("Result")

# The library's calls wait for the GPU, so one thread cannot feed several streams. More than these gain nothing.
_THREADS = 8
_WITH_VECTORS, _LOWER, _THIN = 1, 0, ord("S")
_STATUS_BYTES = 256  # before the workspace, which stays aligned
_Q_ROUTINES = {"f": "sorgqr", "d": "dorgqr", "F": "cungqr", "D": "zungqr"}


class Solver:
    """A solver is a handle with a stream of its own, which one task has at a time."""

    def __init__(self, gpu: Gpu, api: Any) -> None:
        self.gpu, self._api = gpu, api
        self._handle, self._options, self.stream = api.create(), api.create_params(), gpu.new_stream()
        api.set_stream(self._handle, self.stream)
        self._host_memory: list[Any] = []  # which queued work may still use

    def finish(self) -> None:
        self.gpu.wait(self.stream)
        self._host_memory.clear()

    def eigh(self, matrix: Array, values: Array) -> bool:
        """Turns a Hermitian matrix into its eigenvectors, those of the lowest values first. Says whether it could."""
        arguments = _WITH_VECTORS, _LOWER, len(matrix), *self._matrix(matrix), *self._typed(values)
        return self._succeeded(self._call("xsyevd", matrix, *arguments))

    def svd(self, matrix: Array, values: Array, u: Array, vh: Array) -> bool:
        """Decomposes a tall matrix, which it overwrites. Says whether it could."""
        arguments = *matrix.shape[::-1], *self._matrix(matrix), *self._typed(values), *self._matrix(u)
        return self._succeeded(self._call("xgesvd", matrix, _THIN, _THIN, *arguments, *self._matrix(vh)))

    def find_reflectors(self, matrix: Array) -> Array:
        """Turns a matrix into R and Householder's vectors, and gives their weights."""
        weights = self.gpu.xp.empty(min(matrix.shape), matrix.dtype)
        self._call("xgeqrf", matrix, *matrix.shape[::-1], *self._matrix(matrix), *self._typed(weights))
        return weights

    def form_q(self, matrix: Array, weights: Array) -> None:
        """Turns the first columns of what `find_reflectors` left into Q."""
        name, rows, rank, address = _Q_ROUTINES[matrix.dtype.char], matrix.shape[1], len(weights), self.gpu.address
        arguments = self._handle, rows, rank, rank, address(matrix), rows, address(weights)
        elements = getattr(self._api, f"{name}_buffer_size")(*arguments)
        memory = self.gpu.xp.empty(_STATUS_BYTES + elements * matrix.itemsize, np.uint8)
        getattr(self._api, name)(*arguments, address(memory) + _STATUS_BYTES, elements, address(memory))

    def _typed(self, array: Array) -> tuple[int, int]:
        return LIBRARY_CODES[array.dtype.name], self.gpu.address(array)

    def _matrix(self, matrix: Array) -> tuple[int, int, int]:
        return *self._typed(matrix), matrix.shape[1]

    def _call(self, name: str, matrix: Array, *own: int) -> Array:
        """Calls a function of the 64-bit interface in the type of `matrix`, and gives the array with its status."""
        arguments = self._handle, self._options, *own, LIBRARY_CODES[matrix.dtype.name]
        on_gpu, on_host = getattr(self._api, f"{name}_buffer_size")(*arguments)
        memory = self.gpu.xp.empty(_STATUS_BYTES + on_gpu, np.uint8)
        self._host_memory.append(host_memory := np.empty(on_host, np.uint8))
        status = self.gpu.address(memory)
        getattr(self._api, name)(*arguments, status + _STATUS_BYTES, on_gpu, host_memory.ctypes.data, on_host, status)
        return memory[:4]

    def _succeeded(self, status: Array) -> bool:
        return not self.gpu.to_host(status).any()


class Library:
    def __init__(self, gpu: Gpu, api: Any, error: Any, cublas: Cublas, title: str) -> None:
        self._gpu, self._api, self._error, self.cublas, self._title = gpu, api, error, cublas, title
        self._threads = ThreadPoolExecutor(_THREADS, "plait-cusolver")
        self._idle: list[Solver] = []

    def side_by_side(self, place: Place, work: Callable[[Solver, Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Does the tasks after what `place` has queued, and waits for them. Each allocates on its solver's stream."""
        if tasks:
            place.wait()
        return [*(self._threads.map if len(tasks) > 1 else map)(partial(self._do, work), tasks)]

    def _do(self, work: Callable[[Solver, Task], Result], task: Task) -> Result:
        try:
            solver = self._take_solver()
            with self._gpu.allocating(solver.stream, "a factorisation"):
                try:
                    return work(solver, task)
                finally:
                    solver.finish()
                    self._idle.append(solver)
        except self._error as error:
            kind = OutOfMemoryError if "ALLOC_FAILED" in str(error) else DeviceError
            raise kind(f"{self._title} reports {error}") from None

    def _take_solver(self) -> Solver:
        try:
            return self._idle.pop()
        except IndexError:
            with self._gpu.made_current(), self._gpu.beside_captures():
                return Solver(self._gpu, self._api)


@cache
def open_library(gpu: Gpu) -> Library | str:
    """Gives cuSOLVER for this GPU, or the reason why there is none."""
    if isinstance(cublas := open_cublas(gpu, np.dtype(float)), str):
        return cublas
    try:
        common, loaded = nvmath_bindings("cusolver", gpu.architecture, lambda api: api.get_property(0))
        api = importlib.import_module("nvmath.bindings.cusolverDn")
    except (PlaitError, ImportError) as error:
        return str(error)
    return Library(gpu, api, common.cuSOLVERError, cublas, f"cuSOLVER {loaded.version}")
