"""Finds which blocks meet, and the block of the result that each of their products goes to. All is array code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait._blocks.sectors import Integers, codes_of, offsets_of
from plait._errors import OutOfMemoryError
from plait._problems.block_step import Blocks
from plait._problems.network import Term
from plait._runtime.memory import require_host_memory

_MOST_PRODUCTS = 2**31 - 1  # as in block_table.cuh


class Match(NamedTuple):
    """The result's blocks are sorted by their coordinates. The last two fields are those of `BlockStep`."""

    coordinates: Integers
    extents: Integers
    factors: tuple[Integers, ...]
    starts: Integers

    def picked(self, is_kept: NDArray[np.bool_]) -> Match:
        counts = np.diff(self.starts)
        factors = tuple(each[is_kept.repeat(counts)] for each in self.factors)
        return Match(self.coordinates[:, is_kept], self.extents[:, is_kept], factors, offsets_of(counts[is_kept]))


def common_codes(first: Integers, second: Integers, counts: Sequence[int]) -> tuple[Integers, Integers]:
    """Numbers the columns of two arrays of coordinates alike."""
    if len(first) == 1:
        return first[0], second[0]
    codes = codes_of(np.concatenate([first, second], axis=1), counts)
    return codes[: first.shape[1]], codes[first.shape[1] :]


def _partners(a: Blocks, b: Blocks, counts: Sequence[int]) -> tuple[Integers, Integers, Integers]:
    """Gives an order of b's blocks, and in it the range of those that each block of a meets."""
    shared = [label for label in a.labels if label in b.labels]
    own, other = (each.coordinates.take([*map(each.labels.index, shared)], axis=0) for each in (a, b))
    own, other = common_codes(own, other, [counts[label] for label in shared])
    order = other.argsort(kind="stable")
    other = other[order]
    return order, other.searchsorted(own), other.searchsorted(own, "right")


def work_of(a: Blocks, b: Blocks, counts: Sequence[int]) -> tuple[int, float]:
    """Counts the products of blocks, and their multiplications, without listing them."""
    order, low, high = _partners(a, b, counts)
    free = b.extents.take([row for row, label in enumerate(b.labels) if label not in a.labels], axis=0)
    before = np.zeros(len(order) + 1)
    free.prod(axis=0, dtype=float)[order].cumsum(out=before[1:])
    return int((high - low).sum()), float(a.extents.prod(axis=0, dtype=float) @ (before[high] - before[low]))


def _pairs(a: Blocks, b: Blocks, counts: Sequence[int]) -> tuple[Integers, Integers]:
    order, low, high = _partners(a, b, counts)
    lengths = high - low
    ends = lengths.cumsum()
    total = int(ends[-1]) if len(ends) else 0
    what = f"matching {len(a.offsets)} blocks with {len(b.offsets)}, which gives {total} products,"
    require_host_memory(total * 8 * (8 + 3 * (len(a.labels) + len(b.labels))), what)
    if total > _MOST_PRODUCTS:
        raise OutOfMemoryError(f"{what} passes the limit of 2^31")
    return np.arange(len(low)).repeat(lengths), order[np.arange(total) + (high - ends).repeat(lengths)]


def match(inputs: Sequence[Blocks], kept: Term, counts: Sequence[int]) -> Match:
    """Matches one or two inputs. `kept` lists the result's labels, and `counts` has each label's number of sectors."""
    factors = _pairs(inputs[0], inputs[1], counts) if len(inputs) == 2 else (np.arange(len(inputs[0].offsets)),)
    sources = [
        (0, inputs[0].labels.index(each)) if each in inputs[0].labels else (1, inputs[1].labels.index(each))
        for each in kept
    ]
    coordinates = np.empty((len(kept), len(factors[0])), np.int64)
    for row, (at, own) in enumerate(sources):
        coordinates[row] = inputs[at].coordinates[own][factors[at]]
    codes = codes_of(coordinates, [counts[label] for label in kept])
    order = codes.argsort(kind="stable")
    codes, is_first = codes[order], np.ones(len(order) + 1, bool)
    np.not_equal(codes[1:], codes[:-1], is_first[1:-1])
    starts = is_first.nonzero()[0]
    firsts = order[starts[:-1]]
    extents, leading = np.empty((len(kept), len(firsts)), np.int64), [each[firsts] for each in factors]
    for row, (at, own) in enumerate(sources):
        extents[row] = inputs[at].extents[own][leading[at]]
    return Match(coordinates.take(firsts, axis=1), extents, tuple(each[order] for each in factors), starts)


def places_among(blocks: Blocks, coordinates: Integers, counts: Sequence[int]) -> Integers:
    """Gives the number of the block that has each column of `coordinates`, or -1."""
    own, wanted = common_codes(blocks.coordinates, coordinates, [counts[label] for label in blocks.labels])
    if not len(own):
        return np.full(len(wanted), -1)
    order = own.argsort()
    places = order.take(own.searchsorted(wanted, sorter=order), mode="clip")
    return np.where(own[places] == wanted, places, -1)
