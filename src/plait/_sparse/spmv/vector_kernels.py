"""Launches of the kernels whose first argument is `Vectors` (vectors.cuh): only that changes between calls."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from plait._runtime.arrays import Array, DType
from plait._runtime.launch import KernelName, blocks_for, pack
from plait._runtime.places import Place
from plait._sparse.dtypes import Scalar
from plait._sparse.kernels import kernel
from plait._sparse.spmv.problem import GpuKernel, Problem, Run
from plait._sparse.storage import Commit

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

VECTORS = struct.Struct("<4q4d")


def bind(gpu: Gpu, name: KernelName, blocks: int, *arguments: Any) -> Run:
    """The caller keeps the arrays among `arguments` alive."""
    packed = pack(gpu, [[0] * (VECTORS.size // 8), *arguments])
    launch, buffer, write = gpu.launcher(name, blocks, packed), packed.buffer, VECTORS.pack_into

    def run(x: int, x_stride: int, y: int, y_stride: int, alpha: Scalar, beta: Scalar, stream: int) -> None:
        write(buffer, 0, x, x_stride, y, y_stride, alpha.real, alpha.imag, beta.real, beta.imag)
        launch(stream)

    return run


def bind_scale(gpu: Gpu, dtype: DType, length: int) -> Run:
    """y = beta y"""
    return bind(gpu, kernel("scale_vector", dtype), blocks_for(length), length)


def bind_add(gpu: Gpu, x_dtype: DType, y_dtype: DType, length: int) -> Run:
    """y = alpha x + beta y"""
    return bind(gpu, kernel("add_vector", x_dtype, y_dtype), blocks_for(length), length)


class NoEntries(GpuKernel):
    description = "the matrix has no entries, so y is only scaled"

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.run = bind_scale(gpu, problem.y_dtype, problem.shape[0])

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return lambda: None
