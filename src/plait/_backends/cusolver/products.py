"""cuBLAS's products of column-major matrices. As in `library.py`, an array has a row for each column."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from plait._backends.shared.cublas import ADJOINT, DEFAULT_ALGORITHM, PLAIN, TRANSPOSED, Cublas, advised_scratch
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars
from plait._runtime.places import Place

_LOWER = 0
_GRAM_ROUTINES = {"f": "ssyrk", "d": "dsyrk", "F": "cherk", "D": "zherk"}


class Products:
    def __init__(self, place: Place, cublas: Cublas, dtype: DType) -> None:
        assert place.gpu
        self._api, self._handle, self._address = cublas.api, cublas.handle, place.gpu.address
        self._gram, self._code = getattr(cublas.api, _GRAM_ROUTINES[dtype.char]), LIBRARY_CODES[dtype.name]
        self._adjoint = ADJOINT if dtype.kind == "c" else TRANSPOSED
        self._scalars = HostScalars(dtype)
        self._compute = cublas.compute_type(self._scalars)

    def multiply(self, a: Array, b: Array, out: Array, factor: float = 1, adjoint: bool = False) -> None:
        """Queues out = factor a b, or factor a^H b, for matrices or batches of them. `a` may have more than is used."""
        (columns, rows), terms, address, code = out.shape[-2:], b.shape[-1], self._address, self._code
        count = len(out) if out.ndim == 3 else 1
        self._scalars.set(factor, 0)
        self._api.gemm_strided_batched_ex(
            self._handle, self._adjoint if adjoint else PLAIN, PLAIN, rows, columns, terms, self._scalars.alpha,
            address(a), code, a.shape[-1], a.size // count, address(b), code, terms, b.size // count,
            self._scalars.beta, address(out), code, rows, rows * columns, count, self._compute, DEFAULT_ALGORITHM,
        )  # fmt: skip

    def lower_gram(self, a: Array, out: Array, factor: float) -> None:
        """Queues the lower triangle of out = factor a^H a, which is half the work."""
        (columns, rows), address = a.shape, self._address
        self._scalars.set(factor, 0)
        self._gram(
            self._handle, _LOWER, self._adjoint, columns, rows, self._scalars.alpha, address(a), rows,
            self._scalars.beta, address(out), columns,
        )  # fmt: skip


def queue_products(place: Place, cublas: Cublas, dtype: DType, work: Callable[[Products], None]) -> None:
    """Takes the GPU's one handle for work on the stream of `place`."""
    assert place.gpu
    scratch = place.xp.empty(advised_scratch(place.gpu), np.uint8)
    cublas.queue(place.stream, (place.gpu.address(scratch), scratch.size), work, Products(place, cublas, dtype))
