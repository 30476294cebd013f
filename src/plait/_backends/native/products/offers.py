"""Which kernels can multiply by a dense operand, first the one that is likely the fastest."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from plait._backends.native.layouts import cluster_cut, dense, panel_layout, sweep_layout, sweeps
from plait._backends.native.layouts.clusters import Clusters
from plait._backends.native.layouts.panels import MOST_SLOT_BYTES, Panels, most_slots, slot_bytes
from plait._backends.native.layouts.sliced import Sliced
from plait._backends.native.products.bundles import Bundles
from plait._backends.native.products.columns import NARROW_LANES, CsrColumns
from plait._backends.native.products.csr import CsrScatter, CsrTiles
from plait._backends.native.products.row_major import OnRowMajorCopy, repays_a_copy
from plait._backends.native.products.traits import Traits, measure, outgrows_the_cache
from plait._backends.shared.cublas import open_cublas
from plait._core.choice import Candidate, Declined
from plait._core.kernel import GpuKernel
from plait._errors import DeviceError, OutOfMemoryError
from plait._matrix.derived.selection import keeps_transpose
from plait._problems.dense_results import MultiplyProblem
from plait._problems.layouts import is_column_major
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

Offer: TypeAlias = Candidate[GpuKernel] | Declined

_SCATTERED = 0.8
# The fill from which slices beat tiles, which do better the longer the rows are.
_FILL_OF_SHORT_ROWS, _FILL_OF_LONG_ROWS, _LONG_ROW = 0.55, 0.85, 32
_MOST_MATRICES_HELD = 1.3
_NARROW_BYTES = NARROW_LANES * ALIGNMENT
_SHORT_ROW = 4  # with fewer entries, a row's own bytes of X and Y set the time
_LONGEST_SWEPT_ROW = 2**15  # in mean rows, since one warp adds up its pieces
_USES_TO_TRY = 1.4  # of each row of X that a cluster loads
_MOST_CLUSTERED = 2**30  # entries, which leaves room for the padding
_LEAST_DENSITY = 0.04
_GATHERED_BYTES_A_CYCLE = 40  # of X, by a multiprocessor, where it is in the cache
_LEAST_TO_GAIN = 1e-6  # in seconds; no shorter product is worth loading cuBLAS


def for_a_vector(problem: MultiplyProblem) -> Iterator[Offer]:
    gpu = problem.gpu
    summed_in_y = sum_dtype(problem.layouts.y_dtype) == problem.layouts.y_dtype
    needs_sort = problem.transposed and not keeps_transpose(problem.pattern)
    if needs_sort and not problem.planned and not problem.deterministic and summed_in_y:
        yield Candidate("scatter", partial(CsrScatter, gpu, problem))
        return
    traits = _traits(gpu, problem, _matrix_bytes(problem))
    tiles: Offer = Candidate("csr", partial(CsrTiles, gpu, problem))
    reason = _why_no_copy(problem)
    sliced: Offer = Declined(reason, "sliced") if reason else Candidate("sliced", partial(Sliced, gpu, problem))
    yield _panels(gpu, problem, traits)
    if traits and traits.scatter < _SCATTERED:
        is_long = problem.pattern.nnz >= _LONG_ROW * problem.shape[0]
        if traits.fill >= (_FILL_OF_LONG_ROWS if is_long else _FILL_OF_SHORT_ROWS):
            yield from (sliced, tiles)
            return
    yield from (tiles, sliced)


def for_several_columns(problem: MultiplyProblem) -> Iterator[Offer]:
    gpu, layouts = problem.gpu, problem.layouts
    traits = _traits(gpu, problem, _matrix_bytes(problem) + problem.shape[1] * _row_bytes(problem))
    columns = partial(CsrColumns, gpu, is_scattered=bool(traits and traits.scatter >= _SCATTERED))
    # Each comes with whether it should beat all those before it.
    ranked: list[tuple[Offer, bool]] = [(Candidate("columns", partial(columns, problem)), True)]
    if traits and repays_a_copy(problem.x_shape, layouts.x_layout, problem.pattern.nnz):
        pays = problem.pattern.nnz >= 4 * problem.shape[1]
        ranked.append((Candidate("row_major", partial(OnRowMajorCopy, problem, columns)), pays))
    if traits and _row_bytes(problem) > _NARROW_BYTES and not is_column_major(layouts.x_layout):
        # A row of X is used again within the matrix's reach, and should stay in the cache until then.
        pays = _NARROW_BYTES <= gpu.cache_bytes / 2 / max(traits.reach, 1) < min(_row_bytes(problem), 4 * _NARROW_BYTES)
        ranked.append((Candidate("stripes", partial(columns, problem, NARROW_LANES)), pays))
    is_row_major = not is_column_major(layouts.x_layout) and not is_column_major(layouts.y_layout)
    suits_layouts = is_row_major and layouts.x_dtype == layouts.y_dtype and not _why_no_copy(problem)
    suits_layouts &= problem.room >= _MOST_MATRICES_HELD * _matrix_bytes(problem)
    for_scattered = [*_sweeps(gpu, problem, traits)] if traits and suits_layouts else []
    if layouts.width * sum_dtype(layouts.y_dtype).itemsize <= MOST_SLOT_BYTES:
        # The pieces of long rows sweep X too, and need no atomic adds.
        panels = _panels(gpu, problem, traits), slot_bytes(layouts) <= 8 or not _has_long_rows(problem)
        for_scattered.insert(1 if slot_bytes(layouts) <= ALIGNMENT else 0, panels)
    ranked += for_scattered
    ranked += _clusters(gpu, problem) if traits and suits_layouts else []
    ranked += _dense(gpu, problem)
    yield from (offer for offer, pays in reversed(ranked) if pays)
    yield from (offer for offer, pays in ranked if not pays)


def _sweeps(gpu: Gpu, problem: MultiplyProblem, traits: Traits) -> Iterator[tuple[Offer, bool]]:
    (rows, columns), lanes = problem.shape, sweeps.lanes_of(problem.layouts)
    # The groups of threads keep pace with each other only if each has several rows, which all span X.
    keeps_pace = rows * lanes >= 2 * gpu.multiprocessors * sweep_layout.THREADS and 4 * traits.reach >= columns
    if traits.scatter < _SCATTERED or not keeps_pace or columns > sweep_layout.MOST_COLUMNS:
        return
    pattern, row_bytes = problem.orientation.pattern, _row_bytes(problem)
    pays = outgrows_the_cache(gpu, columns * lanes * ALIGNMENT) and pattern.mean_row >= _SHORT_ROW
    pays &= pattern.longest_row <= _LONGEST_SWEPT_ROW * pattern.mean_row
    # Where some rows are long, some columns tend to be too, and stay in the cache anyway: no copy of X is repaid.
    pays &= not (row_bytes > _NARROW_BYTES and row_bytes % _NARROW_BYTES and _has_long_rows(problem))
    if problem.room >= _MOST_MATRICES_HELD * _matrix_bytes(problem) + columns * lanes * ALIGNMENT:  # and a stripe of X
        yield Candidate("sweeps", partial(sweeps.Sweeps, gpu, problem)), pays


def _clusters(gpu: Gpu, problem: MultiplyProblem) -> Iterator[tuple[Offer, bool]]:
    pattern = problem.orientation.pattern
    if not _SHORT_ROW <= pattern.mean_row <= cluster_cut.LONGEST_ROW or pattern.nnz > _MOST_CLUSTERED:
        return
    try:
        cut = cluster_cut.ClusterCut(gpu, problem)
        has_bundles = Bundles(problem.place, pattern, cut.longest_row).size > 1
    except (OutOfMemoryError, DeviceError) as error:
        if problem.deterministic:
            raise
        yield Declined(str(error), "clusters"), False
        return
    uses = cut.stored_entries / max(cut.loads, 1)
    if uses >= _USES_TO_TRY and 2 * cut.stored_entries >= pattern.nnz:
        if (row_bytes := _row_bytes(problem)) < _NARROW_BYTES // 2:  # another order would scatter short stores to Y
            pays = uses >= 2 and (cut.order is None or pattern.mean_row >= 2 * _SHORT_ROW)
        else:
            # CSR is the better the longer its rows are, and where stripes would straddle cache lines.
            pays = uses >= 1.5 + pattern.mean_row / 40 + (row_bytes > _NARROW_BYTES and row_bytes % _NARROW_BYTES > 0)
            # Bundles share X in registers, which is faster still, and its unaligned rows are slow to copy.
            pays &= not has_bundles and not row_bytes % ALIGNMENT
        yield Candidate("clusters", partial(Clusters, gpu, problem, cut)), pays


def _dense(gpu: Gpu, problem: MultiplyProblem) -> Iterator[tuple[Offer, bool]]:
    (rows, columns), nnz = problem.shape, problem.pattern.nnz
    fits_cublas = max(rows, columns, problem.layouts.width) < 2**30
    if not problem.planned or nnz < _LEAST_DENSITY * rows * columns or not fits_cublas:
        return
    gathered = nnz * max(_row_bytes(problem), _NARROW_BYTES // 2)
    sparse_seconds = gathered / (_GATHERED_BYTES_A_CYCLE * gpu.multiprocessors * gpu.cycles_a_second)
    if sparse_seconds < _LEAST_TO_GAIN:
        return
    if dense.nbytes(gpu, problem) > problem.room:
        yield Declined("it would take too much memory", "dense"), False
    elif isinstance(reason := open_cublas(gpu, problem.layouts.y_dtype), str):
        yield Declined(reason, "dense"), False
    else:
        yield Candidate("dense", partial(dense.DenseCopy, gpu, problem)), dense.seconds(gpu, problem) < sparse_seconds


def _row_bytes(problem: MultiplyProblem) -> int:
    return problem.layouts.width * problem.layouts.x_dtype.itemsize


def _matrix_bytes(problem: MultiplyProblem) -> int:
    return int(problem.pattern.nbytes + problem.values.nbytes)


def _has_long_rows(problem: MultiplyProblem) -> bool:
    return problem.orientation.pattern.longest_row > panel_layout.ENTRIES_A_SLOT


def _traits(gpu: Gpu, problem: MultiplyProblem, nbytes: int) -> Traits | None:
    """Measures the pattern, or gives None without a plan or for work in the cache: layouts save only memory traffic."""
    if not problem.planned or not outgrows_the_cache(gpu, nbytes):
        return None
    try:
        return measure(problem.place, problem.orientation.pattern)
    except OutOfMemoryError:
        if problem.deterministic:
            raise
        return None


def _why_no_copy(problem: MultiplyProblem) -> str | None:
    if not problem.planned:
        return "its layout pays only in a plan"
    if problem.changes_externally:
        return "the values are read anew at each call"
    return None if problem.pattern.indices.dtype == np.int32 else "it needs 32-bit indices"


def _panels(gpu: Gpu, problem: MultiplyProblem, traits: Traits | None) -> Offer:
    reason = _why_no_copy(problem) or _why_no_panels(gpu, problem, traits)
    return Declined(reason, "panels") if reason else Candidate("panels", partial(Panels, gpu, problem))


def _why_no_panels(gpu: Gpu, problem: MultiplyProblem, traits: Traits | None) -> str | None:
    if problem.deterministic:
        return "its results are not repeatable"
    if not traits or traits.scatter < _SCATTERED:
        return "it pays only for a large matrix with scattered columns"
    pattern, slots = problem.orientation.pattern, most_slots(gpu, problem.layouts)
    if pattern.longest_row > min(pattern.nnz // gpu.multiprocessors, slots * panel_layout.ENTRIES_A_SLOT // 4):
        return "a row is too long for a panel"
    entries, index_bytes = panel_layout.estimate(gpu, pattern, slots)
    held = index_bytes + entries * problem.values.itemsize
    if entries > panel_layout.MOST_ENTRIES or held > _MOST_MATRICES_HELD * _matrix_bytes(problem):
        return "its layout would be too large"
    return None
