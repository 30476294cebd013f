"""Block matrices on the host: their products, their adjoints, and the steps of a cycle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import bsr_array

from plait._backends.scipy.multigrid.chunks import Chunk, chunks_of, concatenated, for_each, joined, stacked
from plait._backends.scipy.product import Product
from plait._backends.shared.multigrid import COUPLED, BlockMatrix, Diagonal, Kind, Step
from plait._matrix.pattern import Pattern
from plait._problems.sparse_results import ProductProblem
from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait._runtime.scipy_private import kernels


def chunks_of_blocks(a: BlockMatrix) -> list[Chunk]:
    return chunks_of(a.pattern, a.block[0] * a.block[1])


def _part(a: BlockMatrix, chunk: Chunk) -> Any:
    shape = (len(chunk.lengths)) * a.block[0], a.shape[1]
    return bsr_array((a.values[chunk.entries], chunk.indices, chunk.indptr), shape=shape)


def _of_parts(model: Pattern, columns: int, parts: list[Any]) -> BlockMatrix:
    pattern = stacked(columns, model.indices.dtype, [(each.indptr, each.indices) for each in parts])
    return BlockMatrix(pattern, parts[0].blocksize, concatenated([each.data for each in parts]))


def in_blocks(place: Place, plain: Pattern, values: Array, size: int, known: Pattern | None) -> BlockMatrix:
    if size == 1:
        return BlockMatrix(plain, (1, 1), values.reshape(-1, 1, 1))

    def of_chunk(chunk: Chunk) -> Any:
        indptr = plain.indptr[chunk.rows.start * size : chunk.rows.stop * size + 1] - chunk.entries.start
        own = Pattern((len(indptr) - 1, plain.shape[1]), indptr, chunk.indices, 0).to_scipy(values[chunk.entries])
        (blocks := own.tobsr((size, size))).sort_indices()
        return blocks

    nodes = plain.shape[0] // size
    by_nodes = Pattern((nodes, plain.shape[1]), plain.indptr[::size], plain.indices, size * plain.longest_row)
    return _of_parts(plain, nodes, for_each(of_chunk, chunks_of(by_nodes)))


def product(place: Place, a: BlockMatrix, b: BlockMatrix, known: Pattern | None) -> BlockMatrix:
    """SciPy finds the pattern on its way, so a `known` one saves nothing."""
    chunks, columns = chunks_of(a.pattern, 4 * a.block[0] * a.block[1]), b.pattern.shape[1]

    def of_numbers(chunk: Chunk) -> tuple[Pattern, Array]:
        own = Pattern((len(chunk.lengths), a.shape[1]), chunk.indptr, chunk.indices, a.pattern.longest_row)
        kernel = Product(ProductProblem(place, a.values.dtype, False, own, b.pattern, None))  # it drops no zeros
        values = kernel.run([a.values[chunk.entries].ravel(), b.values.ravel()], None, 1, 0)
        assert kernel.pattern
        return kernel.pattern, values

    def of_blocks(chunk: Chunk) -> Any:
        (found := _part(a, chunk) @ whole).sort_indices()
        return found

    if a.block == b.block == (1, 1):
        patterns, values = zip(*for_each(of_numbers, chunks), strict=True)
        pattern = stacked(columns, a.pattern.indices.dtype, [(each.indptr, each.indices) for each in patterns])
        return BlockMatrix(pattern, (1, 1), concatenated(values).reshape(-1, 1, 1))
    whole = bsr_array((b.values, b.pattern.indices, b.pattern.indptr), shape=b.shape)
    return _of_parts(a.pattern, columns, for_each(of_blocks, chunks))


def adjoint(place: Place, a: BlockMatrix, known: Pattern | None) -> BlockMatrix:
    pattern, order = a.pattern.transposed(place)
    chunks = chunks_of(pattern, a.block[0] * a.block[1])
    values = joined(lambda chunk: a.values.take(order[chunk.entries], axis=0).conj().swapaxes(1, 2), chunks)
    return BlockMatrix(pattern, a.block[::-1], values)


def diagonal(place: Place, a: BlockMatrix, noise: Array) -> Diagonal:
    def of_chunk(chunk: Chunk) -> tuple[Array, ...]:
        values, own = a.values[chunk.entries], np.zeros((len(chunk.lengths), a.block[0]), a.values.dtype)
        inside = np.flatnonzero(chunk.own_rows() == chunk.indices)
        own[chunk.indices[inside] - chunk.rows.start] = values[inside].diagonal(0, 1, 2)
        sizes, sums = abs(own), chunk.reduce(np.add, abs(values)).sum(axis=2)
        is_void = sums == 0 if noise is None else sizes <= noise.reshape(-1, a.block[0])[chunk.rows]
        inverse = np.where(is_void, 0, 1 / own)
        ratios = sums * abs(inverse)
        return inverse, sizes, sums, np.sqrt(abs(inverse)) * (ratios > COUPLED), ratios.max()

    *parts, bounds = zip(*for_each(of_chunk, chunks_of_blocks(a)), strict=True)
    return Diagonal._make([*(concatenated(each).ravel() for each in parts), float(np.max(bounds)), False])


def prepared(step: Step) -> Callable[[Any], object]:
    kind, a, x, y, b, weights, factor, first = step
    values = a.values.astype(y.dtype, copy=False).ravel()

    def run(stream: Any) -> None:
        known = first * weights * b if kind is Kind.TWO_SWEEPS else x
        before = y.copy() if kind is Kind.ADD else known if kind >= Kind.SWEEP else None
        y.fill(0)
        kernels.bsr_matvec(*a.pattern.shape, *a.block, *a.pattern.csr, values, known, y)
        if kind >= Kind.RESIDUAL:
            np.subtract(b, y, out=y)
        if before is not None:
            np.multiply(y, factor * weights if kind >= Kind.SWEEP else factor, out=y)
            np.add(y, before, out=y)

    return run


def lanczos(place: Place, multiply: Callable[[Any], object], inverse: Array, x: Array, w: Array, steps: int) -> Array:
    sizes, before, sums = np.where(inverse == 0, 0, 1 / abs(inverse)), np.zeros_like(x), np.zeros((steps, 2))
    for step in range(steps):
        multiply(0)
        w *= inverse
        weighted = sizes * x.conj()
        squares, along = sums[step] = np.einsum("i,i", weighted, x).real, np.einsum("i,i", weighted, w).real
        if not squares:
            break
        w -= float(along / squares) * x + float(step and squares / sums[step - 1, 0]) * before
        before[...], x[...] = x, w
    return sums


def dense_inverse(place: Place, a: BlockMatrix, noise: Array) -> Array:
    table = bsr_array((a.values, a.pattern.indices, a.pattern.indptr), shape=a.shape).toarray()
    table = table.astype(np.promote_types(table.dtype, float))
    for at in range(len(table)):
        row, column, pivot = table[at].copy(), table[:, at].copy(), table[at, at]
        if abs(pivot) <= noise[at] + abs(row[:at] * column[:at]) @ noise[:at]:
            table[at] = table[:, at] = 0
            continue
        table -= np.outer(column, row / pivot)
        table[at], table[:, at], table[at, at] = row / pivot, -column / pivot, 1 / pivot
    return table.astype(a.values.dtype).reshape(-1, 1, 1)
