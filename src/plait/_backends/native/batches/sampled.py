"""The kernels that give a value for each entry (batches/sampled.cu)."""

from __future__ import annotations

from typing import Any

from plait._backends.native.batches.stacks import OnStacks, Stack, longest_run
from plait._kernels import kernel
from plait._runtime.cuda.launch import BLOCK, blocks_for, lanes_for, launch

_AT_ONCE = 4  # as in sampled.cu
_MEMBERS_A_STRIPE = 32  # more are left to other blocks, so that a small pattern fills the GPU


class _ByEntries(OnStacks):
    description = "equal shares of the entries"

    def _by_entries(self, function: str, run: list[int], lanes: int, batch: list[int], stream: int, *rest: Any) -> None:
        problem, pattern = self.problem, self.problem.pattern
        # Members that lie side by side in memory are best served by neighbouring threads.
        together = min(lanes_for(batch[0]), BLOCK // lanes)
        blocks, bits = blocks_for(pattern.nnz), (together.bit_length() - 1, lanes.bit_length() - 1)
        entries = [pattern.indptr, pattern.indices, pattern.shape[0], pattern.nnz, blocks, _MEMBERS_A_STRIPE, *bits]
        name = kernel(function, pattern.indices.dtype, *problem.dtypes, *run)
        launch(problem.gpu, name, blocks * blocks_for(batch[0], _MEMBERS_A_STRIPE), stream, entries, batch, *rest)


class SampledProduct(_ByEntries):
    function, first_dense = "batch_sampled_product", 0

    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        depth, dtypes, (*inputs, result) = self.problem.width, self.problem.dtypes, stacks
        run = longest_run(depth, dtypes[-2], *[*zip(inputs, dtypes, strict=False)][self.first_dense :])
        lanes = lanes_for(depth / run, _AT_ONCE)
        self._by_entries(self.function, [run], lanes, batch, stream, depth, *inputs, result + scalars)


class ChosenSampled(SampledProduct):
    function, first_dense = "chosen_sampled_product", 1


class SampledAdd(_ByEntries):
    def _launch(self, batch: list[int], stacks: list[Stack], scalars: list[Any], scratch: int, stream: int) -> None:
        self._by_entries("sampled_add", [], 1, batch, stream, *stacks)
