"""The routines on a GPU, by the kernels of `_kernels/entries/`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._kernels import kernel
from plait._matrix.entries.routines import Entries, Function, Other, Picks, Reduction, Routines
from plait._matrix.on_gpu.rows import longest_row, running_sum, span_for
from plait._matrix.on_gpu.sorting import sort_entries
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, WARP, KernelName, blocks_for, lanes_for, launch
from plait._runtime.cuda.reports import Report
from plait._runtime.numbers.sparse_types import index_dtype, sum_dtype
from plait._runtime.places import Place

WORDS = {np.dtype(name).itemsize: np.dtype(name) for name in ("uint16", "uint32", "uint64", "complex128")}
FEW_PIECES, MOST_PIECES = 4, 48  # in a launch, whose arguments may take 4 kB
_FIELDS_A_PIECE, _TILE = 9, 8 * BLOCK
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _fields(picks: Picks, extent: int) -> list[Any]:
    """Gives the fields of `Picks` in picks.cuh."""
    if isinstance(picks, range):
        return [None, 0, picks.start, picks.step, len(picks), extent]
    return [picks, picks.dtype.itemsize, 0, 0, len(picks), extent]


def _with_room_for(a: Entries, *counts: int) -> Entries:
    needed = index_dtype(*counts)
    return Entries(a.pattern.with_indices(needed), a.values) if needed.itemsize > a.pattern.indices.itemsize else a


class GpuRoutines(Routines):
    def __init__(self, place: Place) -> None:
        assert place.gpu
        self.place, self.xp, self._gpu = place, place.gpu.xp, place.gpu

    def _launch(self, name: KernelName, blocks: int, *arguments: Any) -> None:
        launch(self._gpu, name, blocks, self.place.stream, *arguments)

    def _report(self) -> Report:
        return Report(self._gpu, self.place.stream)

    def _measured(self, shape: tuple[int, int], indptr: Array, indices: Array) -> Pattern:
        return Pattern(shape, indptr, indices, longest_row(self._gpu, self.place.stream, indptr))

    def take_rows(self, a: Entries, rows: Picks) -> Entries:
        (pattern, given), height, xp = _with_room_for(a, len(rows)), len(rows), self.xp
        index, report = pattern.indices.dtype, self._report()
        indptr, are_neighbours = xp.empty(height + 1, index), isinstance(rows, range) and rows.step == 1
        if are_neighbours:
            starts = self._gpu.address(pattern.indptr) + rows.start * index.itemsize
            name, blocks = kernel("measure_neighbours", index), blocks_for(height + 1, _TILE)
            self._launch(name, blocks, starts, height, indptr, report.fields())
        else:
            starts = xp.empty(height, index)
            arguments = pattern.csr, _fields(rows, pattern.shape[0]), starts, indptr, report.fields()
            self._launch(kernel("measure_picked_rows", index), blocks_for(height), *arguments)
            running_sum(report, indptr)
        if (found := report.read()).invalid:
            raise IndexError
        if index_dtype(count := found.total).itemsize > index.itemsize:
            return self.take_rows(_with_room_for(a, count), rows)
        indices, values, span = xp.empty(count, index), xp.empty(count, given.dtype), span_for(self._gpu, count)
        source = pattern.indices, given, starts, are_neighbours
        name = kernel("copy_picked_rows", index, WORDS[given.itemsize])
        self._launch(name, blocks_for(count, span), *source, indptr, indices, values, height, count, span)
        return Entries(Pattern((height, pattern.shape[1]), indptr, indices, found.longest), values)

    def take_columns(self, a: Entries, columns: Picks) -> Entries:
        if isinstance(columns, range):
            kept = self._filtered(a, len(columns), [None, None, columns.start, columns.step, len(columns)])
            return kept if columns.step > 0 else self._sorted(kept)
        a, columns = self._on_picked_columns(_with_room_for(a, len(columns)), columns)
        index, width, report = a.pattern.indices.dtype, a.pattern.shape[1], self._report()
        table = self.xp.zeros(width, index)
        arguments = _fields(columns, width), table, report.fields()
        self._launch(kernel("map_picked_columns", index), blocks_for(len(columns)), *arguments)
        if (found := report.read()).invalid:
            raise IndexError
        if found.duplicates:
            return self._transposed(self.take_rows(self._transposed(a), columns))
        kept = self._filtered(a, len(columns), [None, table, 0, 0, 0])
        return self._sorted(kept) if found.unsorted else kept

    def keep(self, a: Entries, mask: Array) -> Entries:
        return self._filtered(a, a.pattern.shape[1], [mask, None, 0, 0, 0])

    def _filtered(self, a: Entries, width: int, fields: list[Any]) -> Entries:
        """`fields` are those of `Filter` in keep.cu."""
        (pattern, given), xp, report = a, self.xp, self._report()
        index, height, count = pattern.indices.dtype, pattern.shape[0], pattern.nnz
        marks, span = xp.empty(count // WARP + 1, np.uint32), span_for(self._gpu, count)
        before = xp.empty(len(marks) + 1, index)
        arguments = pattern.indices, count, span, fields, marks, before
        self._launch(kernel("mark_entries", index), blocks_for(count + 1, span), *arguments)
        running_sum(report, before)
        indptr, kept, report = xp.empty(height + 1, index), report.read().total, self._report()
        indices, values = xp.empty(kept, index), xp.empty(kept, given.dtype)
        name, blocks = kernel("move_marked", index, WORDS[given.itemsize]), blocks_for(max(count, height + 1), span)
        source = pattern.csr, given, height, count, span, fields, [marks, before]
        self._launch(name, blocks, *source, indptr, indices, values, report.fields())
        return Entries(Pattern((height, width), indptr, indices, report.read().longest), values)

    def _sorted(self, a: Entries) -> Entries:
        pattern, values = a
        if pattern.longest_row < 2:
            return a
        found = sort_entries(self.place, pattern.shape, self.rows_of(pattern), pattern.indices, values=values)
        moved = values.take(found.order) if found.values is None else found.values
        return Entries(Pattern(pattern.shape, found.indptr, found.indices, found.longest_row), moved)

    def _transposed(self, a: Entries) -> Entries:
        return Entries(*a.pattern.transposed(self.place, a.values))

    def concatenate(self, pieces: Sequence[Entries], first_columns: Sequence[int], width: int) -> Entries:
        height = count = longest = 0
        for pattern, values in pieces:
            height, count, longest = height + pattern.shape[0], count + len(values), max(longest, pattern.longest_row)
        xp, index, dtype = self.xp, index_dtype(height, width, count), pieces[0].values.dtype
        made = (xp.empty if height else xp.zeros)(height + 1, index), xp.empty(count, index), xp.empty(count, dtype)
        room, row, entry = FEW_PIECES if len(pieces) <= FEW_PIECES else MOST_PIECES, 0, 0
        for start in range(0, len(pieces), room):
            fields, blocks, own = list[Any](), 0, slice(start, start + room)
            for (pattern, values), column in zip(pieces[own], first_columns[own], strict=True):
                rows, entries = pattern.shape[0], len(values)
                fields += *pattern.with_indices(index).csr, values, rows, entries, row, entry, column, blocks
                row, entry, blocks = row + rows, entry + entries, blocks + blocks_for(max(rows, entries), _TILE)
            name, used = kernel("concatenate_rows", index, WORDS[dtype.itemsize], room), len(fields) // _FIELDS_A_PIECE
            self._launch(name, blocks, *made, used, fields + [0] * (_FIELDS_A_PIECE * (room - used)))
        return Entries(Pattern((height, width), made[0], made[1], longest), made[2])

    def look_up(self, a: Entries, rows: Picks, columns: Picks) -> Array:
        (pattern, values), found = a, self.xp.empty(len(rows), a.values.dtype)
        name = kernel("look_up_entries", pattern.indices.dtype, WORDS[values.itemsize])
        picks = map(_fields, (rows, columns), pattern.shape)
        report = None if isinstance(rows, range) else self._report()
        self._launch(
            name, blocks_for(len(rows)), pattern.csr, values, *picks, found, report.fields() if report else [0] * 3
        )
        if report and report.read().invalid:
            raise IndexError
        return found

    def kron(self, a: Entries, b: Entries) -> Entries:
        (rows, columns), count, xp = b.pattern.shape, len(a.values) * len(b.values), self.xp
        height, width = a.pattern.shape[0] * rows, a.pattern.shape[1] * columns
        index, dtype, span = index_dtype(height, width, count), a.values.dtype, span_for(self._gpu, count)
        left, right = a.pattern.with_indices(index), b.pattern.with_indices(index)
        indptr, indices, values = xp.empty(height + 1, index), xp.empty(count, index), xp.empty(count, dtype)
        self._launch(
            kernel("kron_rows", index), blocks_for(height + 1), left.csr, right.csr, rows, right.nnz, height, indptr
        )
        operands = left.csr, a.values, right.csr, b.values, rows, columns
        name = kernel("kron_entries", index, dtype)
        self._launch(name, blocks_for(count, span), *operands, indptr, indices, values, height, count, span)
        return Entries(Pattern((height, width), indptr, indices, left.longest_row * right.longest_row), values)

    def mapped(self, function: Function, a: Entries, other: Other, dtype: DType) -> Array:
        (pattern, values), (per, others), count = a, other, len(a.values)
        results, span = self.xp.empty(count, dtype), span_for(self._gpu, count)
        if isinstance(others, np.generic):
            fields = None, 0, (number := complex(others.item())).real, number.imag
        else:
            fields = others, others.strides[0], 0.0, 0.0
        name = kernel("map_values", pattern.indices.dtype, values.dtype, others.dtype, dtype, int(function))
        arguments = pattern.csr, values, results, pattern.shape[0], count, span, int(per)
        self._launch(name, blocks_for(count, span), *arguments, *fields)
        return results

    def reduced(self, reduction: Reduction, a: Entries, axis: int | None) -> Array:
        if axis == 0 and reduction == Reduction.SUM:
            return self._column_sums(a)
        pattern, values = self._transposed(a) if axis == 0 else a
        (height, width), count = pattern.shape, len(values)
        if axis is not None:
            lanes = BLOCK if pattern.mean_row > 8 * BLOCK else lanes_for(pattern.mean_row / 4)
            return self._reduce_rows(reduction, pattern.indptr, values, height, 0, width, lanes)
        return self._reduce_all(reduction, values, has_zero=count < height * width)

    def total(self, values: Array) -> Array:
        return self._reduce_all(Reduction.SUM, values, has_zero=False)

    def _reduce_all(self, reduction: Reduction, values: Array, has_zero: bool) -> Array:
        if (length := max(2 * _TILE, len(values) // (self._gpu.resident_threads // BLOCK) + 1)) < len(values):
            values = self._reduce_rows(reduction, None, values, blocks_for(len(values), length), length, 0, BLOCK)
            reduction = Reduction.SUM if reduction == Reduction.COUNT else reduction
        return self._reduce_rows(reduction, None, values, 1, len(values), len(values) + has_zero, BLOCK)

    def _reduce_rows(
        self, reduction: Reduction, indptr: Array | None, values: Array, rows: int, length: int, width: int, lanes: int
    ) -> Array:
        results = self.xp.empty(rows, _INT64 if reduction == Reduction.COUNT else sum_dtype(values.dtype))
        index = _INT32 if indptr is None else indptr.dtype
        name = kernel("reduce_rows", index, values.dtype, results.dtype, int(reduction))
        self._launch(
            name, blocks_for(rows, BLOCK // lanes), indptr, values, results, rows, len(values), length, width, lanes
        )
        return results

    def _column_sums(self, a: Entries) -> Array:
        (pattern, values), count = a, len(a.values)
        sums, span = self.xp.zeros(pattern.shape[1], sum_dtype(values.dtype)), span_for(self._gpu, count)
        name = kernel("add_to_columns", pattern.indices.dtype, values.dtype)
        self._launch(name, blocks_for(count, span), pattern.indices, values, sums, count, span)
        return sums

    def added_to(self, dense: Array, a: Entries) -> Array:
        (pattern, values), count = a, len(a.values)
        name, span = kernel("add_to_dense", pattern.indices.dtype, values.dtype), span_for(self._gpu, count)
        self._launch(name, blocks_for(count, span), pattern.csr, values, dense, *pattern.shape, count, span)
        return dense
