"""Finds how a contraction can be one batched matrix product, with the fewest bytes copied."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, islice
from typing import NamedTuple

from plait._backends.shared.contractions.staging import packed
from plait._core.cost_model import COPYING_SHARE
from plait._problems.step import ALIGN, Mode, Step, by_stride, merged, overlapped, rounded_up, volume
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.halves import is_half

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


def cheapest_copies(step: Step) -> dict[int, list[int]] | None:
    """Gives the cheapest copies that make the step a batched product, as `with_copies` takes them, or None."""
    return next((copies for copies, _, _ in _products(step, aligned=False)), None)


def _products(step: Step, aligned: bool) -> Iterator[tuple[dict[int, list[int]], Step, Gemm]]:
    """Gives all the copies that make the step a batched product, cheapest first, with the step on them."""
    choices = [chosen for count in range(4) for chosen in combinations((_A, _B, _C), count)]
    for chosen in sorted(choices, key=lambda chosen: copied_bytes(step, chosen)):
        copies = {tensor: _packed_order(step, tensor, chosen, aligned) for tensor in chosen}
        if gemm := as_gemm(on_copies := packed(step, copies)):
            yield copies, on_copies, gemm


def _alignment(step: Step, gemm: Gemm) -> int:
    """Gives the bytes on which every line of the inputs starts, up to 16."""
    jumps = math.gcd(*(matrix.leading for matrix in gemm.matrices[:_C]), *gemm.batch.strides[:_C])
    return math.gcd(jumps * step.dtype.itemsize, *(kind.alignment for kind in step.tensors[:_C]), ALIGNMENT)


class Route(NamedTuple):
    name: str
    copies: dict[int, list[int]]
    seconds: float


@lru_cache(maxsize=1)  # plait's own kernels ask first, to know whom they must beat
def routes(step: Step) -> list[Route]:
    """Gives the ways in which cuBLAS could run the step, fastest first."""
    if max(step.sizes) >= 2**31:
        return []
    found: list[Route] = []

    def add_first(name: str, products: Iterator[tuple[dict[int, list[int]], Step, Gemm]]) -> None:
        for copies, on_copies, gemm in islice(products, 1):
            found.append(Route(name, copies, _seconds(step, on_copies, gemm, copies)))

    products = _products(step, aligned=False)
    if not (first := next(products, None)):
        return []
    add_first("gemm", iter([first]))
    _, on_copies, gemm = first
    if gemm.batch.extent > step.sizes[3]:  # a copy may cost less than a loop over a mode
        add_first("whole gemm", (each for each in products if each[2].batch.extent == step.sizes[3]))
    if is_half(step.dtype) and _alignment(on_copies, gemm) < ALIGNMENT:  # halves have much faster kernels for that
        add_first("aligned gemm", (each for each in _products(step, True) if _alignment(*each[1:]) == ALIGNMENT))
    return sorted(found, key=lambda route: route.seconds)


P = dict(launch=2.7, el=0.44, cmem=0.78, base=3.5, mem=1.4, hmem=2.4, rate=1.2, feed=0.48, hal=0.92, ovh=27.0, serial=31.0, split=380.0, fsplit=710.0, hserial=25.0, hovh=29.0)


def _seconds(given: Step, step: Step, gemm: Gemm, copies: dict[int, list[int]]) -> float:
    gpu, h, itemsize = step.gpu, "h" * is_half(step.dtype), step.dtype.itemsize
    nbytes = sum(copied_bytes(step, (t,)) * (1.15 if given.places_of(t)[:1] != step.places_of(t)[:1] else 1) * (2 if ALIGN in copies[t] else 1) for t in copies)
    copying = overlapped(P["cmem"] * nbytes / (COPYING_SHARE * gpu.bytes_a_second), nbytes / itemsize * P["el"] / gpu.multiprocessors / gpu.cycles_a_second)
    batches, narrow, wide = gemm.batch.extent, min(gemm.rows, gemm.columns), max(gemm.rows, gemm.columns)
    products = wide * gemm.terms
    if narrow > 1:
        products = rounded_up(wide, 32 if itemsize == 16 else 64) * rounded_up(narrow, 32) * (gemm.terms + P[h + "ovh"] * 4 / itemsize)
    misalignment = ALIGNMENT / _alignment(step, gemm) if h else 1
    busy = batches * products * (P["rate"] / gpu.products_a_second(step.dtype) + (misalignment > 1) * misalignment ** P["hal"] * P["feed"] / 1000 / gpu.multiprocessors / gpu.cycles_a_second)
    serial = (gemm.terms * P["serial"] if batches > 1 else gemm.terms * P["hserial"] if h else gemm.terms**.5 * P["split" if step.dtype.char in "dD" else "fsplit"]) / gpu.cycles_a_second
    return (P["base"] + len(copies) * P["launch"]) * 1e-6 + copying + overlapped(busy, P["hmem" if misalignment > 1 else "mem"] * step.least_seconds_of_each[1], serial)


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
