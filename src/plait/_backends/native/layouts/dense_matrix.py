"""A sparse matrix stored with its zeros, and its products by cuBLAS."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from plait._backends.shared.cublas import DEFAULT_ALGORITHM, PLAIN, TRANSPOSED, advised_scratch, open_cublas
from plait._core.kernel import Strides
from plait._errors import DeviceError
from plait._kernels import kernel
from plait._matrix.derived.csr import DerivedCsr
from plait._problems.dense_results import MultiplyProblem
from plait._problems.layouts import Shape, is_column_major
from plait._runtime.arrays import DType
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for, pack
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

Gemm: TypeAlias = Callable[[int, int, Any, int], None]  # of the addresses of X and Y, alpha and the stream

_LINE_BYTES = 128


def padded_terms(columns: int, dtype: DType) -> int:
    return blocks_for(columns * dtype.itemsize, _LINE_BYTES) * _LINE_BYTES // dtype.itemsize


class DenseMatrix:
    def __init__(self, gpu: Gpu, problem: MultiplyProblem, csr: DerivedCsr) -> None:
        """Call while `allocating`. The copy is of the result's type, and its rows are padded to `terms` elements."""
        (self._rows, columns), dtype = problem.shape, problem.layouts.y_dtype
        if isinstance(library := open_cublas(gpu, dtype), str):
            raise DeviceError(library)
        self._gpu, self._library, self._dtype = gpu, library, dtype
        self.terms = padded_terms(columns, dtype)
        self._elements = gpu.xp.zeros(self._rows * self.terms * dtype.itemsize, np.uint8)
        self._scratch = gpu.xp.empty(advised_scratch(gpu), np.uint8)
        self.nbytes = int(self._elements.nbytes + self._scratch.nbytes)
        self.source = [*csr.pattern.csr, csr.values, problem.conjugated, self._rows]  # `Matrix` of dense.cu
        self.source_types = csr.pattern.indices.dtype, csr.values.dtype
        name, blocks = kernel("fill_dense", *self.source_types, dtype), blocks_for(self._rows, BLOCK // WARP)
        self.fill = gpu.launcher(name, blocks, pack(gpu, [self.source, self.terms, self._elements]))
        self.fill(problem.place.stream)

    def gemm(self, x_shape: Shape, x: Strides, y: Strides, y_dtype: DType) -> Gemm:
        """Gives a function that queues Y = alpha A X, for operands with these strides."""
        library, (terms, width), dtype = self._library, x_shape, self._dtype
        code, scalars = LIBRARY_CODES[dtype.name], HostScalars(sum_dtype(dtype))
        of_a, of_x = (self._gpu.address(self._elements), code, self.terms), (code, max(x) // dtype.itemsize)
        of_y = LIBRARY_CODES[y_dtype.name], max(y) // y_dtype.itemsize, library.compute_type(scalars), DEFAULT_ALGORITHM
        scratch = self._gpu.address(self._scratch), self._scratch.nbytes
        # cuBLAS reads by columns, so it gives a row-major Y as the product of the transposes.
        for_x = PLAIN if is_column_major(y) == is_column_major(x) else TRANSPOSED
        before_x: tuple[int, ...] = for_x, PLAIN, width, self._rows, terms, scalars.alpha
        after_x: tuple[int, ...] = *of_x, *of_a
        if is_column_major(y):
            before_x, after_x = (TRANSPOSED, for_x, self._rows, width, terms, scalars.alpha, *of_a), of_x

        def multiply(x_address: int, y_address: int, alpha: Any) -> None:
            scalars.set(alpha, 0)
            library.api.gemm_ex(library.handle, *before_x, x_address, *after_x, scalars.beta, y_address, *of_y)

        def run(x_address: int, y_address: int, alpha: Any, stream: int) -> None:
            library.queue(stream, scratch, multiply, x_address, y_address, alpha)

        return run
