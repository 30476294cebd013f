"""The sum of two matrices, by sum.cu."""

from __future__ import annotations

from typing import Any

from plait._backends.shared.matrices.values import SumValues
from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import SumProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, blocks_for, launch
from plait._runtime.cuda.reports import Findings, Report
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.places import Place

_TILE = 8 * BLOCK
# A single sum of so few entries gets room for all of them, since counting them first would add a quarter to its time.
_MOST_UNCOUNTED = 2**19
_NO_TERMS = [0] * 5


def merged_sum(problem: SumProblem) -> SumValues:
    place = problem.place
    if problem.a is problem.b:
        return SumValues(problem, problem.a.for_a_result(place), None, "both have one pattern")
    with place.allocating("finding the pattern of a sum"):
        pattern, sources = merge(place, problem.a, problem.b, problem.dtype, None, problem.planned)
    return SumValues(problem, pattern, sources, "the pattern by merging")


def merge(
    place: Place, a: Pattern, b: Pattern, dtype: DType, terms: tuple[Array, Array, float, float] | None, planned: bool
) -> tuple[Pattern, Array]:
    """Gives the sum's pattern, and the sources of `SumValues`. Call while `allocating`. It waits for both.

    With `terms`, which are A's and B's values, alpha and beta, it gives the sum's values in the place of the sources.
    """
    gpu, stream, shape, most = place.gpu, place.stream, a.shape, len(a.indices) + len(b.indices)
    assert gpu
    index = index_dtype(*shape, most)
    if a.indices.dtype != index or b.indices.dtype != index:
        a, b = a.with_indices(index), b.with_indices(index)
    with gpu.making_results():
        indptr, steps = gpu.xp.empty(shape[0] + 1, index), shape[0] + 1 + most
    name, tiles = kernel("merge_sum", index, dtype), blocks_for(steps, _TILE)

    def run(*outputs: Any) -> Findings:
        report = Report(gpu, stream)
        launch(gpu, name, tiles, stream, a.csr, b.csr, shape[0], steps, *outputs, report.fields(tiles))
        return report.read()

    room = run(None, None, None, _NO_TERMS).total if planned or most > _MOST_UNCOUNTED else most
    with gpu.making_results():
        indices = gpu.xp.empty(room, index)
    if terms:
        made = gpu.xp.empty(room, dtype)
        found = run(indptr, indices, None, [terms[0], terms[1], made, terms[2], terms[3]])
        made = made[: found.total]
    else:
        found = run(indptr, indices, made := gpu.xp.empty(2 * room, index), _NO_TERMS)
    pattern = Pattern(shape, indptr, indices[: found.total], found.longest)
    if index.itemsize > 4:
        with gpu.making_results():
            pattern = pattern.with_indices(index_dtype(*shape, found.total))
        place.wait()
    return pattern, made
