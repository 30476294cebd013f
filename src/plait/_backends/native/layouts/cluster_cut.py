"""Cuts a matrix's rows into the clusters of clusters_layout.cuh, in the order in which they share more columns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait._backends.native.layouts.row_order import order_by_cells
from plait._kernels import kernel
from plait._problems.dense_results import MultiplyProblem
from plait._runtime.arrays import ALIGNMENT, Array
from plait._runtime.cuda.launch import WARP, blocks_for, lanes_for, pack

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

MOST_LANES = 8  # for stripes of one cache line
_BLOCK_BYTES = 75 << 10  # larger clusters share more, but leave too few blocks to hide each other's waits
_RESERVED_BYTES = 1 << 10  # of shared memory, by the GPU for each block
LONGEST_ROW = 256
_ENTRY_PADDING, _ROW_PADDING, _ROW_BYTES = 8, 2, 8
_SEGMENT_ROWS = 4096
# A small cell holds a few clusters. The rows of X of a large one stay in the L2 cache, for its clusters to share.
_CELL_ROWS = 256, 2**16
_WORTH_REORDERING = 0.7  # of the loads of X, since it scatters the stores to Y


class ClusterCut:
    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        """Needs 32-bit indices. It waits for the GPU several times."""
        self._gpu, self._stream, self.pattern = gpu, problem.place.stream, problem.orientation.pattern
        layouts, (rows, columns) = problem.layouts, problem.shape
        self.lanes = lanes_for(min(layouts.width * layouts.x_dtype.itemsize / ALIGNMENT, MOST_LANES))
        self.resident_blocks = max(round(gpu.most_shared_bytes / _BLOCK_BYTES), 2)
        self.shared_bytes = gpu.most_shared_bytes // self.resident_blocks // 1024 * 1024 - _RESERVED_BYTES
        self._stripe_bytes, self._entry_bytes = self.lanes * ALIGNMENT, problem.values.itemsize + 2
        self._room = self.shared_bytes - self._stripe_bytes - _ENTRY_PADDING * self._entry_bytes - _ROW_BYTES
        self.most_columns = self._room // (self._stripe_bytes + self._entry_bytes)
        self.longest_row = min(self.most_columns - 2, LONGEST_ROW)
        self.set_size = 1 << (5 * (self.most_columns + self.longest_row) // 4).bit_length()
        with problem.place.allocating("looking for rows that share columns"):
            self.order, (self.clusters, self.loads) = None, self._cut(None)
            if rows == columns:
                order = order_by_cells(gpu, self._stream, self.pattern, self.longest_row, _CELL_ROWS)
                clusters, loads = self._cut(order)
                if loads < _WORTH_REORDERING * self.loads:
                    self.order, self.clusters, self.loads = order, clusters, loads
            self.stored_entries, self.stored_rows = gpu.to_host(self.clusters[-1, 1:3]).tolist()

    @property
    def count(self) -> int:
        return len(self.clusters) - 1

    def ordered_rows(self, order: Array) -> list[Any]:
        """Gives the fields of `OrderedRows` in clusters_build.cu."""
        return [*self.pattern.csr, order, self.pattern.shape[0], self.longest_row]

    def _cut(self, order: Array) -> tuple[Array, int]:
        """Gives the table of `Cluster`, with one more for the end, and the sum of their numbers of columns."""
        gpu, xp, rows = self._gpu, self._gpu.xp, self.pattern.shape[0]
        column_counts, pair_counts = xp.zeros(rows, np.int32), xp.empty(rows, np.int32)
        sizes = _SEGMENT_ROWS, self._room, self._stripe_bytes, 2 * self._entry_bytes, self.set_size
        arguments = self.ordered_rows(order), *sizes, column_counts, pair_counts
        block = {"threads": WARP, "shared_bytes": 4 * self.set_size}
        gpu.launcher(kernel("cut_clusters"), blocks_for(rows, _SEGMENT_ROWS), pack(gpu, arguments), **block)(
            self._stream
        )
        firsts = xp.flatnonzero(column_counts)
        clusters = xp.zeros((len(firsts) + 1, 4), np.int32)
        clusters[:-1, 3], clusters[-1, 3] = firsts, rows
        counts = column_counts[firsts] - 1, 2 * pair_counts[firsts], clusters[1:, 3] - clusters[:-1, 3]
        for field, (count, padding) in enumerate(zip(counts, (1, _ENTRY_PADDING, _ROW_PADDING), strict=True)):
            clusters[1:, field] = xp.cumsum(count + -count % padding, dtype=np.int32)
        return clusters, int(clusters[-1, 0])
