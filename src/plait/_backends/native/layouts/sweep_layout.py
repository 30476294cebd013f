"""Deals a matrix's rows out to the groups of threads of sweeps.cu, so that all have equally many entries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import blocks_for

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

# As in sweeps.cu.
THREADS, _MOST_SLOTS, ITEMS = 1024, 12, 4
MOST_COLUMNS = 2**28 - 1

SLOT_BYTES = 16 * THREADS
_SHARE_OF_SHARED_MEMORY = 0.85  # the rest is the cache through which X comes
_LONGEST_PIECE = 5  # in mean rows, so that the other slots can make up for it


def most_slots(gpu: Gpu) -> int:
    return min(int(gpu.most_shared_bytes * _SHARE_OF_SHARED_MEMORY) // SLOT_BYTES, _MOST_SLOTS)


class SweepLayout:
    def __init__(self, gpu: Gpu, pattern: Pattern, lanes: int) -> None:
        """Call while `allocating`, with 32-bit indices and at least one entry. pack_sweeps then fills `codes`."""
        xp, self.groups_a_block = gpu.xp, THREADS // lanes
        pieces = self._cut(xp, pattern)
        groups_a_sweep = gpu.multiprocessors * self.groups_a_block
        self.sweeps = blocks_for(len(pieces), groups_a_sweep * most_slots(gpu))
        self.groups = self.sweeps * groups_a_sweep
        self.slots = blocks_for(len(pieces), self.groups)
        self.pieces = self._deal(xp, pieces)

        longest = self.pieces[..., 2].sum(axis=0).reshape(-1, self.groups_a_block).max(axis=1)
        self.first_steps = xp.zeros(len(longest) + 1, np.int32)
        self.first_steps[1:] = xp.cumsum((longest + (ITEMS - 1)) // ITEMS)
        self.codes = xp.full((int(self.first_steps[-1]) + 1) * self.groups_a_block * ITEMS, -1, np.int32)

    def _cut(self, xp: Any, pattern: Pattern) -> Array:
        """Gives the table of `Piece`, and notes the rows that are not just one: first the split, then the empty."""
        lengths = pattern.indptr[1:] - pattern.indptr[:-1]
        longest_piece = _LONGEST_PIECE * blocks_for(pattern.nnz, int(xp.count_nonzero(lengths)))
        counts = (lengths + (longest_piece - 1)) // longest_piece
        split = xp.flatnonzero(counts > 1)
        self.other_rows = xp.concatenate([split, xp.flatnonzero(counts == 0)]).astype(np.int32)
        ends, sum_ends = (xp.cumsum(each, dtype=np.int32) for each in (counts, counts * (counts > 1)))
        self.first_sums = xp.concatenate([xp.zeros(1, np.int32), sum_ends[split]])
        self.sum_count = int(sum_ends[-1])

        numbers = xp.arange(int(ends[-1]), dtype=np.int32)
        rows = xp.searchsorted(ends, numbers, side="right").astype(np.int32)
        counts = counts[rows]
        numbers -= ends[rows] - counts
        targets = xp.where(counts > 1, ~(sum_ends[rows] - counts + numbers), rows + 1)
        entries = (lengths[rows] - numbers + counts - 1) // counts
        return xp.stack([pattern.indptr[rows] + numbers, counts, entries, targets], axis=1)

    def _deal(self, xp: Any, pieces: Array) -> Array:
        """Gives each sweep a run of the pieces, so that its stores to Y fill whole sectors.

        From the longest to the shortest, those go to its groups forth and back.
        """
        numbers, count = xp.arange(len(pieces)), blocks_for(len(pieces), self.sweeps)
        sweeps, places = numbers // count, numbers % count
        dealt = xp.zeros((self.sweeps, self.slots * self.groups // self.sweeps, 4), np.int32)
        dealt[sweeps, places] = pieces[xp.argsort((sweeps << 32) - pieces[:, 2])]
        dealt = dealt.reshape(self.sweeps, self.slots, -1, 4)
        dealt[:, 1::2] = dealt[:, 1::2, ::-1].copy()
        return xp.ascontiguousarray(dealt.transpose(1, 0, 2, 3)).reshape(self.slots, self.groups, 4)

    @property
    def fields(self) -> list[Any]:
        """Gives the fields of `Sweeps` in sweeps.cu."""
        return [self.first_steps, self.pieces, self.codes, self.slots, self.groups]

    @property
    def nbytes(self) -> int:
        return sum(
            each.nbytes for each in (self.first_steps, self.pieces, self.codes, self.other_rows, self.first_sums)
        )
