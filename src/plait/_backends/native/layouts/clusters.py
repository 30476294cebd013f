"""The product on the cluster layout (clusters.cu)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from plait._backends.native.layouts.cluster_cut import ClusterCut
from plait._backends.native.products.columns import CsrColumns
from plait._backends.native.products.runs import InRuns, longest_run
from plait._backends.shared.matrices.launches import bind
from plait._core.kernel import Run, Strides
from plait._kernels import kernel
from plait._problems.dense_results import MultiplyProblem
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.cuda.launch import blocks_for, pack
from plait._runtime.numbers.scalars import Factor

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_MOST_STRIPES_TOGETHER = 4  # more would crowd the rows of X that clusters share out of the L2 cache


class Clusters(InRuns):
    def __init__(self, gpu: Gpu, problem: MultiplyProblem, cut: ClusterCut) -> None:
        """X must be of the result's type."""
        place, layouts, values, pattern = problem.place, problem.layouts, problem.values, cut.pattern
        self._gpu, self._layouts, self._conjugated = gpu, layouts, problem.conjugated
        self._lanes, self._resident_blocks, self._shared_bytes = cut.lanes, cut.resident_blocks, cut.shared_bytes
        with place.allocating("building the cluster layout") as xp:
            columns, rows = xp.empty(cut.loads + 1, np.int32), xp.empty((cut.stored_rows, 2), np.int32)
            codes, stored = (xp.zeros(cut.stored_entries, dtype) for dtype in (np.uint16, values.dtype))
            arguments = pack(gpu, [cut.ordered_rows(cut.order), cut.clusters, cut.set_size, columns, rows, codes])
            shared_bytes = 4 * (cut.set_size + cut.most_columns)
            gpu.launcher(kernel("list_clusters"), cut.count, arguments, shared_bytes)(place.stream)
            arguments = pack(gpu, [pattern.indptr, cut.clusters, rows, values, problem.orientation.order, stored])
            self._pack = gpu.launcher(kernel("pack_cluster_values", values.dtype), cut.count, arguments)
            self._pack(place.stream)
            place.wait()
        self._arrays, self._orientation = (cut.clusters, columns, rows, codes, stored), problem.orientation
        self._long_rows = None
        if pattern.longest_row > cut.longest_row:
            self._long_rows = CsrColumns(gpu, problem, only_beyond=cut.longest_row)
            self.exclusive = self._long_rows.exclusive
        self._expect(layouts, longest_run(layouts.width, layouts.x_dtype))
        self.description = (
            f"{cut.count} clusters of {'neighbouring' if cut.order is None else 'reordered'} rows, "
            f"which load X {cut.loads / pattern.shape[0]:.1f} times a row"
        )

    @property
    def workspace_bytes(self) -> int:
        others = self._long_rows.workspace_bytes if self._long_rows else self._orientation.nbytes
        return int(others + sum(array.nbytes for array in self._arrays))

    def refresh(self, stream: int) -> None:
        self._pack(stream)
        if self._long_rows:
            self._long_rows.refresh(stream)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        super().run(addresses, strides, alpha, beta, stream)
        if self._long_rows:
            self._long_rows.run(addresses, strides, alpha, beta, stream)

    def _bind(self, run: int) -> Run:
        layouts, count, resident = self._layouts, len(self._arrays[0]) - 1, self._resident_blocks
        stripes = blocks_for(layouts.width * layouts.x_dtype.itemsize, self._lanes * ALIGNMENT)
        passes = blocks_for(stripes, _MOST_STRIPES_TOGETHER)
        together = blocks_for(stripes, passes)
        division = [layouts.width, count, together, blocks_for(self._gpu.multiprocessors * resident * 8, together * 7)]
        types = self._arrays[-1].dtype, layouts.x_dtype
        threads = 512 if layouts.x_dtype == np.float32 else 384  # the other types want more registers
        name = kernel("clusters", *types, max(run, 1), self._lanes, threads, resident)
        blocks, matrix = passes * count * together, (*self._arrays, self._conjugated, division)
        return bind(self._gpu, name, blocks, *matrix, threads=threads, shared_bytes=self._shared_bytes)
