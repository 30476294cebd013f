"""The kernels that reduce over each row (row_teams.cuh): products, and the softmax."""

from __future__ import annotations

from typing import Any

from plait._backends.native.batches.stacks import OnStacks, Stack, longest_run
from plait._kernels import kernel
from plait._problems.batches import BatchProblem
from plait._runtime.cuda.launch import WARP, KernelName, blocks_for, lanes_for, pack
from plait._runtime.numbers.sparse_types import sum_dtype

_THREADS = 128
_SHORTEST_PIECE_BITS = 7
_BLOCKS_A_STRIPE, _IS_SECOND_LAUNCH = 10, 11  # among the fields of `Rows`
_VARIANTS = {"sum": 0, "sum, conjugated": 1, "mean": 2, "mean, conjugated": 3, "max": 0, "min": 4}  # as in product.cu


class _ByRows(OnStacks):
    description = "a team of threads for each short row, and a warp for each piece of a long one"
    sums_a_column = 1  # that a piece leaves
    entries_a_group, full_team = 14, 8  # beyond that, summing across the groups costs more than their loads gain

    def __init__(self, problem: BatchProblem) -> None:
        self.problem, pattern = problem, problem.pattern
        # The pieces' sums must not outweigh the values, however wide X is.
        self._piece_bits = bits = max(_SHORTEST_PIECE_BITS, problem.width.bit_length() - 2)
        self._pieces = blocks_for(pattern.nnz, 1 << bits) if pattern.longest_row > 1 << bits else 0
        if self._pieces:
            sums = self._pieces * problem.members * problem.width * self.sums_a_column
            self.scratch_bytes = sums * sum_dtype(problem.dtypes[-1]).itemsize

    def _by_rows(self, name: KernelName, columns: int, stream: int, *arguments: Any) -> None:
        gpu, pattern = self.problem.gpu, self.problem.pattern
        rows, entries, lanes = pattern.shape[0], pattern.nnz, lanes_for(columns)
        work, stripes = lanes * entries / rows, blocks_for(columns, lanes)
        to_fill_the_gpu = min(gpu.resident_threads / (rows * stripes), work / 4)
        team = lanes_for(max(min(work / self.entries_a_group, self.full_team), to_fill_the_gpu), lanes)
        piece_blocks = blocks_for(self._pieces, _THREADS // WARP)
        blocks = piece_blocks + blocks_for(rows, _THREADS // team)
        fields = [pattern.indptr, pattern.indices, self.problem.order, rows, entries, columns, self._piece_bits]
        fields += lanes.bit_length() - 1, team.bit_length() - 1, piece_blocks, blocks, 0
        packed = pack(gpu, [fields, *arguments])
        gpu.launcher(name, blocks * stripes, packed, threads=_THREADS)(stream)
        if piece_blocks:
            packed.buffer[_BLOCKS_A_STRIPE], packed.buffer[_IS_SECOND_LAUNCH] = piece_blocks, 1
            gpu.launcher(name, piece_blocks * stripes, packed, threads=_THREADS)(stream)


class Product(_ByRows):
    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        problem, (values, x, y) = self.problem, stacks
        run = longest_run(problem.width, problem.dtypes[2], (x, problem.dtypes[1]))
        is_extreme, runs = problem.variant in ("max", "min"), problem.width // run
        name = kernel("batch_product", problem.pattern.indices.dtype, *problem.dtypes, run, int(is_extreme))
        arguments = batch, runs, scratch, _VARIANTS[problem.variant], values, x, y + scalars
        self._by_rows(name, batch[0] * runs, stream, *arguments)


class ChosenProduct(_ByRows):
    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        problem, dtypes = self.problem, self.problem.dtypes
        run = longest_run(problem.width, dtypes[-1], *((stacks[at], dtypes[at]) for at in (1, 2, 4)))
        name = kernel("chosen_product", problem.pattern.indices.dtype, *dtypes, run, int(bool(problem.variant)))
        runs = problem.width // run
        self._by_rows(name, batch[0] * runs, stream, batch, runs, scratch, *stacks[:-1], stacks[-1] + scalars)


class Softmax(_ByRows):
    sums_a_column, entries_a_group, full_team = 2, 6, WARP

    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        name = kernel("softmax", self.problem.pattern.indices.dtype, self.problem.dtypes[0])
        self._by_rows(name, batch[0], stream, batch, scratch, *stacks)


class SoftmaxGradient(Softmax):
    sums_a_column = 1

    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        name = kernel("softmax_gradient", self.problem.pattern.indices.dtype, *self.problem.dtypes)
        self._by_rows(name, batch[0], stream, batch, scratch, *stacks)
