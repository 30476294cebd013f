"""Block matrices on a GPU: their products, their adjoints, and the steps of a cycle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from plait._backends.native.sparse_results.patterns import product_pattern
from plait._backends.shared.matrices.values import ProductValues, with_common_indices
from plait._backends.shared.multigrid import BlockMatrix, Diagonal, Step
from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import ProductProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, KernelName, blocks_for, lanes_for, launch, pack
from plait._runtime.cuda.reports import Report
from plait._runtime.numbers.sparse_types import real_dtype
from plait._runtime.places import Place

_AT_ONCE = 8  # entries of a lane
_MOST_TURNS = 16  # of a lane in a step's row, beyond which the block takes that row
_MOST_SUMMING_BLOCKS = 1024
_MOST_CONTRAST = 1e7  # of the diagonal, beyond which reading it in single precision costs iterations
_MOST_SUMS = 18  # of a thread in a product of blocks


def fields(a: BlockMatrix) -> list[Any]:
    """Gives those of `Blocks` in nodes.cuh."""
    return [*a.pattern.csr, a.values, a.pattern.shape[0], *a.block]


def types(a: BlockMatrix) -> tuple[DType, DType]:
    return a.pattern.indices.dtype, a.values.dtype


def lanes_of(place: Place, rows: int, mean: float, longest: int = 0, each: int = _AT_ONCE) -> int:
    """Gives the size of a row's group, whose lanes take about `each` entries. Few rows get more, to fill the GPU."""
    assert place.gpu
    return lanes_for(max(mean / each, longest / 256, min(mean / 2, place.gpu.resident_threads / (4 * rows))))


def over_rows(place: Place, name: KernelName, rows: int, lanes: int, *arguments: Any) -> None:
    assert place.gpu
    launch(place.gpu, name, blocks_for(rows * lanes), place.stream, *arguments)


def _empty(place: Place, pattern: Pattern, block: tuple[int, int], dtype: DType) -> BlockMatrix:
    return BlockMatrix(pattern, block, place.xp.empty(pattern.nnz * block[0] * block[1], dtype))


def _pattern_of_product(place: Place, a: Pattern, b: Pattern, dtype: DType) -> Pattern:
    problem = ProductProblem(place, dtype, False, a, b, None)
    found = product_pattern(problem, *with_common_indices(problem))
    return found.with_indices(np.result_type(found.indices.dtype, a.indices.dtype))


def in_blocks(place: Place, plain: Pattern, values: Array, size: int, known: Pattern | None) -> BlockMatrix:
    if size == 1:
        return BlockMatrix(plain, (1, 1), values)
    xp, rows = place.xp, plain.shape[0]
    if not known:
        numbers, nodes = xp.arange(rows + 1, dtype=plain.indices.dtype), rows // size
        by_nodes = Pattern((nodes, rows), plain.indptr[::size].copy(), plain.indices, size * plain.longest_row)
        known = _pattern_of_product(
            place, by_nodes, Pattern((rows, nodes), numbers, numbers[:-1] // size, 1), values.dtype
        )
    if known.nnz * size**2 == plain.nnz:
        return BlockMatrix(known, (size, size), values)
    a = BlockMatrix(known, (size, size), xp.zeros(known.nnz * size**2, values.dtype))
    lanes = lanes_of(place, rows, plain.mean_row, plain.longest_row)
    over_rows(place, kernel("fill_blocks", *types(a)), rows, lanes, plain.csr, values, fields(a), lanes)
    return a


def product(place: Place, a: BlockMatrix, b: BlockMatrix, known: Pattern | None) -> BlockMatrix:
    assert place.gpu
    dtype = a.values.dtype
    c = _empty(place, known or _pattern_of_product(place, a.pattern, b.pattern, dtype), (a.block[0], b.block[1]), dtype)
    index = np.result_type(*(each.pattern.indices.dtype for each in (a, b, c)))
    a, b, wide = (each._replace(pattern=each.pattern.with_indices(index)) for each in (a, b, c))
    if a.block == b.block == (1, 1):
        values = ProductValues(
            ProductProblem(place, dtype, False, a.pattern, b.pattern, None, True), a.pattern, b.pattern, c.pattern, ""
        )
        values.run(
            [place.gpu.address(each.values) for each in (a, b, c)], [(dtype.itemsize, 0)] * 3, 1.0, 0.0, place.stream
        )
    else:
        (height, width), entries = c.block, c.pattern.nnz
        # More columns to a thread save searches, if the threads still fill the GPU.
        most = min(_MOST_SUMS // height, 2 * entries * width // place.gpu.resident_threads)
        columns = max(each for each in range(1, max(most, 1) + 1) if width % each == 0)
        name = kernel("multiply_blocks", index, dtype, *a.block, columns)
        over_rows(place, name, entries, width // columns, fields(a), fields(b), fields(wide), entries)
    return c


def adjoint(place: Place, a: BlockMatrix, known: Pattern | None) -> BlockMatrix:
    if not known and a.block == (1, 1) and a.values.dtype.kind != "c":
        pattern, values = a.pattern.transposed(place, a.values)
        return BlockMatrix(pattern, a.block, values)
    made = _empty(place, known or a.pattern.transposed(place)[0], a.block[::-1], a.values.dtype)
    lanes = lanes_of(place, made.shape[0], made.pattern.mean_row, made.pattern.longest_row, each=2)
    over_rows(place, kernel("fill_adjoint", *types(a)), made.shape[0], lanes, fields(a), fields(made), lanes)
    return made


def diagonal(place: Place, a: BlockMatrix, noise: Array) -> Diagonal:
    assert place.gpu
    rows, dtype, report = a.shape[0], a.values.dtype, Report(place.gpu, place.stream)
    arrays = [place.xp.empty(rows, each) for each in (dtype, *[real_dtype(dtype)] * 3)]
    lanes = lanes_of(place, rows, a.pattern.mean_row * a.block[1], a.pattern.longest_row)
    name, at_once = kernel("size_rows", *types(a)), min(rows, 4 * place.gpu.resident_threads // lanes)
    over_rows(place, name, at_once, lanes, fields(a), lanes, noise, arrays, report.fields())
    found = report.read()
    bound, greatest, of_inverses = np.array([found.longest, found.total, found.in_long_rows]).view(float).tolist()
    return Diagonal._make([*arrays, bound, not found.invalid and greatest * of_inverses <= _MOST_CONTRAST])


def prepared(place: Place, step: Step) -> Callable[[Any], object]:
    """It keeps only the arrays' addresses."""
    assert place.gpu
    kind, a, x, y, b, weights, factor, first = step
    nodes, each = a.pattern.shape[0], _AT_ONCE if a.block[0] == 1 else 6
    lanes = max(lanes_of(place, nodes, a.pattern.mean_row * a.block[1], each=each), lanes_for(a.block[0]))
    longest = _MOST_TURNS * each * lanes // a.block[1]
    own = [int(kind), x, y, b, weights, factor, first]
    arguments = pack(place.gpu, [fields(a), own, lanes, longest * (a.pattern.longest_row > longest)])
    name = kernel("cycle_step", *types(a), y.dtype, *a.block)
    return place.gpu.launcher(name, blocks_for(nodes * lanes), arguments, waits_itself=True)


def lanczos(place: Place, multiply: Callable[[Any], object], inverse: Array, v: Array, w: Array, steps: int) -> Array:
    """`multiply` writes A v to w. It gives the two sums of lanczos.cu for each step."""
    gpu, xp, blocks = place.gpu, place.xp, min(blocks_for(len(v), 4 * BLOCK), _MOST_SUMMING_BLOCKS)
    assert gpu
    before, sums = xp.empty_like(v), xp.empty((steps, blocks, 2))
    arguments = pack(gpu, [[inverse, w, v, before, sums, len(v)], 0])
    queues = [multiply]
    queues += [gpu.launcher(kernel(name, v.dtype), blocks, arguments) for name in ("lanczos_sums", "lanczos_next")]
    for step in range(steps):
        arguments.buffer[-1] = step
        for queue in queues:
            queue(place.stream)
    return sums.get().sum(axis=1)


def dense_inverse(place: Place, a: BlockMatrix, noise: Array) -> Array:
    table = place.xp.zeros(a.shape[0] ** 2, np.promote_types(a.values.dtype, float))
    over_rows(place, kernel("invert_level", *types(a)), 1, BLOCK, fields(a), noise, table)
    return table.astype(a.values.dtype, copy=False)
