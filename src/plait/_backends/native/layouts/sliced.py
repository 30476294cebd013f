"""The product on the sliced layout (sliced.cu)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from plait._backends.native.layouts.sliced_layout import USES_ANY_COLUMNS, USES_ENCODED_VALUES, SlicedLayout
from plait._backends.native.layouts.sliced_values import SlicedValues
from plait._backends.native.products.scratch import Scratch
from plait._backends.native.products.traits import outgrows_the_cache
from plait._backends.shared.matrices.launches import bind
from plait._core.kernel import Commit, GpuKernel, Run
from plait._errors import InvalidValueError
from plait._kernels import kernel
from plait._problems.dense_results import MultiplyProblem
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import WARP
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_SHORT_ROW = 15


class Sliced(GpuKernel):
    _values: SlicedValues

    def __init__(self, gpu: Gpu, problem: MultiplyProblem) -> None:
        self._gpu, place = gpu, problem.place
        self._layouts, self._conjugated, self._source = problem.layouts, problem.conjugated, problem.values
        self._order = problem.orientation.order
        with place.allocating("building the sliced layout"):
            self._layout = layout = SlicedLayout(gpu, place.stream, problem.orientation.pattern)
            self.exclusive = layout.splits_rows
            self._scratch = Scratch(problem, layout.piece_count * self.exclusive, layout.piece_count)
            values = SlicedValues(gpu, place.stream, layout, problem.values, self._order, not problem.mutable)
            self._adopt(values, self._bind(values))
            place.wait()

    @property
    def workspace_bytes(self) -> int:
        held: list[Any] = [self._layout, self._scratch, *self._values.arrays]
        return sum(each.nbytes for each in held + [self._order, self._layout.pattern] * (self._order is not None))

    def refresh(self, stream: int) -> None:
        self._values.overwrite(self._source, stream)

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        old = self._values
        if not old.is_encoded:
            return super().stage(values, place, captured)
        new, misfit = old.in_the_same_encoding(values, place.stream)
        run = self._bind(new)  # while the GPU works
        if self._gpu.to_host(misfit)[0]:
            new = SlicedValues(self._gpu, place.stream, self._layout, values, self._order, may_encode=True)
            place.wait()  # the next values may be staged from these, on another stream
            run = self._bind(new)
        if captured and len(new.stored) > len(old.stored):
            raise InvalidValueError(
                f"the new values take {len(new.stored)} bytes, but a plan that is captured in a CUDA graph has packed "
                f"the old ones into {len(old.stored)}. Close that plan first, or make it with mutable=True."
            )

        def commit() -> None:
            if captured:
                for kept, taken in zip(old.arrays, new.arrays, strict=True):
                    kept[: len(taken)] = taken
                place.wait()  # as above
            else:
                self._adopt(new, run)
            self._gpu.hold_until_done((old, new), place.stream)

        return commit

    def _bind(self, values: SlicedValues) -> Run:
        gpu, layout, layouts, scratch = self._gpu, self._layout, self._layouts, self._scratch
        # Small matrices share one instance, since compiling another would cost more than it ever saves.
        is_large = outgrows_the_cache(gpu, layout.pattern.nbytes + self._source.nbytes)
        uses = (layout.uses if is_large else USES_ANY_COLUMNS) | USES_ENCODED_VALUES * values.is_encoded
        # Short slices wait for memory more than they compute, so resident warps are worth more than registers.
        blocks_to_fit = 8 if is_large and layout.pattern.mean_row < _SHORT_ROW else 6
        if layouts.y_dtype.kind == "c":
            blocks_to_fit = min(blocks_to_fit, 48 // layouts.y_dtype.itemsize)
        name = kernel("sliced", self._source.dtype, layouts.x_dtype, layouts.y_dtype, uses, blocks_to_fit)
        shape = values.slices, layout.slice_count, layout.pieces, layout.piece_count
        entries = layout.columns, values.stored, values.table.words, self._conjugated
        ahead = gpu.resident_threads // WARP
        return bind(gpu, name, layout.blocks, *shape, *entries, scratch.sums, scratch.counters, ahead)

    def _adopt(self, values: SlicedValues, run: Run) -> None:
        self._values, self.run, self.can_refresh = values, run, not values.is_encoded
        layout = self._layout
        nnz = layout.pattern.nnz
        self.description = (
            f"{layout.slice_count - layout.piece_count} slices of 32 rows and {layout.piece_count} pieces of long "
            f"rows, {layout.columns.nbytes / nnz:.2f} bytes a column and {values.stored.nbytes / nnz:.2f} a value"
        )
