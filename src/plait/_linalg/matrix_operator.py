"""A sparse matrix as an operator: the same products and solves that single calls get, or a part of a pass."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from plait._core.options import DEFAULTS
from plait._execution.dense_results.call import DenseResultCall
from plait._execution.dense_results.gpu_product import GpuProduct
from plait._execution.dense_results.operation import DenseResultOperation
from plait._execution.dense_results.product import Product
from plait._linalg.engine.operator import Apply, Operator
from plait._linalg.engine.recording import Vector
from plait._matrix.matrix import SparseMatrix, wrap
from plait._ops.multiply import MULTIPLY
from plait._runtime.arrays import NUMPY, Array, Dense, DType
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

# A pass gives each row one thread, which suits only short rows in the cache.
_LONGEST_GATHERED_ROW, _SHARE_OF_THE_CACHE = 32, 0.5


def snapshot(a: SparseMatrix, device: int) -> SparseMatrix:
    """Gives a plain matrix with the values that `a` has now, which no one else changes. It has no halves."""
    view, dtype = a._view, sum_dtype(a.dtype)
    return wrap(view.materialize(dtype) if device == view.storage.device else view.copy_to(Place.on(device), dtype))


class MatrixOperator(Operator):
    device: int

    def __init__(
        self, a: SparseMatrix, device: int, deterministic: bool, operation: DenseResultOperation = MULTIPLY
    ) -> None:
        self.matrix, self.shape, self.dtype, self.device = a, a.shape, sum_dtype(a.dtype), device
        self._operation, self._options = operation, DEFAULTS._replace(deterministic=deterministic)
        self._claims, self._version, self._is_gathered = a._claims(), -1, False
        self._use(a)
        self.refresh()

    def _use(self, read: SparseMatrix) -> None:
        self._read, self.storages = read, [read._view.storage]
        self._calls: dict[DType, DenseResultCall] = {}
        self._planned: dict[DType, Product] = {}

    def refresh(self) -> None:
        storage = self.matrix._view.storage
        is_elsewhere = storage.device != self.device
        if storage.changes_externally or (is_elsewhere and self._version != storage.version):
            self._version = storage.version
            self._use(snapshot(self.matrix, self.device))

    def adjoint(self) -> Operator:
        return MatrixOperator(self.matrix.H, self.device, self._options.deterministic, self._operation)

    def record(self, x: Vector, y: Vector) -> None:
        if not self._suits_a_pass():
            return super().record(x, y)
        self._is_gathered = self.fits_a_graph = True
        x.recording.gather(self, [each.dtype for each in self.arrays()], x, y)

    def _suits_a_pass(self) -> bool:
        view = self._read._view
        storage, pattern = view.storage, view.storage.pattern
        if not storage.gpu or self._operation is not MULTIPLY or not view.is_plain or view.dtype != self.dtype:
            return False
        is_small = storage.nbytes <= _SHARE_OF_THE_CACHE * storage.gpu.cache_bytes and pattern.indices.dtype == np.int32
        return is_small and pattern.longest_row <= _LONGEST_GATHERED_ROW

    def arrays(self) -> list[Array]:
        storage = self.storages[0]
        return [*storage.pattern.csr, storage.values]

    @contextmanager
    def ready(self, place: Place, dtype: DType, calls: int) -> Iterator[tuple[Apply, Hashable]]:
        storage, gpu = self.storages[0], place.gpu
        if gpu and self._is_gathered:
            with storage.reading(place, "a solver's product"):
                yield self.apply, tuple(map(gpu.address, self.arrays()))
            return
        product, alpha = self._product(place, dtype, calls), self._operation.with_scale(1.0, self._read._view.scale)
        if not gpu:
            product.catch_up(0)
            run = product.kernel.run
            yield lambda x, y, stream: run((x,), y, alpha, 0.0), None
            return
        assert isinstance(product, GpuProduct)
        self.fits_a_graph, strides = product.choice.backend == "native", ((dtype.itemsize, 0),) * 2
        with product.lent(place.stream) as kernel:

            def apply(x: Array, y: Array, stream: Any) -> None:
                if len(y):
                    kernel.run((gpu.address(x), gpu.address(y)), strides, alpha, 0.0, stream)

            yield apply, (kernel, storage.version, alpha)

    def _product(self, place: Place, dtype: DType, calls: int) -> Product:
        if not (call := self._calls.get(dtype)):
            x = Dense(NUMPY, None, self.shape[1:], dtype, self.device)
            call = self._calls[dtype] = DenseResultCall(self._operation, (self._read, x), None, 1, 0, self._options)
        if not (place.gpu and self._options.deterministic and self._operation is MULTIPLY):
            return call.counted(place, calls)[0].current
        if dtype not in self._planned:  # such a history never moves on to a plan, since the past must not decide
            self._planned[dtype] = call.product(place, call.layouts(planned=False), self._options, planned=True)
        return self._planned[dtype]
