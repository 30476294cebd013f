"""Aggregates and prolongators on the host. aggregates.cu and prolongators.cu describe the same steps."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.sparse import bsr_array, csr_array

from plait._backends.scipy.multigrid.chunks import Chunk, chunks_of, concatenated, for_each, joined, stacked
from plait._backends.scipy.multigrid.matrices import chunks_of_blocks
from plait._backends.shared.multigrid import (
    DEPENDENT,
    MOST_NEIGHBOURS,
    ROOT,
    SAME_SIGN,
    Aggregates,
    BlockMatrix,
    Tentative,
)
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.places import Place


def _hashed(rows: slice) -> Array:
    bits = np.arange(rows.start + 1, rows.stop + 1).astype(np.uint32) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    return ((bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35) >> 8).astype(np.int32)


def strengths(place: Place, a: BlockMatrix, scales: Array, inverse: Array, threshold: float) -> tuple[Array, Array]:
    scales, keys = scales.reshape(-1, a.block[0]), np.empty(a.pattern.shape[0], np.int32)

    def of_chunk(chunk: Chunk) -> Array:
        own, is_dense = scales[chunk.rows], chunk.lengths > MOST_NEIGHBOURS
        scaled = abs(a.values[chunk.entries]) * scales.take(chunk.indices, axis=0)[:, None, :]
        scaled *= chunk.spread(own * ~is_dense[:, None])[:, :, None]
        sizes = np.sqrt(np.einsum("eab,eab->e", scaled, scaled))
        if a.block == (1, 1) and a.values.dtype.kind == "f":
            signs = chunk.spread(inverse[chunk.rows] > 0) == (a.values[chunk.entries].ravel() > 0)
            sizes *= np.where(signs, SAME_SIGN, 1)
        sizes[chunk.own_rows() == chunk.indices] = 0
        shares = sizes / chunk.spread(chunk.reduce(np.maximum, sizes))
        found = np.where(shares >= threshold, 255 * shares + 0.5, 0).astype(np.uint8)
        degrees = np.minimum(chunk.reduce(np.add, (found > 0).astype(np.int32)), 63)
        keys[chunk.rows] = np.where(is_dense, ROOT, degrees << 24 | _hashed(chunk.rows) | 1) * own.any(axis=1)
        return found

    return joined(of_chunk, chunks_of_blocks(a)), keys


def aggregates(place: Place, pattern: Pattern, strengths: Array, keys: Array) -> Aggregates:
    def with_strong_entries(chunk: Chunk) -> tuple[Chunk, Array]:
        """Each row gets its own node too, with a strength that no other has."""
        strong = np.flatnonzero(own := strengths[chunk.entries])
        ends, nodes = strong.searchsorted(chunk.indptr), np.arange(chunk.rows.start, chunk.rows.stop)
        indices = np.insert(chunk.indices[strong].astype(np.intp), ends[:-1], nodes)
        return Chunk(chunk.rows, ends + np.arange(len(ends)), indices), np.insert(
            own[strong].astype("h"), ends[:-1], 256
        )

    def largest_near(of_nodes: Array, out: Array, part: tuple[Chunk, Array]) -> None:
        # Given `out`, NumPy would hold the interpreter's lock.
        out[part[0].rows] = np.maximum.reduceat(of_nodes.take(part[0].indices), part[0].indptr[:-1])

    def join(of_nodes: Array, part: tuple[Chunk, Array]) -> Array:
        others = of_nodes.take(part[0].indices)
        best = part[0].reduce(np.maximum, (part[1].astype(np.int64) << 48 | others + 1) * (others >= 0))
        return ((best & (1 << 48) - 1) - 1).astype(others.dtype)

    parts, near, largest = (
        for_each(with_strong_entries, chunks_of(pattern, 2)),
        np.empty_like(keys),
        np.empty_like(keys),
    )
    open_nodes = np.flatnonzero(keys % ROOT)
    while len(open_nodes):
        for_each(partial(largest_near, keys, near), parts)
        for_each(partial(largest_near, near, largest), parts)
        own, seen = keys[open_nodes], largest[open_nodes]
        keys[open_nodes[own == seen]], keys[open_nodes[seen == ROOT]] = ROOT, 0
        open_nodes = open_nodes[(own != seen) & (seen != ROOT)]
    of_nodes = np.cumsum(keys == ROOT, dtype=pattern.indices.dtype) * (keys == ROOT) - 1
    total = int(of_nodes.max()) + 1
    for _ in range(2):
        of_nodes = joined(partial(join, of_nodes), parts)
    return Aggregates(of_nodes, total)


def orthonormal_modes(place: Place, aggregates: Aggregates, modes: Array) -> tuple[Array, Array]:
    owners, width = np.repeat(aggregates.of_nodes, len(modes) // len(aggregates.of_nodes)), modes.shape[1]
    inside = np.flatnonzero(owners >= 0)
    members = csr_array((np.ones(len(inside), bool), (owners[inside], inside)), shape=(aggregates.total, len(modes)))
    factors = np.tile(np.eye(width, dtype=modes.dtype), (aggregates.total, 1, 1))
    coarse = np.zeros_like(factors)

    def of_chunk(chunk: Chunk) -> None:
        q, w, r = modes[chunk.indices], factors[chunk.rows], coarse[chunk.rows]
        lengths = np.sqrt(chunk.reduce(np.add, abs(q) ** 2))
        for at in range(width):
            for _ in range(2 * bool(at)):
                along = chunk.reduce(np.add, q[:, :at].conj() * q[:, at, None])
                q[:, at] -= np.einsum("im,im->i", q[:, :at], chunk.spread(along))
                w[:, :, at] -= np.einsum("akm,am->ak", w[:, :, :at], along)
                r[:, :at, at] += along
            length = np.sqrt(chunk.reduce(np.add, abs(q[:, at]) ** 2))
            is_new = length > DEPENDENT * lengths[:, at]
            r[:, at, at], scale = length * is_new, np.where(is_new, 1 / length, 0)
            q[:, at] *= chunk.spread(scale)
            w[:, :, at] *= scale[:, None]

    for_each(of_chunk, chunks_of(Pattern.of(members.shape, members.indptr, members.indices), width**2))
    return factors, coarse.reshape(-1, width)


def prolongator(
    place: Place, a: BlockMatrix, tentative: Tentative, strengths: Array, weights: Array, known: Pattern | None
) -> BlockMatrix:
    (of_nodes, total), size, width = tentative.aggregates, a.block[0], tentative.width
    modes = np.ones((a.shape[0], 1), a.values.dtype) if tentative.modes is None else tentative.modes

    def of_chunk(chunk: Chunk) -> tuple[Array, Array, Array]:
        """It sorts the blocks of I - W A into a row for each block of P, and multiplies that matrix by the modes."""
        nodes, own = np.arange(len(chunk.lengths)), of_nodes[chunk.rows]
        rows, owners = nodes[own >= 0], own[own >= 0]
        terms, columns = np.tile(np.eye(size, dtype=modes.dtype), (len(rows), 1, 1)), rows + chunk.rows.start
        if strengths is not None:
            others, is_smoothed = of_nodes.take(chunk.indices), (own >= 0) & (chunk.lengths <= MOST_NEIGHBOURS)
            used = np.flatnonzero((others >= 0) & chunk.spread(is_smoothed))
            more, values = chunk.spread(nodes)[used], a.values[chunk.entries].take(used, axis=0)
            values *= (-weights.reshape(-1, size, 1)[chunk.rows]).take(more, axis=0)
            rows, columns = np.concatenate([rows, more]), np.concatenate([columns, chunk.indices[used]])
            owners = np.concatenate([owners, np.where(strengths[chunk.entries][used], others[used], own[more])])
            terms = np.concatenate([terms, values])
        order = np.argsort(keys := rows * total + owners, kind="stable")
        ends = np.append(firsts := np.flatnonzero(np.diff(keys[order], prepend=-1)), len(order))
        by_blocks = bsr_array((terms.take(order, axis=0), columns[order], ends), shape=(len(firsts) * size, len(modes)))
        blocks, owners = (by_blocks @ modes).reshape(-1, size, width), owners[order[firsts]]
        if tentative.factors is not None:  # `@` would call BLAS for each block, under its lock
            blocks = np.einsum("eak,ekm->eam", blocks, tentative.factors.take(owners, axis=0))
        return rows[order[firsts]].searchsorted(np.arange(len(nodes) + 1)), owners, blocks.astype(a.values.dtype)

    parts = for_each(of_chunk, chunks_of(a.pattern, 4 * size * size))
    pattern = stacked(total, a.pattern.indices.dtype, [each[:2] for each in parts])
    return BlockMatrix(pattern, (size, width), concatenated([each[2] for each in parts]))
