"""CSR arrays as a kernel needs them: the matrix's own where they will do, else a copy that can be made anew."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from plait._matrix.derived.conversion import selecting_launch, summed
from plait._matrix.derived.selection import Rule, Selection
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place


class Step(NamedTuple):
    """A step selects values, converts them, scales them, applies the selection's rules, and conjugates."""

    selection: Selection
    dtype: DType
    scale: Scalar = 1.0
    conjugate: bool = False

    def changes(self, dtype: DType) -> bool:
        selects = self.selection.order is not None or self.selection.rules is not None
        return selects or self.conjugate or self.scale != 1 or self.dtype != dtype


class DerivedCsr:
    def __init__(
        self,
        place: Place,
        pattern: Pattern,
        source: Array,
        steps: Iterable[Step],
        alignment: int = 1,
        filled: bool = True,
    ):
        """Applies `steps` to `source`. On a GPU, `values` is contiguous, has that alignment, and stays where it is.
        Unless `filled`, it is of no use before a `refresh`, and on the host only `of` is.
        """
        self._selections: list[Selection] = []  # while these are held, others share them
        self._steps: list[Step] = []
        self.pattern, dtype = pattern, source.dtype
        for step in steps:
            self._selections.append(step.selection)
            if step.changes(dtype):
                self._steps.append(step)
            self.pattern, dtype = step.selection.pattern, step.dtype
        gpu = place.gpu
        if gpu and not self._steps and (not source.flags.c_contiguous or gpu.address(source) % alignment):
            self._steps.append(Step(Selection(pattern), dtype))

        arrays = [source]
        self._launches: list[Callable[[int], None]] = []
        if self._steps and (filled or gpu):
            with place.allocating("copying a matrix's values"):
                arrays, self._launches = _compute(place, self._steps, source, filled)
                place.wait()
        self.values = arrays[-1]
        self._addressed = arrays if gpu else []  # by the launches
        self.workspace_bytes: int = sum(each.nbytes for each in (*arrays[1:], *self._selections))

    @property
    def is_a_copy(self) -> bool:
        return bool(self._steps)

    def of(self, source: Array, place: Place) -> Array:
        """Gives what `values` would be for another source. Call while `allocating`."""
        return _compute(place, self._steps, source, filled=True)[0][-1]

    def refresh(self, stream: int) -> None:
        """Queues the launches that make `values` anew from what the source then holds. The host has none."""
        for launch in self._launches:
            launch(stream)


def after_steps(place: Place, source: Array, steps: Iterable[Step]) -> Array:
    """Applies `steps` once, to a vector or to a row for each matrix of a batch. Call while `allocating`."""
    for step in steps:
        source = _compute(place, [step], source, filled=True)[0][-1] if step.changes(source.dtype) else source
    return source


def _compute(
    place: Place, steps: list[Step], source: Array, filled: bool
) -> tuple[list[Array], list[Callable[[int], None]]]:
    arrays, launches = [source], []
    for step in steps:
        if not place.gpu:
            arrays = [source, _apply_on_host(step, arrays[-1])]
            continue
        before, selection = arrays[-1], step.selection
        arrays.append(after := place.xp.empty((*source.shape[:-1], selection.pattern.nnz), step.dtype))
        if after.size:
            fields = [selection.order, selection.starts, selection.rules]
            launches.append(selecting_launch(place.gpu, after, before, fields, step.scale, step.conjugate))
            if filled:
                launches[-1](place.stream)
    return arrays, launches


def _apply_on_host(step: Step, source: Array) -> Array:
    order, rules, starts = step.selection.order, step.selection.rules, step.selection.starts
    dtype = step.dtype if step.scale == 1 else sum_dtype(step.dtype)
    if order is None:
        values = source.astype(dtype)
    elif starts is not None:
        values = summed(Place(), source, dtype, order, starts)
    elif source.shape[-1]:
        values = source.take(order, axis=-1).astype(dtype, copy=False)
    else:  # only a unit diagonal selects from no values
        values = np.ones((*source.shape[:-1], len(order)), dtype)
    values = scale_in_place(values, step.scale).astype(step.dtype, copy=False)
    is_complex = step.dtype.kind == "c"
    if rules is not None:
        if is_complex:
            np.conjugate(values, out=values, where=rules == Rule.CONJUGATE)
            values.imag[..., rules == Rule.REAL_PART] = 0
        values[..., rules == Rule.ONE] = 1
    return np.conjugate(values, out=values) if step.conjugate and is_complex else values
