"""Arrays that every rank holds whole: telling whether they are the same, and summing them."""

from __future__ import annotations

import zlib
from functools import cache

import numpy as np

from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait.distributed._exchange import Exchange, Span, needs_host, spans_of
from plait.distributed._team import Team, even_share

_BLOCK_WORDS = 1 << 15
_BLOCKS_AT_ONCE_ON_GPU = 128  # on the host one, which stays in the cache


@cache
def _weights() -> Array:
    return np.random.default_rng(0).integers(2**64, size=_BLOCK_WORDS, dtype=np.uint64)


def checksum(place: Place, array: Array) -> int:
    """Of all the bits and their order, the same on every device and for every layout. Call while `working`.

    Each block is first summed where it lies, with random weights that are twice as wide as its words: two blocks that
    differ then give the same sum once in 2^32.
    """
    if array.dtype.char in "gG":  # long doubles have padding
        array = array.astype(np.complex128)
    stored = place.xp.ascontiguousarray(array).reshape(-1).view(np.uint8)
    pieces, in_blocks = [], len(stored) - len(stored) % (4 * _BLOCK_WORDS)
    if in_blocks:
        stored = stored.copy() if place.gpu and stored.data.ptr % 4 else stored
        blocks, weights = stored[:in_blocks].view(np.uint32).reshape(-1, _BLOCK_WORDS), place.bring(_weights())
        step = _BLOCKS_AT_ONCE_ON_GPU if place.gpu else 1
        sums = [(blocks[first : first + step] * weights).sum(axis=1) for first in range(0, len(blocks), step)]
        pieces.append(place.xp.concatenate(sums))
    pieces.append(stored[in_blocks:])
    return zlib.crc32(b"".join(piece.tobytes() for piece in pieces))


def summed(team: Team, place: Place, terms: Array, doing: str) -> Array:
    """Collective. Each rank sums one part, in the order of the ranks, and sends it to all. It may overwrite `terms`.

    MPI's own sum promises neither the same bits on every rank and in every run, nor NumPy's overflow of small integers.
    """
    if team.size == 1:
        return terms
    parts = [even_share(terms.size, rank, team.size) for rank in range(team.size)]
    counts = [part.stop - part.start for part in parts]
    own = counts[team.rank]
    with team.agreeing(doing), place.working(doing):
        work = Place() if needs_host(place) else place
        flat = (terms.get() if work is not place else terms).reshape(-1)
        scatter = Exchange(team, work, flat, spans_of(counts), spans_of([own] * team.size))
    with scatter.running():
        pass
    with team.agreeing(doing), work.working(doing), np.errstate(all="ignore"):
        total, *others = scatter.received().reshape(team.size, own)
        for other in others:
            total += other
        to_all = [Span(rank, 0, own) for rank in range(team.size) if own]
        gather = Exchange(team, work, total, to_all, spans_of(counts), into=flat)
    with gather.running():
        pass
    return flat.reshape(terms.shape)
