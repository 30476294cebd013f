"""A run of `plait bench`: which matrices, on which device, with progress."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from rich.console import Console
from rich.text import Text

from plait._bench.case import CASES
from plait._bench.contenders import Contender, baseline_name, everyone, plain_call
from plait._bench.matrices import SUITE
from plait._bench.measure import Result, measure
from plait._bench.workload import Unfit
from plait._errors import InvalidValueError, OutOfMemoryError
from plait._matrix.files import read_matrix
from plait._matrix.matrix import SparseMatrix, matrix
from plait._runtime.devices import CPU, device_name, resolve_device
from plait._runtime.numbers.sparse_types import matrix_dtype
from plait._runtime.places import Place

Found = TypeVar("Found")

_HOST_SIZE = 1 / 32
_GPU_BYTES_AT_SIZE_ONE = 12e9  # generating a matrix, and every contender's copy of it


class Matrices:
    """These are the user's files, or else generated matrices, each made only when its turn comes."""

    def __init__(
        self, files: Sequence[Path], device: str, dtype: str | None, size: float | None,
        generators: Mapping[str, Callable[[Any, float], SparseMatrix]], usual_size: float,
    ) -> None:  # fmt: skip
        self._place = place = Place.on(resolve_device(device, CPU))
        self._dtype = dtype and matrix_dtype(np.dtype(float), dtype)
        self.hardware, self.on_gpu = place.gpu.name if place.gpu else "the CPU", bool(place.gpu)
        if files and size:
            raise InvalidValueError("--size scales the generated matrices, so it cannot go with files")
        for file in files:  # a mistyped name should not wait for the files before it
            if not file.exists():
                read_matrix(file)
        size = size or self._default_size() * usual_size
        names, read = Counter(file.name for file in files), partial(read_matrix, device=device_name(place.device))
        self._makers: dict[str, Callable[[], SparseMatrix]] = {
            file.name if names[file.name] == 1 else str(file): partial(read, file, dtype=self._dtype) for file in files
        } or {name: partial(self._generate, generator, size) for name, generator in generators.items()}

    def _default_size(self) -> float:
        if not self._place.gpu:
            return _HOST_SIZE
        size = 1.0
        while size > _HOST_SIZE and size * _GPU_BYTES_AT_SIZE_ONE > self._place.gpu.free_bytes():
            size /= 2
        return size

    def _generate(self, generator: Callable[[Any, float], SparseMatrix], size: float) -> SparseMatrix:
        return matrix(generator(self._place.xp, size), dtype=self._dtype, copy=False)

    def measure_each(
        self, progress: Console, formula: str, measure: Callable[[str, SparseMatrix], list[Found]]
    ) -> list[Found]:
        gpu, results = self._place.gpu, []
        for number, (name, make) in enumerate(self._makers.items(), 1):
            progress.print(Text(f"[{number}/{len(self._makers)}] {name}"))
            try:
                with gpu.made_current() if gpu else nullcontext():
                    results += measure(name, make())
            except Unfit as reason:
                progress.print(Text(f"  left out: {reason}", style="yellow"))
            except MemoryError as error:
                raise OutOfMemoryError(f"not enough memory to time {name}: {error}") from None
        if not results:
            raise InvalidValueError(f"none of the matrices suits {formula}")
        return results


class Suite:
    def __init__(
        self,
        files: Sequence[Path],
        device: str,
        dtype: str | None = None,
        size: float | None = None,
        operation: str = "spmv",
        columns: int = 16,
    ) -> None:
        self._kind, self._columns = CASES[operation], columns
        self._matrices = Matrices(files, device, dtype, size, SUITE, self._kind.generated_size)
        self.hardware = self._matrices.hardware
        self.baseline = baseline_name(self._kind, on_gpu=self._matrices.on_gpu)
        self.plain_call = plain_call(self._kind).name
        self.work = f"{self._kind.formula} on {self.hardware}"

    def run(self, progress: Console, contenders: Sequence[Contender] = ()) -> list[Result]:
        kind, contenders = self._kind, contenders or everyone(self._kind, self._matrices.on_gpu)
        return self._matrices.measure_each(
            progress, kind.formula, lambda name, a: measure(kind(name, a, self._columns), contenders)
        )
