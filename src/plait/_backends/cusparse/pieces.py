"""A product that is too large for one call, as blocks of rows times panels of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from plait._backends.shared.matrices.empty import NoEntries
from plait._core.kernel import GpuKernel, Strides
from plait._matrix.pattern import Pattern, cut_rows
from plait._problems.dense_results import CsrKernel, MultiplyProblem
from plait._problems.layouts import Layout
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.scalars import Factor
from plait._runtime.numbers.sparse_types import index_dtype


class InPieces(CsrKernel):
    exclusive = True

    def __init__(
        self,
        problem: MultiplyProblem,
        most_entries: int,
        most_columns: int,
        build: Callable[[MultiplyProblem], GpuKernel],
    ) -> None:
        self.csr = problem.csr()
        layouts = problem.layouts
        self._pieces: list[tuple[int, int, GpuKernel]] = []
        for row, first_entry, block in self._blocks(problem, most_entries):
            values = self.csr.values[first_entry : first_entry + block.nnz]
            for column in range(0, layouts.width, most_columns):
                width = min(most_columns, layouts.width - column)
                x_layout = _of_piece(layouts.x_layout, (0, column), (block.shape[1], width))
                y_layout = _of_piece(layouts.y_layout, (row, column), (block.shape[0], width))
                own_layouts = layouts._replace(width=width, x_layout=x_layout, y_layout=y_layout)
                piece = replace(problem, pattern=block, values=values, transposed=False, layouts=own_layouts)
                self._pieces.append((row, column, build(piece) if block.nnz else NoEntries(piece)))
        self.description = f"{len(self._pieces)} calls of {self._pieces[0][2].description}"

    def _blocks(self, problem: MultiplyProblem, most_entries: int) -> Iterator[tuple[int, int, Pattern]]:
        """Yields each block's first row, first entry and pattern."""
        whole = self.csr.pattern
        self._blocks_kept: list[Pattern] = []
        if whole.nnz <= most_entries:
            yield 0, 0, whole
            return
        assert problem.place.gpu
        with problem.place.allocating("cutting a matrix into blocks of rows"):
            ends = problem.place.gpu.to_host(whole.indptr)
            for start, end in pairwise(cut_rows(ends, most_entries)):
                first, last = int(ends[start]), int(ends[end])
                arrays = whole.indptr[start : end + 1] - first, whole.indices[first:last]
                block = Pattern.of((end - start, whole.shape[1]), *arrays)
                self._blocks_kept.append(block.with_indices(index_dtype(*block.shape, block.nnz)))
                yield start, first, self._blocks_kept[-1]

    @property
    def workspace_bytes(self) -> int:
        blocks = sum(block.nbytes for block in self._blocks_kept)
        return self.csr.workspace_bytes + blocks + sum(kernel.workspace_bytes for _, _, kernel in self._pieces)

    def refresh(self, stream: int) -> None:
        self.csr.refresh(stream)
        for _, _, kernel in self._pieces:
            kernel.refresh(stream)

    def run(
        self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, beta: Factor, stream: int
    ) -> None:
        (x, y), (x_strides, y_strides) = addresses, strides
        for row, column, kernel in self._pieces:
            target = y + row * y_strides[0] + column * y_strides[1]
            kernel.run((x + column * x_strides[1], target), strides, alpha, beta, stream)


def _of_piece(layout: Layout, corner: tuple[int, int], shape: tuple[int, int]) -> Layout:
    if not layout or (corner[0] * layout[0] + corner[1] * layout[1]) % ALIGNMENT:
        return None
    return None if shape[1] == 1 and layout[1] else layout  # one column of several is a strided vector
