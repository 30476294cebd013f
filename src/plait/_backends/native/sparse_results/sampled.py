"""The sampled product of sampled.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from plait._backends.native.products.row_major import repays_a_copy
from plait._backends.native.products.runs import ByRun, longest_run, run_for
from plait._backends.shared.matrices.launches import bind
from plait._backends.shared.matrices.staging import Staging
from plait._core.kernel import Run, Strides
from plait._kernels import kernel
from plait._problems.layouts import DenseLayout
from plait._problems.sparse_results import SampledProblem, SparseGpuKernel
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import blocks_for, lanes_for
from plait._runtime.numbers.scalars import Factor

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_THREADS = 128  # as in sampled.cu
_MOST_LANES = 16
_ROUNDS = 4  # in a block, unless there is a reason for one
_LINE_BYTES = 128
_SHORT_ROW = 20


class Sampled(ByRun, SparseGpuKernel):
    description = "a group of threads an entry"

    def __init__(self, problem: SampledProblem) -> None:
        gpu = problem.gpu
        self.pattern = problem.pattern
        self._gpu, self._depth = gpu, problem.depth
        self._types = problem.u.dtype, problem.w.dtype, problem.dtype
        self._u, self._w = (_row_major_copy(problem, operand) for operand in (problem.u, problem.w))
        self.exclusive = bool(self._u or self._w)
        self._span = _entries_a_block(gpu, problem)
        self._shares = (
            _list_shares(problem, self._span) if problem.planned and problem.pattern.nnz > self._span else None
        )
        self._longest_run = longest_run(problem.depth, problem.u.dtype, problem.w.dtype)
        u, w = (
            copy.strides if copy else operand.layout for copy, operand in ((self._u, problem.u), (self._w, problem.w))
        )
        self._start_with(self._run_for(0, u, 0, w))

    @property
    def workspace_bytes(self) -> int:
        return sum(each.nbytes for each in (self._u, self._w, self._shares) if each is not None)

    def _run_for(self, u: int, u_strides: Strides | None, w: int, w_strides: Strides | None) -> int:
        run, (u_dtype, w_dtype, _) = self._longest_run, self._types
        return min(run_for(run, u_dtype, u, u_strides), run_for(run, w_dtype, w, w_strides))

    def _bind(self, run: int) -> Run:
        pattern, lanes = self.pattern, lanes_for(min(self._depth / run, _MOST_LANES))
        name = kernel("sampled_product", pattern.indices.dtype, *self._types, run, lanes)
        arguments = pattern.csr, pattern.shape[0], pattern.nnz, self._span, self._depth, self._shares
        blocks = blocks_for(pattern.nnz, self._span)
        return bind(self._gpu, name, blocks, *arguments, is_pair=True, threads=_THREADS)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        (u, w, out), (u_strides, w_strides, out_strides) = addresses, strides
        if self._u:
            u, u_strides = self._u.bring(u, u_strides, stream), self._u.strides
        if self._w:
            w, w_strides = self._w.bring(w, w_strides, stream), self._w.strides
        run = self._run_for(u, u_strides, w, w_strides)
        self._instance(run)((u, w, out), (u_strides, w_strides, out_strides), alpha, beta, stream)


def _entries_a_block(gpu: Gpu, problem: SampledProblem) -> int:
    pattern = problem.pattern
    # Short rows bring in many rows of U and W. If those are long too, the running blocks' would overflow the cache.
    fills_the_cache = problem.depth * problem.w.dtype.itemsize > _LINE_BYTES and pattern.mean_row < _SHORT_ROW
    return _THREADS * (1 if fills_the_cache or pattern.nnz < _ROUNDS * gpu.resident_threads else _ROUNDS)


def _list_shares(problem: SampledProblem, span: int) -> Array:
    """Gives `Share` of csr.cuh for each block."""
    pattern = problem.pattern
    with problem.place.allocating("preparing a sampled product") as xp:
        firsts = xp.arange(0, pattern.nnz, span, dtype=pattern.indices.dtype)
        if pattern.longest_row > span:  # so that the blocks in long rows sweep W together
            firsts = firsts[xp.argsort(pattern.indices[firsts])]
        ends = xp.minimum(firsts + span, pattern.nnz)
        rows = (xp.searchsorted(pattern.indptr[1:], entries, side="right") for entries in (firsts, ends - 1))
        shares = xp.stack([firsts, ends, *rows], axis=1).astype(pattern.indices.dtype)
        problem.place.wait()
    return shares


def _row_major_copy(problem: SampledProblem, operand: DenseLayout) -> Staging | None:
    if repays_a_copy(operand.shape, operand.layout, problem.pattern.nnz):
        return Staging(problem.place, operand.shape, operand.dtype, operand.dtype, None)
    return None
