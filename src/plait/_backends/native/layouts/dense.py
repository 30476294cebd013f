"""The product on a dense copy of the matrix: cuBLAS multiplies, and dense.cu mends what its zeros have spoilt.

As a rule cuBLAS reads X and writes Y. Where it cannot, or not at full speed, it works between two buffers. A short
product always does: a graph then has its fixed addresses, and saves the host most of the time of queueing it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from plait._backends.native.layouts.dense_matrix import DenseMatrix, padded_terms
from plait._backends.native.layouts.padded_rows import PaddedRows
from plait._backends.shared.cublas import advised_scratch
from plait._backends.shared.matrices.launches import VectorsLaunch, bind
from plait._core.kernel import Strides
from plait._errors import DeviceError
from plait._kernels import kernel
from plait._problems.dense_results import CsrKernel, MultiplyProblem
from plait._problems.layouts import LONGEST_STRIDE
from plait._runtime.arrays import ALIGNMENT, Array, DType
from plait._runtime.cuda.launch import blocks_for
from plait._runtime.numbers.halves import is_half
from plait._runtime.numbers.scalars import Factor, are_plain
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu
    from plait._runtime.cuda.graphs import Graph

_QUEUEING_SECONDS = 3.5e-5  # of a plan's call without a graph
_LAUNCHES_SECONDS = 8e-6  # of the three or four kernels, apart from their work
_GRAPHS = 4  # a loop's operands tend to take turns among a few addresses, and aiming a graph anew takes 10 us
_FEWEST_COLUMNS = 32  # that cuBLAS's tiles compute


def seconds(gpu: Gpu, problem: MultiplyProblem) -> float:
    """Estimates the GPU's time for a product between the buffers."""
    (rows, terms), (_, dtype, width, *_) = problem.shape, problem.layouts
    computing = rows * terms * blocks_for(width, _FEWEST_COLUMNS) * _FEWEST_COLUMNS / gpu.products_a_second(dtype)
    reading = rows * terms * dtype.itemsize / gpu.bytes_a_second
    buffered = (terms * dtype.itemsize + rows * sum_dtype(dtype).itemsize) * width
    return _LAUNCHES_SECONDS + max(computing, reading) + 2 * buffered / gpu.bytes_a_second


def nbytes(gpu: Gpu, problem: MultiplyProblem) -> int:
    """Bounds the memory of the copy, the two buffers and cuBLAS's workspace."""
    (rows, columns), (_, dtype, width, *_) = problem.shape, problem.layouts
    terms, width = padded_terms(columns, dtype), width + ALIGNMENT // dtype.itemsize
    return terms * (rows + width) * dtype.itemsize + rows * width * sum_dtype(dtype).itemsize + advised_scratch(gpu)


class DenseCopy(CsrKernel):
    exclusive = True  # the buffers, and cuBLAS's workspace

    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        (rows, columns), (_, dtype, width, *_) = problem.shape, problem.layouts
        self.csr, self._direct_strides = problem.csr(), _direct_strides(problem)
        replays = problem.may_capture and (not self._direct_strides or seconds(gpu, problem) < _QUEUEING_SECONDS)
        runs = blocks_for(width * dtype.itemsize, ALIGNMENT)
        with problem.place.allocating("making a dense copy of a matrix") as xp:
            self._matrix = matrix = DenseMatrix(gpu, problem, self.csr)
            self._x = PaddedRows(gpu, problem, runs * ALIGNMENT, matrix.terms - columns)
            self._sums = xp.empty((rows, runs * ALIGNMENT // dtype.itemsize), sum_dtype(dtype))
            between = partial(_BetweenBuffers, gpu, problem, matrix, self._x, self._sums, replays)
            # Sums that are not scaled afterwards can be rounded at once, which halves their bytes.
            self._scaled = between(sum_dtype(dtype))
            self._unscaled = between(dtype) if is_half(dtype) else self._scaled
            problem.place.wait()
        if replays:
            self._direct_strides = None  # so that a user's capture gets the same bits
        if self._direct_strides:
            self._gemm = matrix.gemm(problem.x_shape, *self._direct_strides, dtype)
            name, span = (
                kernel("mend_dense", *matrix.source_types, dtype),
                blocks_for(2 * rows * width, gpu.resident_threads),
            )
            self._mend = bind(gpu, name, blocks_for(blocks_for(rows, span) * width), matrix.source, width, span)
        self.description = "a dense copy, multiplied by cuBLAS" + " in a graph" * bool(self._scaled.graphs)

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + sum(each.nbytes for each in (self._matrix, self._x, self._sums))

    def refresh(self, stream: int) -> None:
        self.csr.refresh(stream)
        self._matrix.fill(stream)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        (x, y), is_plain = addresses, are_plain(alpha, beta)
        if (*strides,) == self._direct_strides and is_plain and not beta and not (x | y) % ALIGNMENT:
            self._gemm(x, y, alpha, stream)
            self._mend(addresses, strides, alpha, beta, stream)
        else:
            between = self._unscaled if is_plain and alpha == 1 and not beta else self._scaled
            between.run(addresses, strides, alpha, beta, stream)


class _BetweenBuffers:
    """This copies X, multiplies the copy into `sums`, read as `dtype`, and finishes Y from those."""

    def __init__(
        self,
        gpu: Gpu,
        problem: MultiplyProblem,
        a: DenseMatrix,
        x: PaddedRows,
        sums: Array,
        replays: bool,
        dtype: DType,
    ) -> None:
        """Call while `allocating`."""
        (rows, padded_width), (x_dtype, y_dtype, width, *_) = sums.shape, problem.layouts
        self._gpu, self._x, self._pad = gpu, x, x.filling(width)
        gemm = a.gemm((a.terms, padded_width), x.strides, (padded_width * dtype.itemsize, dtype.itemsize), dtype)
        self._multiply = partial(gemm, x.address, gpu.address(sums), 1)
        name, runs = kernel("finish_dense", *a.source_types, x_dtype, y_dtype, dtype), x.strides[0] // ALIGNMENT
        self._finish = VectorsLaunch(gpu, name, blocks_for(rows * runs), a.source, width, runs, sums)
        self.graphs: dict[object, Graph] = {}  # by the operands that each is aimed at, from the oldest
        if replays:
            with suppress(DeviceError):  # a library that cannot be captured may still run
                self.graphs = {object(): self._make_graph() for _ in range(_GRAPHS)}

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        if self.graphs and not (stream and self._gpu.is_capturing(stream)):
            key = (*addresses, *strides, alpha, beta) if are_plain(alpha, beta) else object()
            (self.graphs.get(key) or self._aim_oldest_graph(key, addresses, strides, alpha, beta)).launch(stream)
        else:
            self._pad.run((addresses[0], self._x.address), (strides[0], self._x.strides), 1.0, 0.0, stream)
            self._multiply(stream)
            self._finish.run(addresses, strides, alpha, beta, stream)

    def _make_graph(self) -> Graph:
        from plait._runtime.cuda.graphs import Graph

        graph = Graph(self._gpu)
        graph.add_nodes([self._pad.node], [])
        graph.add_captured(self._multiply, [0])
        graph.add_nodes([self._finish.node], [1])
        graph.finish()
        return graph

    def _aim_oldest_graph(
        self, key: object, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor
    ) -> Graph:
        graph = self.graphs.pop(next(iter(self.graphs)))  # if this is interrupted, the others still serve
        self._pad.aim((addresses[0], self._x.address), (strides[0], self._x.strides), 1.0, 0.0)
        self._finish.aim(addresses, strides, alpha, beta)
        graph.update(0, [self._pad.node])
        graph.update(2, [self._finish.node])
        self.graphs[key] = graph
        return graph


def _direct_strides(problem: MultiplyProblem) -> tuple[Strides, Strides] | None:
    """Gives the planned strides of X and Y, if cuBLAS should work on those themselves."""
    x_dtype, dtype, _, x, y = problem.layouts
    # Its complex alpha would multiply an infinite sum by its zero imaginary part.
    if not x or not y or x_dtype != dtype or dtype.kind == "c" or max(*x, *y) >= LONGEST_STRIDE:
        return None
    # Its fast kernels need all three matrices aligned throughout.
    return None if (max(x) | max(y) | problem.shape[1] * dtype.itemsize) % ALIGNMENT else (x, y)
