"""What a `SparseMatrix` stands for: parts of a storage, and then maybe transposed, conjugated and scaled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from plait._errors import InvalidValueError
from plait._matrix.derived.conversion import converted
from plait._matrix.derived.csr import DerivedCsr, Step
from plait._matrix.derived.selection import Kind, Selection, has_transpose, select
from plait._matrix.pattern import Pattern
from plait._matrix.storage import Storage
from plait._runtime.arrays import DType
from plait._runtime.numbers.scalars import Scalar, plain_scalar, scaled_dtype
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place


class Part(NamedTuple):
    """A part is a triangle, its mirroring, the diagonal or a given selection of what precedes it times `scale`.

    The first may be the assembly of values that are stored in the order of the matrix's source.
    """

    kind: Kind | Selection
    lower: bool
    dtype: DType
    scale: Scalar


@dataclass(eq=False, slots=True)
class View:
    """A view never changes. It is not frozen only because that would make it four times as slow to make."""

    storage: Storage
    shape: tuple[int, int]
    dtype: DType
    transposed: bool = False
    conjugated: bool = False  # only ever of complex values
    scale: Scalar = 1.0
    parts: tuple[Part, ...] = ()

    @property
    def is_plain(self) -> bool:
        changed = self.transposed or self.conjugated or self.parts or self.scale != 1
        return not changed and self.dtype == self.storage.dtype

    @property
    def is_whole(self) -> bool:
        """Says whether it is no view to the user: it is plain, or only assembles the values."""
        changed = self.transposed or self.conjugated or self.scale != 1 or self.dtype != self.storage.dtype
        return not changed and (not self.parts or self.parts[-1].kind == "assembly")

    def whole_storage(self, wanted: str) -> Storage:
        if not self.is_whole:
            raise InvalidValueError(
                f"a view has no arrays of its own, so no `{wanted}`; use the matrix that it was taken from, "
                "or make a matrix of the view with plait.matrix or .copy()"
            )
        return self.storage

    @property
    def _parts_dtype(self) -> DType:
        return self.parts[-1].dtype if self.parts else self.storage.dtype

    def transpose(self) -> View:
        shape = self.shape[1], self.shape[0]
        return View(self.storage, shape, self.dtype, not self.transposed, self.conjugated, self.scale, self.parts)

    def conjugate(self) -> View:
        conjugated, scale = self._parts_dtype.kind == "c" and not self.conjugated, self.scale.conjugate()
        return View(self.storage, self.shape, self.dtype, self.transposed, conjugated, scale, self.parts)

    def adjoint(self) -> View:
        return self.transpose().conjugate() if self.dtype.kind == "c" else self.transpose()

    def on(self, storage: Any) -> View:
        """Gives the same view of another storage."""
        return View(storage, self.shape, self.dtype, self.transposed, self.conjugated, self.scale, self.parts)

    def times(self, factor: Any, unrounded: Scalar | None = None) -> View:
        """Gives this view times `factor`. If the factor has lost digits to its type, `unrounded` is its full value."""
        scale = self.scale * plain_scalar(factor if unrounded is None else unrounded, "the factor")
        return replace(self, scale=scale, dtype=scaled_dtype(self.dtype, factor))

    def widen(self) -> View:
        return replace(self, dtype=sum_dtype(self.dtype))

    def part(self, kind: Kind, side: object) -> View:
        if not isinstance(side, str) or side not in ("lower", "upper"):
            raise InvalidValueError(f"{side!r} names no triangle; pass 'lower' or 'upper'")
        if kind in ("symmetric", "hermitian") and self.shape[0] != self.shape[1]:
            raise InvalidValueError(f"only a square matrix can be {kind}, but this one has shape {self.shape}")
        lower = (side == "lower") != self.transposed
        # The scale must not reach a unit diagonal, and the mirror image needs its conjugate.
        if self.scale != 1 and (kind == "unit triangle" or (kind == "hermitian" and self.scale.imag)):
            inner = self.scale.conjugate() if self.conjugated else self.scale
            return replace(self, scale=1.0, parts=(*self.parts, Part(kind, lower, sum_dtype(self.dtype), inner)))
        if kind == "hermitian" and self._parts_dtype.kind != "c":
            kind = "symmetric"
        return replace(self, parts=(*self.parts, Part(kind, lower, self._parts_dtype, 1.0)))

    def assembled(self) -> View:
        return replace(self, parts=(Part("assembly", False, self.dtype, 1.0),))

    def selecting(self, selection: Selection) -> View:
        """Gives a view of `selection`, which is among the untransposed entries and lies where the view will be used."""
        return replace(self, parts=(*self.parts, Part(selection, False, self._parts_dtype, 1.0)))

    def steps_of_parts(self, place: Place, storage: Storage) -> list[Step]:
        """Gives a step for each of the view's parts. `storage` is this view's, or its replica at `place`."""
        steps: list[Step] = []
        for kind, lower, dtype, scale in self.parts:
            if kind == "assembly":
                kind = Selection(storage.pattern, storage.assembly.order, None, storage.assembly.starts)
            elif isinstance(kind, str):
                kind = select(place, _last_pattern(storage, steps), kind, lower, keep=self.storage.changes_externally)
            steps.append(Step(kind, dtype, scale))
        return steps

    def steps(self, place: Place, storage: Storage, dtype: DType, scaled: bool) -> list[Step]:
        """Gives the steps for all that this view does, but for its final scaling only if `scaled`."""
        steps = self.steps_of_parts(place, storage)
        pattern = _last_pattern(storage, steps)
        last = (
            select(place, pattern, "transpose", keep=self.storage.changes_externally)
            if self.transposed
            else Selection(pattern)
        )
        scale = 1.0 if not scaled else self.scale.conjugate() if self.conjugated else self.scale
        return [*steps, Step(last, dtype, scale, self.conjugated)]

    def pattern_of_parts(self, place: Place, storage: Storage) -> Pattern:
        """Gives the pattern that the view's parts leave, before any transposition."""
        return _last_pattern(storage, self.steps_of_parts(place, storage))

    def count_entries(self) -> int:
        return self.pattern_of_parts(self.storage.place(), self.storage).nnz if self.parts else self.storage.nnz

    def materialize(self, dtype: DType) -> Storage:
        """Gives a new storage, on the same device, that holds what this view stands for."""
        storage, place = self.storage, self.storage.place()
        with storage.reading(place, "copying a view"):
            csr = DerivedCsr(
                place, storage.pattern, storage.values, self.steps(place, storage, self.dtype, scaled=True)
            )
            values = csr.values.copy() if csr.values is storage.values else csr.values
            if place.gpu:
                storage.usage.share()
            values, assembly = converted(place, values, dtype), storage.assembly if self.is_whole else None
            return Storage(place, csr.pattern, values, assembly, queued=True, shared_pattern=True)

    def copy_to(self, place: Place, dtype: DType) -> Storage:
        """Gives a storage at `place` that shares nothing with this view's, and is complete when the call returns."""
        storage = self.storage
        is_transposed_here = self.transposed and not self.parts and place.device == storage.device
        if not is_transposed_here or storage.changes_externally or has_transpose(storage.pattern):
            return (storage if self.is_plain else self.materialize(dtype)).copy_to(place, dtype)
        with storage.reading(place, "transposing a matrix"):  # no one else wants the new arrays, so they need no copy
            pattern, values = storage.pattern.transposed(place, storage.values)
            scale = self.scale.conjugate() if self.conjugated else self.scale
            values = converted(place, values, self.dtype, scale, self.conjugated)
            return Storage(place, pattern, converted(place, values, dtype))

    def spelled(self, name: str) -> str:
        """Writes the view as a user would for a matrix of that name, without its final scaling."""
        for kind, lower, _, scale in self.parts:
            if isinstance(kind, Selection) or kind == "assembly":
                continue
            side, unit = "lower" if lower else "upper", ", unit_diagonal=True" * (kind == "unit triangle")
            arguments = "" if kind == "diagonal" else f"'{side}'{unit}"
            name = f"{name if scale == 1 else f'({scale} * {name})'}.{kind.removeprefix('unit ')}({arguments})"
        return name + ("", ".conj()", ".T", ".H")[2 * self.transposed + self.conjugated]


def _last_pattern(storage: Storage, steps: list[Step]) -> Pattern:
    return steps[-1].selection.pattern if steps else storage.pattern
