"""The product with several columns (csr_columns.cu)."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from plait._backends.native.products.bundles import Bundles
from plait._backends.native.products.row_pieces import RowPieces
from plait._backends.native.products.runs import InRuns, longest_run, run_for
from plait._backends.native.products.scratch import Scratch
from plait._backends.shared.matrices.launches import bind
from plait._core.kernel import Run
from plait._kernels import kernel
from plait._problems.dense_results import CsrKernel, MultiplyProblem
from plait._problems.layouts import is_column_major
from plait._runtime.cuda.launch import WARP, blocks_for, lanes_for
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

NARROW_LANES = 8  # for stripes of one cache line
_ENTRIES_A_GROUP = 14
_FULL_TEAM = 8  # beyond it, summing across the groups costs more than their loads gain
# Where no row is beyond the first, there are no pieces, so a first call allocates nothing.
_HARMLESS_ROW, _LONGEST_WHOLE_ROW = 128, 256
_PIECE_BYTES = 2**15  # of X, so that the pieces that run at one time find it in the cache


class CsrColumns(InRuns, CsrKernel):
    def __init__(self, gpu: Gpu, problem: MultiplyProblem, most_lanes: int = WARP, is_scattered: bool = False) -> None:
        self.csr = problem.csr()
        pattern, layouts = self.csr.pattern, problem.layouts
        self._gpu, self._layouts, self._conjugated, self._is_scattered = gpu, layouts, problem.conjugated, is_scattered
        # In a column-major X, it is the loads for neighbouring rows that coalesce.
        self._most_lanes = 4 if is_column_major(layouts.x_layout) else most_lanes
        longest = longest_run(layouts.width, layouts.x_dtype, layouts.y_dtype)
        expected = run_for(longest, layouts.x_dtype, 0, layouts.x_layout)
        stripe = min(self._lanes(expected) * expected, layouts.width)

        self._longest_row = min(max(int(2 * pattern.mean_row), WARP), _LONGEST_WHOLE_ROW)
        if pattern.longest_row <= _HARMLESS_ROW:
            self._longest_row = _HARMLESS_ROW
        # The sums of the pieces must not outweigh the matrix, however wide X is.
        fewest_entries = layouts.width * sum_dtype(layouts.y_dtype).itemsize // 8
        piece_entries = max(min(_PIECE_BYTES // (stripe * layouts.x_dtype.itemsize), 512), fewest_entries)
        cut = partial(RowPieces, problem.place, pattern, self._longest_row, piece_entries)
        self._pieces = pieces = pattern.derive(
            problem.place, ("pieces", piece_entries), cut, keep=problem.changes_externally
        )
        self._bundles = Bundles(problem.place, pattern, self._longest_row if problem.planned else 0)

        self.exclusive, self.is_refined = pieces.slots > 0, self._bundles.size > 1
        stripes = max(self._stripes(run) for run in (1, longest))
        columns = max(self._stripes(run) * self._lanes(run) * run for run in (1, longest))
        self._scratch = Scratch(problem, pieces.slots * columns, pieces.slots * stripes)
        self._expect(layouts, longest)
        unit = "a row" if self._bundles.size == 1 else f"for up to {self._bundles.size} rows with the same columns"
        self.description = (
            f"CSR in stripes of {stripe} columns, {self._team(self._lanes(expected))} threads {unit}, "
            f"and {pieces.count} pieces of long rows"
        )

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + sum(each.nbytes for each in (self._pieces, self._bundles, self._scratch))

    def _lanes(self, run: int) -> int:
        return lanes_for(min(self._layouts.width / run, self._most_lanes))

    def _stripes(self, run: int) -> int:
        return blocks_for(self._layouts.width, self._lanes(run) * run)

    def _team(self, lanes: int) -> int:
        mean_row = self.csr.pattern.mean_row
        to_fill_the_gpu = min(self._gpu.resident_threads / self._bundles.count, lanes * mean_row / 4)
        return lanes_for(max(min(lanes * mean_row / _ENTRIES_A_GROUP, _FULL_TEAM), to_fill_the_gpu), lanes)

    def _bind(self, run: int) -> Run:
        pattern, values, layouts = self.csr.pattern, self.csr.values, self._layouts
        lanes, pieces, bundles, scratch = self._lanes(run), self._pieces, self._bundles, self._scratch
        # Small blocks free their place sooner. Where most rows are in pieces, large ones share more of X.
        threads = 256 if pattern.mean_row > self._longest_row else 128
        team, piece_blocks = self._team(lanes), blocks_for(pieces.count, threads // WARP)
        blocks = piece_blocks + blocks_for(bundles.count, threads // team)
        types = pattern.indices.dtype, values.dtype, layouts.x_dtype, layouts.y_dtype
        # As a rule, resident threads hide the wait for X better than more loads in each, which take registers.
        waits_long = lanes < NARROW_LANES or bundles.size > 1 or (self._is_scattered and not pieces.count)
        shape = run, lanes, bundles.size, 4 if waits_long else 2, int(pieces.count > 0), threads
        ahead = self._gpu.resident_threads // team * bundles.size
        division = [layouts.width, bundles.count, team.bit_length() - 1, self._longest_row]
        division += [pieces.count, piece_blocks, blocks, pieces.slots, ahead, pattern.shape[0] - ahead]
        matrix = pattern.csr, values, self._conjugated, division, bundles.first_rows, pieces.table
        name, all_blocks = kernel("csr_columns", *types, *shape), blocks * self._stripes(run)
        return bind(self._gpu, name, all_blocks, *matrix, scratch.sums, scratch.counters, threads=threads)
