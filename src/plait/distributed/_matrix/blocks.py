"""Splits a rank's rows in two: the entries in the columns whose part of x it holds, and the few in others'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from plait._matrix.matrix import SparseMatrix
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array, Dense
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype
from plait._runtime.places import Place
from plait.distributed._ranks.exchange import Exchange, Span, spans_of
from plait.distributed._ranks.team import Team

_DOING = "distributed.matrix"


class Stages(NamedTuple):
    """These stages are a rank's product: y = own @ x, while before @ x[take] is sent; y[put] += after @ what came."""

    own: SparseMatrix
    take: Array
    before: SparseMatrix | None
    sends: Sequence[Span]
    receives: Sequence[Span]
    after: SparseMatrix
    put: Array

    def conjugated(self) -> Stages:
        before = None if self.before is None else self.before.conj()
        return self._replace(own=self.own.conj(), before=before, after=self.after.conj())

    def scaled(self, scale: Callable[[SparseMatrix], SparseMatrix]) -> Stages:
        """Scales what has arrived, not what is sent, so that a rank's scalars act on its own result alone."""
        return self._replace(own=scale(self.own), after=scale(self.after))


class Blocks:
    """The outer block has only the rows and columns with an entry, so nothing here is as long as the whole of x."""

    def __init__(self, team: Team, rows: Storage, column_starts: Sequence[int]) -> None:
        """All ranks call this together. `column_starts` has each rank's first column, and then the end."""
        first, end = column_starts[team.rank : team.rank + 2]
        with team.collective_errors(_DOING), (place := rows.place()).allocating("splitting a matrix's rows"):
            needed, outer_rows = self._split(place, rows, first, end)
        self.assembly, self.nnz = rows.assembly, rows.nnz
        wanted = np.diff(np.searchsorted(needed, column_starts)).tolist()
        receives, sends = spans_of(wanted), spans_of(team.comm.alltoall(wanted))
        with team.collective_errors(_DOING):
            requests = Exchange(team, Place(), needed, receives, sends)
        with requests.running():
            pass
        with team.collective_errors(_DOING), place.allocating("splitting a matrix's rows"):
            asked = requests.received() - first
            targets, collect = self._collector(asked)
            self.forward = Stages(self._own, place.bring(asked), None, sends, receives, self._outer, outer_rows)
            self.backward = Stages(
                self._own.T, outer_rows, self._outer.T, receives, sends, collect, place.bring(targets)
            )
            place.wait()

    def _split(self, place: Place, rows: Storage, first: int, end: int) -> tuple[Array, Array]:
        """Gives the other ranks' columns that the rows have, on the host, and the rows that have any."""
        xp, indptr, indices = place.xp, rows.pattern.indptr, rows.pattern.indices
        is_own = (indices >= first) & (indices < end)
        self._outer_entries = outer = xp.flatnonzero(~is_own)
        outer_before = xp.searchsorted(outer, indptr.astype(outer.dtype))
        own_indices = indices[is_own]
        own_indices -= first
        self._own = SparseMatrix.from_csr(
            indptr - outer_before, own_indices, rows.values[is_own], (len(indptr) - 1, end - first), copy=False
        )
        outer_rows = xp.flatnonzero(outer_before[1:] > outer_before[:-1])
        needed = xp.unique(outer_indices := indices[outer])
        self._outer = SparseMatrix.from_csr(
            xp.concatenate([outer_before[outer_rows], outer_before[-1:]]),
            xp.searchsorted(needed, outer_indices),
            rows.values[outer],
            (len(outer_rows), len(needed)),
        )
        return (place.gpu.to_host(needed) if place.gpu else needed).astype(np.int64), outer_rows

    def _collector(self, asked: Array) -> tuple[Array, SparseMatrix]:
        """Gives the entries of y that others add to in a transposed product, and a matrix of ones that sums them."""
        targets, target_of = np.unique(asked, return_inverse=True)
        ones = np.ones(len(asked), real_dtype(sum_dtype(self._own.dtype)))
        shape = len(targets), len(asked)
        return targets, SparseMatrix.from_coo(target_of, np.arange(len(asked)), ones, shape, device=self._own.device)

    def staged(self, place: Place, data: Dense, assembling: bool) -> Callable[[], None]:
        """Splits new values, and gives the function that sets them. Call both while `allocating`."""
        values = place.fetch(data)
        if assembling:
            values = self.assembly.apply(place, values, self._own.dtype)
        is_own = place.xp.ones(self.nnz, bool)
        is_own[self._outer_entries] = False
        own, outer = values[is_own], values[self._outer_entries]
        place.finish_reading(data)
        if place.gpu:  # the matrix may be dropped before this stream gets here
            place.gpu.hold_until_done(self, place.stream)
        return partial(self._set_values, own, outer)

    def staged_copies(self, change: Callable[[SparseMatrix], SparseMatrix]) -> Callable[[], None]:
        """Acts as `staged`, for the values that `change` gives to a copy of each block."""
        return partial(self._set_values, *(change(copy(block)).values for block in (self._own, self._outer)))

    def _set_values(self, own: Array, outer: Array) -> None:
        self._own.set_values(own)
        self._outer.set_values(outer)
