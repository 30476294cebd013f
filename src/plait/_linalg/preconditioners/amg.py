"""`amg`: algebraic multigrid by smoothed aggregation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from plait._errors import InvalidValueError
from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Vector
from plait._linalg.multigrid.balancing import balanced, unbalanced_axis
from plait._linalg.multigrid.cycle import Cycle, spare_lengths
from plait._linalg.multigrid.hierarchy import Hierarchy, Level, TopLevel
from plait._linalg.multigrid.parts import matrices
from plait._linalg.multigrid.smoothing import CHEBYSHEV
from plait._linalg.preconditioners.preconditioner import Approximation, Preconditioner, made_from
from plait._linalg.setting import Setting, checked_count, work_dtype
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.hook import untraced
from plait._runtime.memory import format_bytes
from plait._runtime.places import Place

_LARGEST_BLOCK = 16  # rows or columns; a thread holds as many sums


def _block_size_of(pattern: Pattern) -> int:
    """The rows of a node have the same columns, but for some that a boundary condition has emptied."""
    for size in (6, 4, 3, 2):
        if pattern.shape[0] % size == 0 and pattern.mean_row >= 4 * size:
            firsts = pattern.indices.take(pattern.indptr[:-1] % pattern.nnz).reshape(-1, size)
            if ((firsts == firsts[:, :1]) & (firsts % size == 0)).mean() >= 0.8:
                return size
    return 1


class _Made(NamedTuple):
    hierarchy: Hierarchy | None  # None for an empty matrix
    mark: object
    adjoint: list[Level]  # once it is needed


class Multigrid(Approximation):
    title, is_costly, has_structure_of_values = "multigrid", True, True
    _axis: int | None = None  # along which it divides the matrix by its diagonal
    _factors: Array = None  # of that

    def __init__(self, a: SparseMatrix, device: int, modes: Dense | None = None, block_size: int | None = 1) -> None:
        """With no `block_size`, it takes the one that the pattern shows."""
        super().__init__(a, device)
        self._given, self._block_size, self._made = modes, block_size, _Made(None, None, [])

    def _take(self, a: SparseMatrix, setting: Setting) -> None:
        if not a.shape[0]:
            return
        place, storage, earlier = setting.place, a._view.storage, self._made.hierarchy
        size = self._block_size = self._block_size or _block_size_of(storage.pattern)
        in_blocks, random = partial(matrices(place).in_blocks, place, storage.pattern), cache(setting.noise)
        with np.errstate(all="ignore"):
            axis, factors, modes = self._axis, None, None if earlier else self._modes(place, size)
            known = earlier and earlier.levels[0].a.pattern
            if axis is None:
                blocks = in_blocks(storage.values, size, known)
                top = TopLevel.of(place, blocks, random, earlier)
                if not earlier and top.smoother is not CHEBYSHEV:
                    axis, known = unbalanced_axis(place, a), blocks.pattern
            if axis is not None:
                values, factors = balanced(place, a, axis)
                top = TopLevel.of(place, in_blocks(values, size, known), random, earlier)
                modes = modes / factors[:, None] if axis and self._given else modes
            hierarchy = Hierarchy(place, top, random, modes, earlier)
        if self._factors is None:
            self._axis, self._factors = axis, factors
        else:
            self._factors[...] = factors
        place.wait()  # another thread may apply it at once, on any stream
        self._made, self._given = _Made(hierarchy, object(), []), None

    def _modes(self, place: Place, size: int) -> Array:
        xp, wide, rows = place.xp, np.promote_types(self.dtype, float), self.shape[0]
        if not self._given:
            return None if size == 1 else xp.tile(xp.eye(size, dtype=wide), (rows // size, 1))
        with Place.on(place.device, self._given).allocating("reading near_nullspace"):
            modes = place.fetch(self._given).astype(wide, order="C").reshape(rows, -1)
            if not 0 < (largest := float(abs(modes).max())) < np.inf:
                raise InvalidValueError("near_nullspace has an infinity, a NaN or only zeros")
        return modes / largest

    @property
    def _levels(self) -> list[Level]:
        return hierarchy.levels if (hierarchy := self._made.hierarchy) else []

    @property
    def nbytes(self) -> int:
        """It counts the vectors of one cycle, and not the pattern that it shares with the matrix."""
        hierarchy, _, adjoint = self._made
        arrays = [*(hierarchy.arrays() if hierarchy else []), *(one for each in adjoint for one in each.arrays())]
        arrays += [] if self._factors is None else [self._factors]
        shared = [*map(id, self.matrix._view.storage.pattern.csr)]
        own = {id(each): int(each.nbytes) for each in arrays if id(each) not in shared}
        return sum(own.values()) + sum(spare_lengths(self._levels)) * self.dtype.itemsize

    def describe(self) -> str:
        return f"multigrid of {len(self._levels)} level" + "s" * (len(self._levels) != 1)

    def details(self) -> list[str]:
        if not (hierarchy := self._made.hierarchy):
            return []
        levels, lines = hierarchy.levels, [f"{'Level':>5}{'Rows':>13}{'Entries':>15}"]
        notes = ["" if each.is_smoothed else "plain aggregates" for each in hierarchy.coarsenings]
        notes.append("dense inverse" if levels[-1].inverse else "only smoothed")
        for number, ((a, *_), note) in enumerate(zip(levels, notes, strict=True)):
            remarks = ", ".join(filter(None, [f"blocks of {a.block[0]}" * (a.block[0] > 1), note]))
            lines.append(f"{number:>5}{a.shape[0]:>13,}{a.values.size:>15,}  {remarks}".rstrip())
        return [
            *lines,
            f"Operator complexity: {sum(each.a.values.size for each in levels) / max(self.matrix.nnz, 1):.2f}",
            f"Smoother: {hierarchy.smoother.title}, two sweeps before and after",
            *([] if self._axis is None else [f"Scaled: the {('rows', 'columns')[self._axis]}, by the diagonal"]),
            f"Memory: {format_bytes(self.nbytes)}",
        ]

    def _current(self, is_adjoint: bool, place: Place) -> tuple[Sequence[Level], Hashable]:
        hierarchy, mark, adjoint = self._made
        levels = hierarchy.levels if hierarchy else []
        if is_adjoint and not adjoint:
            made = [each.adjoint(place) for each in levels]
            place.wait()
            adjoint += [] if adjoint else made  # another thread may be using its own already
        return adjoint if is_adjoint else levels, mark

    def record(self, x: Vector, y: Vector, is_adjoint: bool = False) -> None:
        hierarchy = self._made.hierarchy
        smoother = hierarchy.smoother if hierarchy else CHEBYSHEV
        make = partial(Cycle, self, partial(self._current, is_adjoint), smoother, len(self._levels))
        run = x.recording
        cycle = run.once((self, is_adjoint), make)
        if self._axis is None:
            cycle(x, y)
        elif self._axis != is_adjoint:
            y.set_product(run.given(self._factors), cycle(x))
        else:
            (scaled := run.vector(x.length)).set_product(run.given(self._factors), x)
            cycle(scaled, y)

    def adjoint(self) -> Operator:
        return self.recorded_by(partial(self.record, is_adjoint=True))


@untraced
def amg(A: Any, near_nullspace: Any = None, block_size: int = 1, *, device: Any = None) -> Preconditioner:
    """Gives a V-cycle of smoothed aggregation, for a matrix like those of diffusion and elasticity.

    Each node has `block_size` neighbouring rows. The columns of `near_nullspace` are the vectors that A nearly takes to
    zero, such as the rigid-body modes. By default they are a constant for each of a node's unknowns.
    """

    def make(a: SparseMatrix, device: int) -> Approximation:
        rows, size = a.shape[0], checked_count(block_size, "block_size", 1, least=1)
        if size > _LARGEST_BLOCK or rows % size:
            raise InvalidValueError(f"block_size={size} must divide A's {rows} rows, and be at most {_LARGEST_BLOCK}")
        if modes := None if near_nullspace is None else describe(near_nullspace, "near_nullspace"):
            if modes.shape not in [(rows,), *((rows, width + 1) for width in range(_LARGEST_BLOCK))]:
                raise InvalidValueError(
                    f"near_nullspace must have shape ({rows},), or ({rows}, k) with k from 1 to {_LARGEST_BLOCK}, but "
                    f"it has shape {modes.shape}"
                )
            if work_dtype(modes.dtype).kind == "c" and a.dtype.kind != "c":
                raise InvalidValueError("near_nullspace is complex, but A is real; pass its real and imaginary parts")
        return Multigrid(a, device, modes, size)

    return made_from(A, device, make)
