"""The products of two sparse matrices whose pattern is known beforehand: entrywise.cu and masked.cu."""

from __future__ import annotations

from plait._backends.shared.matrices.launches import bind
from plait._backends.shared.matrices.values import with_common_indices
from plait._kernels import kernel
from plait._problems.sparse_results import EntrywiseProblem, MaskedProblem, SparseGpuKernel
from plait._runtime.cuda.launch import BLOCK, blocks_for, lanes_for


class Entrywise(SparseGpuKernel):
    description = "a thread an entry"

    def __init__(self, problem: EntrywiseProblem) -> None:
        gpu = problem.gpu
        self.pattern = pattern = problem.pattern
        name = kernel("entrywise_product", problem.dtype, int(problem.has_b))
        self.run = bind(gpu, name, blocks_for(pattern.nnz), pattern.nnz, is_pair=True)


class Masked(SparseGpuKernel):
    def __init__(self, problem: MaskedProblem) -> None:
        gpu = problem.gpu
        self.pattern = mask = problem.pattern
        self._operands = u, w = problem.a, problem.b
        if u.indices.dtype != w.indices.dtype:
            with problem.place.allocating("widening a matrix's indices"):
                self._operands = u, w = with_common_indices(problem)
                problem.place.wait()
        lanes = lanes_for(max(min(u.mean_row, w.mean_row) / 4, min(u.longest_row, w.longest_row) / 256))
        name = kernel("masked_product", mask.indices.dtype, u.indices.dtype, problem.dtype)
        arguments = mask.csr, u.csr, w.csr, mask.shape[0], mask.nnz, lanes
        self.run = bind(gpu, name, blocks_for(mask.nnz, BLOCK // lanes), *arguments, is_pair=True)
        self.description = f"{lanes} threads an entry, which search one row for the other's columns"
