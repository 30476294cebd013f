"""Finds how a contraction can be one batched matrix product, with the fewest bytes copied."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from plait._backends.shared.contractions.copies import packed
from plait._problems.step import ALIGN, Mode, Step, by_stride, merged, volume
from plait._runtime.arrays import ALIGNMENT

_A, _B, _C = range(3)
_UNIT = Mode(1, (0, 0, 0))
# To loop over a mode is worse than a copy if it leaves fewer lines, or fewer than a quarter of the other side's.
_FEWEST_LINES, _ALWAYS_ENOUGH_LINES = 32, 256


class Matrix(NamedTuple):
    """This describes a matrix as BLAS sees one: column-major, or else the transpose of that."""

    transposed: bool
    leading: int


class Gemm(NamedTuple):
    """C = A B, where C is column-major."""

    swapped: bool  # whether A is the step's second input
    rows: int
    columns: int
    terms: int
    matrices: tuple[Matrix, ...]
    batch: Mode


def as_gemm(step: Step) -> Gemm | None:
    """Gives the step as one batched matrix product, or None if strides or a conjugate forbid it."""
    groups = step.groups
    rows, columns, batches = (merged(by_stride(modes, _C)) for modes in (groups.rows, groups.columns, groups.batches))
    terms = merged(by_stride(groups.terms, _A))
    if len(terms) > 1 or len(rows[1:] + columns[1:] + batches) > 1:
        return None
    for row in rows or [_UNIT]:
        for column in columns or [_UNIT]:
            others = [mode for mode in rows + columns if mode is not row and mode is not column]
            left, other_side = (row, column) if len(rows) > 1 else (column, row)
            if others and left.extent < min(max(other_side.extent // 4, _FEWEST_LINES), _ALWAYS_ENOUGH_LINES):
                continue
            if gemm := _oriented(step, row, column, *terms or [_UNIT], *others + batches or [_UNIT]):
                return gemm
    return None


def _oriented(step: Step, row: Mode, column: Mode, term: Mode, batch: Mode) -> Gemm | None:
    for swapped, (down, across) in enumerate([(row, column), (column, row)]):
        left, right = (_B, _A) if swapped else (_A, _B)
        layouts = [(left, down, term), (right, term, across), (_C, down, across)]
        matrices = [_matrix(step, *layout) for layout in layouts]
        found = tuple(matrix for matrix in matrices if matrix)
        if len(found) == 3 and not found[_C].transposed and min(batch.strides) >= 0:
            strides = batch.strides[left], batch.strides[right], batch.strides[_C]
            return Gemm(bool(swapped), down.extent, across.extent, term.extent, found, Mode(batch.extent, strides))
    return None


def _matrix(step: Step, tensor: int, down: Mode, across: Mode) -> Matrix | None:
    for transposed, (inner, outer) in enumerate([(down, across), (across, down)]):
        leading = outer.strides[tensor] if outer.extent > 1 else inner.extent
        conjugates = transposed or not step.tensors[tensor].conjugated  # BLAS has no conjugate without a transpose
        if (inner.extent == 1 or inner.strides[tensor] == 1) and inner.extent <= leading < 2**31 and conjugates:
            return Matrix(bool(transposed), leading)
    return None


class Product(NamedTuple):
    """This is a step as a batched product, after the copies that `with_copies` takes."""

    copies: dict[int, list[int]]
    on_copies: Step
    gemm: Gemm

    @property
    def alignment(self) -> int:
        """Every line of the inputs starts on so many bytes, up to 16."""
        step, gemm = self.on_copies, self.gemm
        jumps = math.gcd(*(matrix.leading for matrix in gemm.matrices[:_C]), *gemm.batch.strides[:_C])
        return math.gcd(jumps * step.dtype.itemsize, *(kind.alignment for kind in step.tensors[:_C]), ALIGNMENT)


def products(step: Step, aligned: bool = False) -> Iterator[Product]:
    """Gives the step as a product after each choice of copies, cheapest first. `aligned` pads the copies' lines."""
    if max(step.sizes) >= 2**31:
        return
    choices = [chosen for count in range(4) for chosen in combinations((_A, _B, _C), count)]
    for chosen in sorted(choices, key=lambda chosen: copied_bytes(step, chosen)):
        copies = {tensor: _packed_order(step, tensor, chosen, aligned) for tensor in chosen}
        if gemm := as_gemm(on_copies := packed(step, copies)):
            yield Product(copies, on_copies, gemm)


def cheapest_copies(step: Step) -> dict[int, list[int]] | None:
    return next((product.copies for product in products(step)), None)


def _own_groups(step: Step, tensor: int) -> list[tuple[list[Mode], tuple[int, ...]]]:
    """Gives a tensor's two matrix dimensions and its batches, each with the tensors that share it."""
    rows, columns, terms, batches = step.groups
    shared = [(rows, (_A, _C)), (columns, (_B, _C)), (terms, (_A, _B)), (batches, (_A, _B, _C))]
    return [(modes, owners) for modes, owners in shared if tensor in owners]


def copied_bytes(step: Step, tensors: tuple[int, ...]) -> int:
    sizes = [volume(mode for modes, _ in _own_groups(step, tensor) for mode in modes) for tensor in tensors]
    return sum(sizes) * step.dtype.itemsize


def _packed_order(step: Step, tensor: int, copied: tuple[int, ...], aligned: bool) -> list[int]:
    """Orders a copy's modes: each group as in a tensor that stays, and first the group of its own fastest mode."""
    groups = _own_groups(step, tensor)
    if step.modes_of(tensor)[:1] and step.modes_of(tensor)[0] in groups[1][0]:
        groups[:2] = groups[1::-1]
    order: list[int] = []
    for modes, owners in groups:
        leader = max(owners, key=lambda owner: (owner not in copied, step.bytes_of(owner)))
        places = [place for place, mode in enumerate(step.modes) if mode in modes]
        order += sorted(places, key=lambda place: abs(step.modes[place].strides[leader])) + [ALIGN] * aligned
    return order
