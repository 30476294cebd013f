"""Builds the part of the sliced layout (sliced_layout.cuh) that depends on the pattern alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait._runtime.launch import BLOCK, WARP, blocks_for, launch
from plait._sparse.kernels import kernel
from plait._sparse.pattern import Pattern

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_FEWEST_STEPS, _MOST_STEPS = 32, 254  # in a slice; a row's length is stored in a byte


class SlicedLayout:
    def __init__(self, gpu: Gpu, stream: int, pattern: Pattern) -> None:
        """Call while `working`, with 32-bit indices and at least one entry."""
        xp, rows = gpu.xp, pattern.shape[0]
        self.indptr = pattern.indptr
        # No warp may get more than its share of all steps, or the GPU would idle while it finishes.
        most_steps = min(max(pattern.nnz // gpu.resident_threads, _FEWEST_STEPS), _MOST_STEPS)
        self.piece_entries = WARP * (most_steps // 2)
        self.splits_rows = pattern.longest_row > self.piece_entries

        self.lengths = xp.empty(blocks_for(rows, WARP) * WARP, np.uint8)
        piece_ends = xp.empty(rows, np.int32)
        choices = most_steps, self.piece_entries, self.lengths, piece_ends
        launch(gpu, kernel("choose_rows"), blocks_for(rows), stream, self.indptr, rows, *choices)
        piece_ends = xp.cumsum(piece_ends, dtype=np.int32)
        self.piece_count = int(piece_ends[-1])
        self.slice_count = self.piece_count + blocks_for(rows, WARP)
        self.blocks = blocks_for(self.slice_count, BLOCK // WARP)

        self.slices = xp.empty((self.slice_count, 4), np.int32)
        self.pieces = xp.empty((self.piece_count, 4), np.int32)
        counts = [xp.empty(self.slice_count, np.int32) for _ in ("entries", "words")]
        launch(
            gpu, kernel("measure_slices"), self.blocks, stream, self.struct, pattern.indices, piece_ends, rows, *counts
        )
        entry_ends, word_ends = (xp.cumsum(count, dtype=np.int32) for count in counts)
        self.words = xp.zeros(int(word_ends[-1]) + 1, np.int32)
        packing = pattern.indices, entry_ends, word_ends, self.words
        launch(gpu, kernel("pack_columns"), self.blocks, stream, self.struct, *packing)

    @property
    def struct(self) -> list[Any]:
        """`Layout` of sliced_build.cu."""
        arrays = [self.indptr, self.lengths, self.slices, self.pieces]
        return [*arrays, self.slice_count, self.piece_count, self.piece_entries]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.lengths, self.slices, self.pieces, self.words))
