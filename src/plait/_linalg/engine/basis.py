"""A basis of a Krylov space, for GMRES and Lanczos.

A step takes w = A u, for the newest vector u, subtracts its projection on the basis U, and stores what is left. It
reads U twice, and is as stable as modified Gram-Schmidt: the vectors are only nearly orthogonal, and not of unit
length, but the first reading also finds a column of their Gram matrix R.H @ R. So Q = U @ inverse(R) is orthonormal to
rounding, without ever being made. A step records A U = U B, whose left null vector gives GMRES's residual.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs

from plait._linalg.engine.machine import Machine
from plait._linalg.engine.operator import Ranks
from plait._linalg.engine.recording import Status
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import WARP, blocks_for
from plait._runtime.places import Place

# The table's first row has these. Its second has the null vector, and six more are the GPU's.
_LAST, _TOLERANCE, _SQUARES, _FIELDS = 0, 1, 2, 4
_ROWS_BEFORE_MATRICES = 8


class Basis(ABC):
    """The host's copy of the table is current between calls of `grow`. Use it while `allocating` at `place`."""

    def __init__(self, place: Place, ranks: Ranks, length: int, steps: int, dtype: DType) -> None:
        self.place, self._ranks, self.length, self.dtype = place, ranks, length, dtype
        self.width = width = max(steps + 2, _FIELDS)
        stride = blocks_for(length, WARP) * WARP if place.gpu else length
        place.require_memory(width * (length * dtype.itemsize + 48 * width), f"a basis of {steps + 1} vectors")
        self._padded = place.xp.empty((steps + 1, stride), dtype)
        self.vectors, self.newest = self._padded[:, :length], place.xp.empty(length, dtype)
        self._table = np.zeros((_ROWS_BEFORE_MATRICES + 3 * width, width), np.promote_types(dtype, np.float64))
        self._header, self._null = self._table[0].real, self._table[1]
        # Each is stored by columns.
        self.r, self.b, self.inverse = (each.T for each in self._table[_ROWS_BEFORE_MATRICES:].reshape(3, width, width))
        self._smallest = 32 * float(np.finfo(dtype).eps)  # of a new direction, beside the w that it came from
        self.is_invariant = False

    @property
    def nbytes(self) -> int:
        return int(self._padded.nbytes + self.newest.nbytes)

    @property
    def last(self) -> int:
        """Gives the number of the newest vector."""
        return int(self._header[_LAST])

    def begin(self, kept: int = 0, relation: Array | None = None, tolerance: float | None = None) -> None:
        """Starts from `kept` orthonormal vectors and `newest`. `relation` is the corner of B that ends at their row.

        With a `tolerance`, the steps stop once GMRES's residual is that share of the first vector.
        """
        self._table[...] = 0
        self._header[_LAST] = kept
        np.fill_diagonal(self.r[:kept], 1)
        np.fill_diagonal(self.inverse[:kept], 1)
        if relation is not None:
            first = kept - relation.shape[1]
            self.b[first : kept + 1, first:kept] = relation
        if tolerance is not None:
            self._header[_TOLERANCE], self._null[0] = tolerance, 1
        self.vectors[kept] = self.newest
        self._send_table()

    def grow(self, machine: Machine, steps: int, section: str = "step") -> tuple[Status, list[float]]:
        """Runs a section that extends this basis. Gives the last status, and GMRES's residual before each step."""
        statuses, residuals = zip(*machine.iterate(section, steps), strict=True)
        self._fetch_table()
        self.is_invariant, j = statuses[-1] is Status.CONVERGED, self.last
        if statuses[-1] is Status.PAUSED:  # the newest vector counts as orthogonal, until the next step knows better
            self.r[j, j] = height = self.norm_of_newest()
            self.inverse[j, j], self.is_invariant = 1 / height if height else 0, height <= self._smallest
        return statuses[-1], [*chain.from_iterable(residuals)]

    def norm_of_newest(self) -> float:
        with self._ranks.batch():
            return math.sqrt(self._ranks.total(self._square_of_newest()))

    def hessenberg(self, first: int = 0) -> Array:
        """Gives the H of A Q = Q H, from the vector `first` on. It has one more row than columns."""
        size = self.last
        product = self.r[: size + 1, : size + 1] @ self.b[: size + 1, :size] @ self.inverse[:size, :size]
        return product[first:, first:]

    def combine(self, factors: Array, out: Array) -> None:
        """Makes each row of `out` a combination of Q's first vectors, by a column of `factors`."""
        count = len(factors)
        self._combine(np.ascontiguousarray((self.inverse[:count, :count] @ factors).T, self._table.dtype), out)

    def _send_table(self) -> None:  # noqa: B027
        pass

    def _fetch_table(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _square_of_newest(self) -> float: ...

    @abstractmethod
    def _combine(self, factors: Array, out: Array) -> None: ...

    def queues(self, w: Array, control: int, residuals: int) -> list[Callable[[Any], object]]:
        """Gives the launches of a step on a GPU, for those addresses in a machine's state."""
        raise NotImplementedError


class HostBasis(Basis):
    def __init__(self, place: Place, ranks: Ranks, length: int, steps: int, dtype: DType) -> None:
        super().__init__(place, ranks, length, steps, dtype)
        self._gemv, self._gemm, self._norm = get_blas_funcs(["gemv", "gemm", "nrm2"], dtype=dtype)

    def extend(self, w: Array, residuals: list[float]) -> Status:
        """Does a step. One that ends in convergence adds no vector and no residual."""
        j = self.last
        vectors, inverse, sums = self.vectors[: j + 1].T, self.inverse[:j, :j], np.zeros(2 * j + 3, self._table.dtype)
        if self.length:
            sums[: j + 1] = self._gemv(1, vectors, self.newest, trans=2)
            sums[j + 1 : -1], sums[-1] = self._gemv(1, vectors, w, trans=2), np.float64(self._norm(w)) ** 2
        sums = self._ranks.total(sums)
        gram, with_w, whole, size = sums[:j], sums[j + 1 : -1], float(sums[j].real), math.sqrt(abs(sums[-1].real))

        self.r[:j, j] = above = (gram.conj() @ inverse).conj()
        left = whole - float(np.vdot(above, above).real)
        self.r[j, j] = height = math.sqrt(left) if left > 0 else 0.0
        self.inverse[j, j] = reciprocal = 1 / height if height else 0.0
        self.inverse[:j, j] = inverse @ above * -reciprocal
        inverse, null = self.inverse[: j + 1, : j + 1], self._null[: j + 1]
        squares = self._header[_SQUARES] + abs(null @ inverse[:, j]) ** 2
        is_invariant = height <= self._smallest or left < whole / 4
        residual = 0.0 if is_invariant else float(1 / np.sqrt(squares))
        if not math.isfinite(whole + size):
            return Status.NOT_FINITE
        if residual <= self._header[_TOLERANCE]:
            return Status.CONVERGED

        self.b[: j + 1, j] = factors = inverse @ (with_w.conj() @ inverse).conj()
        scale = 1 / size if size else 0.0
        self.b[j + 1, j], self._null[j + 1] = size, null @ factors * -scale
        self._header[_LAST], self._header[_SQUARES] = j + 1, squares
        if self.length:
            self._gemv(-1, vectors, factors.astype(self.dtype), 1, w, overwrite_y=True)
            self.vectors[j + 1] = np.multiply(w, scale, out=self.newest)
        residuals.append(residual)
        return Status.RUNNING

    def _square_of_newest(self) -> float:
        length = float(self._norm(self.newest)) if self.length else 0.0
        return length * length

    def _combine(self, factors: Array, out: Array) -> None:
        if not self.length:
            return
        vectors, factors = self.vectors[: factors.shape[1]].T, factors.astype(self.dtype)
        if len(factors) == 1:
            self._gemv(1, vectors, factors[0], 0, out[0], overwrite_y=True)
        else:
            self._gemm(1, vectors, factors.T, 0, out.T, overwrite_c=True)
