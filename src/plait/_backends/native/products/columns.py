"""The product with several columns (csr_columns.cu)."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from plait._backends.native.products.bundles import Bundles
from plait._backends.native.products.row_pieces import RowPieces
from plait._backends.native.products.runs import InRuns, longest_run, run_in_rows
from plait._backends.native.products.scratch import Scratch
from plait._backends.shared.matrices.launches import bind
from plait._core.kernel import Run
from plait._kernels import kernel
from plait._problems.dense_results import CsrKernel, MultiplyProblem
from plait._problems.layouts import is_column_major
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.cuda.launch import WARP, blocks_for, lanes_for
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

NARROW_LANES = 8  # for stripes of one cache line
_ENTRIES_A_GROUP = 14
_FULL_TEAM = 8  # beyond it, summing across the groups costs more than their loads gain
# Where no row is beyond the first, there are no pieces, so a first call allocates nothing.
_HARMLESS_ROW, _LONGEST_WHOLE_ROW = 128, 256
_SHORTEST_PIECE, _LONGEST_PIECE = 192, 512
_MOST_TURNS = 4
_PIECE_BYTES = 2**15  # of X, so that the pieces that run at one time find it in the cache


class _Stripe(NamedTuple):
    """A group of `lanes` threads spans a stripe, and each takes `turns` runs of `run` columns."""

    run: int
    turns: int
    lanes: int

    @property
    def width(self) -> int:
        return self.run * self.turns * self.lanes


class CsrColumns(InRuns, CsrKernel):
    def __init__(
        self,
        gpu: Gpu,
        problem: MultiplyProblem,
        most_lanes: int = WARP,
        is_scattered: bool = False,
        only_beyond: int = 0,
    ) -> None:
        """With `only_beyond`, it leaves alone the rows that have at most so many entries."""
        self.csr = problem.csr()
        pattern, layouts = self.csr.pattern, problem.layouts
        self._gpu, self._layouts, self._conjugated, self._is_scattered = gpu, layouts, problem.conjugated, is_scattered
        # In a column-major X, it is the loads for neighbouring rows that coalesce.
        self._most_lanes = 4 if is_column_major(layouts.x_layout) else most_lanes
        longest = longest_run(layouts.width, layouts.x_dtype, layouts.y_dtype)
        expected = self._stripe(run_in_rows(longest, layouts.x_dtype, 0, layouts.x_layout))
        stripe = min(expected.width, layouts.width)

        self._longest_row = min(max(int(2 * pattern.mean_row), WARP), _LONGEST_WHOLE_ROW)
        if pattern.longest_row <= _HARMLESS_ROW:
            self._longest_row = _HARMLESS_ROW
        self._longest_row = only_beyond or self._longest_row
        # The sums of the pieces must not outweigh the matrix, however wide X is.
        fewest_entries = layouts.width * sum_dtype(layouts.y_dtype).itemsize // 8
        to_fill_the_gpu = max(pattern.nnz * WARP // gpu.resident_threads, _SHORTEST_PIECE)
        piece_entries = min(_PIECE_BYTES // (stripe * layouts.x_dtype.itemsize), to_fill_the_gpu, _LONGEST_PIECE)
        piece_entries = max(piece_entries, fewest_entries)
        cut = partial(RowPieces, problem.place, pattern, self._longest_row, piece_entries)
        self._pieces = pieces = pattern.derive(
            problem.place, ("pieces", self._longest_row, piece_entries), cut, keep=problem.changes_externally
        )
        self._bundles = Bundles(problem.place, pattern, self._longest_row if problem.planned and not only_beyond else 0)
        self._whole_bundles = 0 if only_beyond else self._bundles.count

        self.exclusive, self.is_refined = pieces.slots > 0, self._bundles.size > 1
        widths = [self._stripe(run).width for run in (0, 1, longest)]
        stripes = blocks_for(layouts.width, min(widths))
        columns = max(blocks_for(layouts.width, each) * each for each in widths)
        self._scratch = Scratch(problem, pieces.slots * columns, pieces.slots * stripes)
        self._expect(layouts, longest)
        unit = "a row" if self._bundles.size == 1 else f"for up to {self._bundles.size} rows with the same columns"
        self.description = (
            f"CSR in stripes of {stripe} columns, {self._team(expected.lanes)} threads {unit}, "
            f"and {pieces.count} pieces of long rows"
        )

    @property
    def workspace_bytes(self) -> int:
        return self.csr.workspace_bytes + sum(each.nbytes for each in (self._pieces, self._bundles, self._scratch))

    def _stripe(self, run: int) -> _Stripe:
        """Where the rows of X are contiguous but allow only short runs, a thread takes several."""
        layouts = self._layouts
        run_bytes = run * max(layouts.x_dtype.itemsize, layouts.y_dtype.itemsize)
        runs, most_turns = layouts.width // max(run, 1), min(ALIGNMENT // run_bytes, _MOST_TURNS) if run else 1
        lanes = lanes_for(min(runs / most_turns, self._most_lanes))
        return _Stripe(max(run, 1), blocks_for(runs, lanes * blocks_for(runs, lanes * most_turns)), lanes)

    def _team(self, lanes: int) -> int:
        mean_row = self.csr.pattern.mean_row
        to_fill_the_gpu = min(self._gpu.resident_threads / self._bundles.count, lanes * mean_row / 4)
        return lanes_for(max(min(lanes * mean_row / _ENTRIES_A_GROUP, _FULL_TEAM), to_fill_the_gpu), lanes)

    def _bind(self, run: int) -> Run:
        pattern, values, layouts = self.csr.pattern, self.csr.values, self._layouts
        stripe, pieces, bundles, scratch = self._stripe(run), self._pieces, self._bundles, self._scratch
        lanes = stripe.lanes
        # Small blocks free their place sooner. Where most rows are in pieces, large ones share more of X.
        threads = 256 if pattern.mean_row > self._longest_row else 128
        team, piece_blocks = self._team(lanes), blocks_for(pieces.count, threads // WARP)
        blocks = piece_blocks + blocks_for(self._whole_bundles, threads // team)
        types = pattern.indices.dtype, values.dtype, layouts.x_dtype, layouts.y_dtype
        # As a rule, resident threads hide the wait for X better than more loads in each, which take registers.
        waits_long = lanes < NARROW_LANES or bundles.size > 1 or (self._is_scattered and not pieces.count)
        shape = *stripe, bundles.size, 4 if waits_long else 2, int(pieces.count > 0), threads
        ahead = self._gpu.resident_threads // team * bundles.size
        division = [layouts.width, bundles.count, team.bit_length() - 1, self._longest_row]
        division += [pieces.count, piece_blocks, blocks, pieces.slots, ahead, pattern.shape[0] - ahead]
        matrix = pattern.csr, values, self._conjugated, division, bundles.first_rows, pieces.table
        name, all_blocks = kernel("csr_columns", *types, *shape), blocks * blocks_for(layouts.width, stripe.width)
        return bind(self._gpu, name, all_blocks, *matrix, scratch.sums, scratch.counters, threads=threads)
