"""Aggregates and prolongators on a GPU, by aggregates.cu and prolongators.cu."""

from __future__ import annotations

import numpy as np

from plait._backends.native.multigrid.matrices import fields, lanes_of, over_rows, types
from plait._backends.shared.multigrid import ROOT, Aggregates, BlockMatrix, Tentative
from plait._kernels import kernel
from plait._matrix.on_gpu.rows import running_sum
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import WARP, blocks_for, pack
from plait._runtime.cuda.reports import Report
from plait._runtime.places import Place

_ROUNDS_A_WAIT = 4


def strengths(place: Place, a: BlockMatrix, scales: Array, inverse: Array, threshold: float) -> tuple[Array, Array]:
    pattern, nodes = a.pattern, a.pattern.shape[0]
    found = place.xp.empty(pattern.nnz, np.uint8), place.xp.empty(nodes, np.int32)
    lanes = lanes_of(place, nodes, pattern.mean_row * a.block[0] ** 2, pattern.longest_row)
    over_rows(
        place, kernel("find_strengths", *types(a)), nodes, lanes, fields(a), lanes, scales, inverse, threshold, *found
    )
    return found


def aggregates(place: Place, pattern: Pattern, strengths: Array, keys: Array) -> Aggregates:
    gpu, xp, nodes, index = place.gpu, place.xp, len(keys), pattern.indices.dtype
    assert gpu
    lanes, near = lanes_of(place, nodes, pattern.mean_row, pattern.longest_row), xp.ones_like(keys)
    strong = [*pattern.csr, strengths, nodes, lanes]
    arguments = pack(gpu, [strong, keys, near, [None] * 3])
    spread, decide = (
        gpu.launcher(kernel(name, index), blocks_for(nodes * lanes), arguments)
        for name in ("spread_keys", "decide_keys")
    )
    while True:
        for queue in [spread, decide] * (_ROUNDS_A_WAIT - 1) + [spread]:
            queue(place.stream)
        report = Report(gpu, place.stream)
        over_rows(place, kernel("decide_keys", index), nodes, lanes, strong, keys, near, report.fields())
        if not report.read().invalid:
            break
    numbers, are_roots = xp.empty(nodes + 1, index), keys == ROOT
    numbers[:-1] = are_roots
    running_sum(report := Report(gpu, place.stream), numbers)
    of_nodes = xp.where(are_roots, numbers[:-1], index.type(-1))
    for before, after in [(of_nodes, numbers), (numbers, of_nodes)]:
        over_rows(place, kernel("join_aggregates", index), nodes, lanes, strong, before, after)
    return Aggregates(of_nodes, report.read().total)


def orthonormal_modes(place: Place, aggregates: Aggregates, modes: Array) -> tuple[Array, Array]:
    xp, (of_nodes, total), width = place.xp, aggregates, modes.shape[1]
    nodes, index = len(of_nodes), of_nodes.dtype
    # The nodes that are in no aggregate come first.
    members = Pattern((nodes, total + 1), xp.arange(nodes + 1, dtype=index), of_nodes + 1, 1).transposed(place)[0]
    factors, coarse = (xp.zeros((total * width, width), modes.dtype) for _ in range(2))
    arguments = [members.indptr[1:], members.indices], total, len(modes) // nodes, modes.copy(), factors, coarse
    over_rows(place, kernel("orthonormalize_modes", index, modes.dtype, width), total, WARP, *arguments)
    return factors, coarse


def _prolongator_pattern(place: Place, a: Pattern, aggregates: Aggregates, strengths: Array) -> Pattern:
    assert place.gpu
    nodes, index = a.shape[0], a.indices.dtype
    name, lanes = kernel("prolongator_pattern", index), lanes_of(place, nodes, a.mean_row)
    arguments = a.csr, nodes, lanes, [aggregates.of_nodes, strengths], (indptr := place.xp.empty(nodes + 1, index))
    over_rows(place, name, nodes, lanes, *arguments, None)
    running_sum(report := Report(place.gpu, place.stream), indptr)
    found = report.read()
    over_rows(place, name, nodes, lanes, *arguments, indices := place.xp.empty(found.total, index))
    return Pattern((nodes, aggregates.total), indptr, indices, found.longest)


def prolongator(
    place: Place, a: BlockMatrix, tentative: Tentative, strengths: Array, weights: Array, known: Pattern | None
) -> BlockMatrix:
    (aggregates, *of_modes), rows, block = tentative, a.shape[0], (a.block[0], tentative.width)
    pattern = known or _prolongator_pattern(place, a.pattern, aggregates, strengths)
    p = BlockMatrix(pattern, block, place.xp.empty(pattern.nnz * block[0] * block[1], a.values.dtype))
    name, lanes = kernel("prolongator_values", *types(a), block[1]), lanes_of(place, rows, pattern.mean_row, each=2)
    over_rows(
        place, name, rows, lanes, fields(a), fields(p), lanes, [aggregates.of_nodes, strengths], weights, *of_modes
    )
    return p
