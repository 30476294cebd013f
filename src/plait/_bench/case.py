"""One matrix to time, with its operands and the right answer."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._runtime.arrays import Array
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.places import Place
from plait._sparse.matrix import SparseMatrix


class Case:
    def __init__(self, name: str, matrix: SparseMatrix) -> None:
        self.name, self.matrix = name, matrix
        self.place = Place.on(resolve_device(matrix.device, CPU))
        self.on_host = matrix.to_scipy()
        rows, columns = matrix.shape
        parts = np.random.default_rng(0).uniform(-1, 1, (2, columns))
        self.x_on_host = (parts[0] + 1j * parts[1] if matrix.dtype.kind == "c" else parts[0]).astype(matrix.dtype)
        self.x = self.place.xp.asarray(self.x_on_host)
        arrays = self.on_host.indptr, self.on_host.indices, self.on_host.data
        self.csr_bytes = sum(array.nbytes for array in arrays) + (rows + columns) * matrix.dtype.itemsize

        precise_x = self.x_on_host.astype(np.result_type(matrix.dtype, np.float64))
        self._expected = self.on_host @ precise_x
        self._magnitude = abs(self.on_host) @ abs(precise_x)
        longest_row = np.diff(self.on_host.indptr).max(initial=0)
        self.tolerance = float(np.finfo(matrix.dtype).eps * (8 + 4 * np.sqrt(longest_row)))

    def poisoned_result(self) -> Array:
        """A vector for a result, in which any element that is never written shows."""
        return self.place.xp.full(self.matrix.shape[0], np.nan, self.matrix.dtype)

    def error(self, result: Any) -> float:
        """The largest error of an element, relative to the sum of its terms' sizes."""
        found = np.asarray(
            result.get() if hasattr(result, "get") else result.cpu() if hasattr(result, "cpu") else result
        )
        finite = np.isfinite(self._expected)
        if (np.isfinite(found) != finite).any():
            return float("inf")
        scale = np.maximum(self._magnitude[finite], np.finfo(found.dtype).tiny)
        return float((abs(found[finite] - self._expected[finite]) / scale).max(initial=0))
