"""Takes in each rank's rows, and settles which rank holds which part of x and of the result."""

from __future__ import annotations

import operator
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

from plait._errors import InvalidTypeError, InvalidValueError
from plait._matrix.building.foreign import raw_arrays
from plait._matrix.building.ingest import described, ingest
from plait._matrix.matrix import SparseMatrix, matrix
from plait._matrix.storage import Storage
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import named_dtype
from plait.distributed._ranks.team import Team, checked_comm, even_share

_DOING = "distributed.matrix"


class Partition(NamedTuple):
    """Each list has every rank's first index, and then the end."""

    row_starts: list[int]
    column_starts: list[int]
    nnz: int

    def transposed(self) -> Partition:
        return Partition(self.column_starts, self.row_starts, self.nnz)


def share(count: int, *, comm: Any = None) -> slice:
    """Gives this rank's part when `count` items are split evenly, in the order of the ranks. It is not collective."""
    comm = checked_comm(comm)
    with suppress(TypeError):
        if (whole := operator.index(count)) >= 0:
            return even_share(whole, comm.rank, comm.size)
    raise InvalidValueError(f"share takes a number of items, such as a matrix's rows, but got {count!r}")


def take_in(team: Team, rows: Any, own_columns: Any, device: Any, dtype: Any) -> tuple[Storage, Partition]:
    """Reads this rank's rows, with all ranks together. The storage may share the user's arrays."""
    with team.collective_errors(_DOING) as facts:
        storage = _storage_of(team, rows, device, dtype)
        height, width = storage.pattern.shape
        bounds = None if own_columns is None else _bounds(own_columns, width)
        facts["the number of columns (each gives its rows at their full width)"] = width
        facts["own_columns"] = "none" if bounds is None else "a slice"
        facts["dtype="] = dtype if dtype is None else storage.dtype.name
    everyones = team.comm.allgather((height, storage.nnz, storage.dtype.name, bounds))
    heights, counts, dtypes, all_bounds = zip(*everyones, strict=True)
    with team.collective_errors(_DOING):
        # A rank with no entries often has float64 only by default.
        common = common_dtype(map(named_dtype, [each for each, n in zip(dtypes, counts, strict=True) if n] or dtypes))
        if common != storage.dtype:
            storage = _converted(storage, common)
        row_starts = [0, *accumulate(heights)]
        if bounds is not None:
            column_starts = _starts(all_bounds, width)
        elif row_starts[-1] == width:
            column_starts = row_starts
        else:
            column_starts = [0, *(even_share(width, rank, team.size).stop for rank in range(team.size))]
    return storage, Partition(row_starts, column_starts, sum(counts))


def _storage_of(team: Team, rows: Any, device: Any, dtype: Any) -> Storage:
    if isinstance(rows, SparseMatrix):
        return matrix(rows, device=team.device_for(device, rows._view.storage.device), dtype=dtype)._view.storage
    raw = raw_arrays(rows)
    return ingest(raw, team.device_for(device, described(raw).device), dtype, copy=False)


def _converted(storage: Storage, dtype: Any) -> Storage:
    place = storage.place()
    with place.allocating(_DOING):
        values = storage.values if dtype.kind == "c" else storage.values.real  # only no entries are ever made real
        return Storage(place, storage.pattern, values.astype(dtype), storage.assembly)


def _bounds(own_columns: Any, width: int) -> tuple[int, int]:
    try:
        start = operator.index(own_columns.start or 0)
        stop = width if own_columns.stop is None else operator.index(own_columns.stop)
    except (AttributeError, TypeError):
        raise InvalidTypeError(f"own_columns={own_columns!r} is not a slice; pass slice(first, end)") from None
    if own_columns.step not in (None, 1) or not 0 <= start <= stop <= width:
        raise InvalidValueError(f"own_columns={own_columns!r} is not a run of the {width} columns, counted from 0")
    return start, stop


def _starts(all_bounds: Any, width: int) -> list[int]:
    starts = [0]
    for start, stop in all_bounds:
        if start not in (stop, starts[-1]):
            break
        starts.append(starts[-1] + stop - start)
    else:
        if starts[-1] == width:
            return starts
    listed = ", ".join(f"{start}:{stop}" for start, stop in all_bounds[max(len(starts) - 3, 0) : len(starts) + 1])
    raise InvalidValueError(
        f"the ranks' own_columns must cover the {width} columns once, in the order of the ranks, "
        f"but they break off at {starts[-1]} ({listed})"
    )
