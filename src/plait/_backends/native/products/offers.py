"""Which kernels can multiply by a dense operand, first the one that is likely the fastest."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from plait._backends.native.layouts import panel_layout
from plait._backends.native.layouts.panels import MOST_SLOT_BYTES, Panels, most_slots, slot_bytes
from plait._backends.native.layouts.sliced import Sliced
from plait._backends.native.products.columns import NARROW_LANES, CsrColumns
from plait._backends.native.products.csr import CsrScatter, CsrTiles
from plait._backends.native.products.row_major import OnRowMajorCopy, repays_a_copy
from plait._backends.native.products.traits import Traits, measure, outgrows_the_cache
from plait._core.choice import Candidate, Declined
from plait._core.kernel import GpuKernel
from plait._errors import OutOfMemoryError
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
    gpu = problem.gpu
    layouts, row_bytes = problem.layouts, problem.layouts.width * problem.layouts.x_dtype.itemsize
    x_bytes = problem.shape[1] * row_bytes
    traits = _traits(gpu, problem, _matrix_bytes(problem) + x_bytes)
    columns = partial(CsrColumns, gpu, is_scattered=bool(traits and traits.scatter >= _SCATTERED))
    offers: list[Offer] = [Candidate("columns", partial(columns, problem))]
    if traits and repays_a_copy(problem.x_shape, layouts.x_layout, problem.pattern.nnz):
        pays = problem.pattern.nnz >= 4 * problem.shape[1]
        offers.insert(0 if pays else 1, Candidate("row_major", partial(OnRowMajorCopy, problem, columns)))
    if traits and row_bytes > _NARROW_BYTES and not is_column_major(layouts.x_layout):
        # A row of X is used again within the matrix's reach, and should stay in the cache until then.
        pays = _NARROW_BYTES <= gpu.cache_bytes / 2 / max(traits.reach, 1) < min(row_bytes, 4 * _NARROW_BYTES)
        offers.insert(0 if pays else 1, Candidate("stripes", partial(columns, problem, NARROW_LANES)))
    if layouts.width * sum_dtype(layouts.y_dtype).itemsize <= MOST_SLOT_BYTES:
        panels = _panels(gpu, problem, traits)
        # The pieces of long rows sweep X too, and need no atomic adds.
        pays = isinstance(panels, Candidate) and (slot_bytes(layouts) <= 8 or not _has_long_rows(problem))
        offers.insert(0 if pays else len(offers), panels)
    yield from offers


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
