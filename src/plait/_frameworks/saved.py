"""What a backward pass keeps of a sparse operand, and the way of a gradient from a view to the stored values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from plait._frameworks.arrays import Arrays
from plait._matrix.derived.csr import Step
from plait._matrix.derived.selection import Rule
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._matrix.siblings import Family
from plait._ops.add import add
from plait._runtime.numbers.sparse_types import named_dtype
from plait._runtime.places import Place


class Saved(ABC):
    arrays: Arrays
    family: Family | None = None

    def __init__(self, matrix: SparseMatrix) -> None:
        view, storage = matrix._any_view, matrix._any_view.storage
        self._pattern, self._assembly, self._device = storage.pattern, storage.assembly, storage.device
        self._view, self.batch, self.is_transposed, self.parts = (
            view.on(None),
            storage.batch,
            view.transposed,
            view.parts,
        )

    @abstractmethod
    def _ones(self, pattern: Pattern) -> SparseMatrix:
        """Gives ones in float32, which never widens a gradient's type beyond that of its sums."""

    @abstractmethod
    def _values_of(self, matrix: SparseMatrix) -> Any: ...

    def _beside_pattern(self, gradient: Any) -> Any:
        """Moves it to the pattern's device, unless the framework does that."""
        return gradient

    def _parts(self) -> tuple[Place, list[Step]]:
        stored = self._ones(self._pattern)._any_view.storage
        stored.assembly = self._assembly
        return (place := stored.place()), self._view.on(stored).steps_of_parts(place, stored)

    def entries(self) -> Pattern:
        """Gives the view's pattern, before its transposition."""
        return self._parts()[1][-1].selection.pattern if self.parts else self._pattern

    def mask(self) -> SparseMatrix:
        """Gives ones at those entries. For a batch it is one too, with leading axes of one element."""
        return self._ones(self.entries())

    def gradient_of_entries(self, found: SparseMatrix) -> Any:
        """Gives the stored values' gradient. `found` has the view's, at some or all of the mask's entries."""
        if found.nnz != self.entries().nnz:
            found = add(found, self.mask(), beta=0)
        return self.gradient_of_values(self._values_of(found))

    def gradient_of_values(self, gradient: Any) -> Any:
        """Gives the stored values' gradient, from an array with the view's at all of the mask's entries."""
        view, arrays = self._view, self.arrays
        gradient = gradient if view.scale == 1 else gradient * view.scale.conjugate()
        gradient = gradient.conj() if view.conjugated else gradient
        if not view.parts:
            return gradient
        gradient, (place, parts) = self._beside_pattern(gradient), self._parts()
        counts = [self._pattern.nnz, *(part.selection.pattern.nnz for part in parts)]
        for count, (selection, _, scale, _), part in reversed([*zip(counts, parts, view.parts, strict=False)]):
            order, rules = selection.order, selection.rules
            if rules is not None:
                rules, where = arrays.constant(place, rules), arrays.xp.where
                real_part = arrays.cast(gradient.real, named_dtype(gradient.dtype))
                gradient = where(rules == Rule.CONJUGATE.value, gradient.conj(), gradient)
                gradient = where(rules == Rule.ONE.value, 0, where(rules == Rule.REAL_PART.value, real_part, gradient))
            gradient = gradient if scale == 1 else gradient * scale.conjugate()
            if part.kind == "assembly":
                entries = self._pattern.entries_of_source(place, order, selection.starts)
                gradient = arrays.taken(gradient, arrays.constant(place, entries))
            elif order is not None:  # at most two entries come from one value, so the order of the sum has no say
                length = max(count, 1)  # a unit diagonal may select from none
                gradient = arrays.summed_at(gradient, arrays.constant(place, order), length)[..., :count]
        return gradient
