"""cuBLAS's products of column-major matrices. As in `library.py`, an array has a row for each column."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from plait._backends.shared.cublas import DEFAULT_ALGORITHM, Cublas, advised_scratch
from plait._errors import DeviceError
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars
from plait._runtime.places import Place

_PLAIN, _ADJOINT, _TRANSPOSED, _LOWER = 0, 2, 1, 0
_GRAM_ROUTINES = {"f": "ssyrk", "d": "dsyrk", "F": "cherk", "D": "zherk"}


class Products:
    def __init__(self, place: Place, cublas: Cublas, dtype: DType) -> None:
        assert place.gpu
        self._api, self._handle, self._address = cublas.api, cublas.handle, place.gpu.address
        self._gram, self._code = getattr(cublas.api, _GRAM_ROUTINES[dtype.char]), LIBRARY_CODES[dtype.name]
        self._adjoint = _ADJOINT if dtype.kind == "c" else _TRANSPOSED
        self._scalars, kinds = HostScalars(dtype), cublas.api.ComputeType
        self._compute = int(kinds.COMPUTE_64F if self._scalars.is_double else kinds.COMPUTE_32F)

    def multiply(self, a: Array, b: Array, out: Array, factor: float = 1, adjoint: bool = False) -> None:
        """Queues out = factor a b, or factor a^H b, for matrices or batches of them. `a` may have more than is used."""
        (columns, rows), terms, address, code = out.shape[-2:], b.shape[-1], self._address, self._code
        count = len(out) if out.ndim == 3 else 1
        self._scalars.set(factor, 0)
        self._api.gemm_strided_batched_ex(
            self._handle, self._adjoint if adjoint else _PLAIN, _PLAIN, rows, columns, terms, self._scalars.alpha,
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


@contextmanager
def products_on(place: Place, cublas: Cublas, dtype: DType) -> Iterator[Products]:
    """Takes the GPU's one handle for work on the stream of `place`."""
    assert place.gpu
    scratch = place.xp.empty(advised_scratch(place.gpu), np.uint8)
    with cublas.lock:
        try:
            cublas.api.set_stream(cublas.handle, place.stream)
            cublas.api.set_workspace(cublas.handle, place.gpu.address(scratch), scratch.size)
            yield Products(place, cublas, dtype)
        except cublas.api.cuBLASError as error:
            raise DeviceError(f"cuBLAS reports {error}") from None
