"""The product on the sliced layout (sliced.cu), and the encoding of its values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from plait._errors import InvalidValueError
from plait._runtime.arrays import Array
from plait._runtime.launch import pack
from plait._runtime.places import Place
from plait._sparse.backends.native.scratch import Scratch
from plait._sparse.backends.native.sliced_layout import SlicedLayout
from plait._sparse.backends.native.value_table import TABLE_SIZE, distinct_values
from plait._sparse.dense_result.problem import GpuKernel, Problem
from plait._sparse.kernels import kernel
from plait._sparse.launches import Run, bind
from plait._sparse.storage import Commit

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

# Steps whose loads are in flight together. On Hopper the longer gains up to 8% on long rows, and loses 25% on short.
UNROLLS = 4, 8
_LONG_ROW = 12


@dataclass(frozen=True)
class _Encoding:
    stored: Array  # the values in the layout's order, or their places in the table
    table: Array | None
    run: Run


class Sliced(GpuKernel):
    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self._gpu, place = gpu, problem.place
        self._x_dtype, self._y_dtype, self._conjugated = problem.form.x_dtype, problem.form.y_dtype, problem.conjugated
        pattern, self._order = problem.orientation.pattern, problem.orientation.order
        self._values = problem.values
        self._has_long_rows = pattern.nnz >= _LONG_ROW * pattern.shape[0]
        with place.working("building the sliced layout"):
            self._layout = layout = SlicedLayout(gpu, place.stream, pattern)
            self.exclusive = layout.splits_rows
            self._scratch = Scratch(problem, layout.piece_count * self.exclusive)
            table = None if problem.mutable else distinct_values(gpu, place.stream, problem.values)
            self._stage_packing(self._new_encoding(problem.values, table is not None), problem.values, table, place)()
            place.wait()

    @property
    def workspace_bytes(self) -> int:
        layout, encoding = self._layout, self._encoding
        arrays = [encoding.stored, encoding.table, self._order, None if self._order is None else layout.indptr]
        return int(layout.nbytes + self._scratch.nbytes + sum(array.nbytes for array in arrays if array is not None))

    def refresh(self, stream: int) -> None:
        self._stage_packing(self._encoding, self._values, None, Place(self._gpu, stream))()

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        old = self._encoding
        table = None if old.table is None else distinct_values(self._gpu, place.stream, values)
        if table is not None or old.table is None:
            return self._stage_packing(old, values, table, place)
        if captured:
            raise InvalidValueError(
                f"the new values have more than {TABLE_SIZE} distinct numbers, but a plan that is captured in a CUDA "
                "graph stores them in a table of that size. Close that plan first, or make it with mutable=True."
            )
        staged = self._stage_packing(self._new_encoding(values, has_table=False), values, None, place)

        def commit() -> None:
            staged()
            self._gpu.hold_until_done(old, place.stream)

        return commit

    def _new_encoding(self, values: Array, has_table: bool) -> _Encoding:
        xp, layout, scratch = self._gpu.xp, self._layout, self._scratch
        stored = xp.zeros(len(values) + 1, np.uint8 if has_table else values.dtype)
        table = xp.empty(TABLE_SIZE, values.dtype) if has_table else None
        deep = self._has_long_rows and not has_table and self._y_dtype.itemsize <= 8
        name = kernel("sliced", stored.dtype, values.dtype, self._x_dtype, self._y_dtype, UNROLLS[deep])
        shape = layout.slices, layout.slice_count, layout.pieces, layout.piece_count, layout.lengths
        entries = layout.words, stored, table, self._conjugated
        run = bind(self._gpu, name, layout.blocks, *shape, *entries, scratch.sums, scratch.counters)
        return _Encoding(stored, table, run)

    def _stage_packing(self, encoding: _Encoding, values: Array, table: Array | None, place: Place) -> Commit:
        gpu, layout = self._gpu, self._layout
        table_size = 0 if table is None else len(table)
        new_table = None if table is None else gpu.xp.asarray(np.resize(table, TABLE_SIZE))
        arguments = pack(gpu, [layout.struct, values, self._order, encoding.table, table_size, encoding.stored])
        pack_values = gpu.launcher(kernel("pack_values", encoding.stored.dtype, values.dtype), layout.blocks, arguments)

        def commit() -> None:
            if encoding.table is not None:
                encoding.table[...] = new_table
            pack_values(place.stream)
            self._encoding, self.run = encoding, encoding.run
            self.can_refresh = encoding.table is None
            self._describe(len(values), table_size)

        return commit

    def _describe(self, nnz: int, table_size: int) -> None:
        layout = self._layout
        values = f"values from a table of {table_size}" if table_size else "values stored in full"
        self.description = (
            f"{layout.slice_count - layout.piece_count} slices of 32 rows and {layout.piece_count} pieces of long "
            f"rows, {layout.words[:-1].nbytes / nnz:.1f} bytes a column, {values}"
        )
