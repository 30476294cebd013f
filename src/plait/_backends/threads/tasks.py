"""Cuts a pattern into tasks of about equal work. They depend on nothing else, and so the order of all sums is fixed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait._backends.threads import board
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place

_TASKS = 2048  # by entries, and as many by rows: enough for a hundred threads to even out
_FEWEST_ENTRIES = 256


@dataclass(frozen=True, eq=False)
class Tasks:
    """A task is a run of whole rows, or one piece of a long row."""

    # For each: its first row and the end of its rows, the same of its entries, and its number as a piece, or -1.
    table: Array
    long_rows: Array
    first_pieces: Array  # of each long row
    pieces: int

    @property
    def nbytes(self) -> int:
        return int(self.table.nbytes + self.long_rows.nbytes + self.first_pieces.nbytes)


def tasks_of(pattern: Pattern) -> Tasks:
    return pattern.derive(Place(), "tasks", lambda: _cut(pattern), keep=True)


def _cut(pattern: Pattern) -> Tasks:
    indptr, rows = pattern.indptr, pattern.shape[0]
    entries, most_rows = (max(count // _TASKS, _FEWEST_ENTRIES) for count in (pattern.nnz, rows))
    # Each long row holds one of these marks, so no step here visits all rows.
    marked = np.searchsorted(indptr, np.arange(0, pattern.nnz, entries, dtype=indptr.dtype), side="right") - 1
    long_rows = np.unique(marked[indptr[marked + 1] - indptr[marked] > 2 * entries])
    cuts = np.unique(np.concatenate([marked, long_rows + 1, np.arange(0, rows, most_rows), [rows]]))
    starts = indptr[cuts].astype(np.int64)

    is_long = np.zeros(len(cuts) - 1, bool)
    is_long[np.searchsorted(cuts, long_rows)] = True
    counts = np.where(is_long, -(-np.diff(starts) // entries), 1)
    run = np.repeat(np.arange(len(counts)), counts)
    within, is_piece = np.arange(len(run)) - (np.cumsum(counts) - counts)[run], is_long[run]
    low = starts[run] + within * entries
    high = np.where(is_piece, np.minimum(low + entries, starts[run + 1]), starts[run + 1])
    piece = np.where(is_piece, np.cumsum(is_piece) - 1, -1)
    table = np.stack([cuts[run], cuts[run + 1], low, high, piece], axis=1, dtype=np.int64)
    return Tasks(table, long_rows, piece[is_piece & (within == 0)], int(is_piece.sum()))


def number_entries(table: Array) -> tuple[int, int]:
    """Gives each task of a sparse result its start, from the counts. It returns the entries and the longest row."""
    if len(table) == 1:
        return table.item(board.ENTRIES), table.item(board.LONGEST_ROW)
    ends = table[:, board.ENTRIES].cumsum()
    table[1:, board.START] = ends[:-1]
    return int(ends[-1]), int(table[:, board.LONGEST_ROW].max())
