"""The products of two sparse matrices whose pattern is known beforehand: entrywise.cu and masked.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plait._runtime.launch import BLOCK, blocks_for, lanes_for
from plait._sparse.kernels import kernel
from plait._sparse.launches import bind_pair
from plait._sparse.sparse_result.problem import EntrywiseProblem, GpuKernel, MaskedProblem
from plait._sparse.sparse_result.values import with_common_indices

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu


class Entrywise(GpuKernel):
    description = "a thread an entry"

    def __init__(self, gpu: Gpu, problem: EntrywiseProblem) -> None:
        self.pattern = pattern = problem.pattern
        name = kernel("entrywise_product", problem.dtype, int(problem.has_b))
        self.run = bind_pair(gpu, name, blocks_for(pattern.nnz), problem.dtype, pattern.nnz)


class Masked(GpuKernel):
    def __init__(self, gpu: Gpu, problem: MaskedProblem) -> None:
        self.pattern = mask = problem.pattern
        self._operands = u, w = problem.a, problem.b
        if u.indices.dtype != w.indices.dtype:
            with problem.place.working("widening a matrix's indices"):
                self._operands = u, w = with_common_indices(problem)
                problem.place.wait()
        lanes = lanes_for(max(min(u.mean_row, w.mean_row) / 4, min(u.longest_row, w.longest_row) / 256))
        name = kernel("masked_product", mask.indices.dtype, u.indices.dtype, problem.dtype)
        arguments = mask.csr, u.csr, w.csr, mask.shape[0], mask.nnz, lanes
        self.run = bind_pair(gpu, name, blocks_for(mask.nnz, BLOCK // lanes), problem.dtype, *arguments)
        self.description = f"{lanes} threads an entry, which search one row for the other's columns"
