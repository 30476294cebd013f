"""Arrays that every rank holds whole: telling whether they are the same, and summing them."""

from __future__ import annotations

import zlib

import numpy as np

from plait._runtime.arrays import Array
from plait._runtime.places import Place
from plait.distributed._exchange import Exchange, Span, needs_host, spans_of
from plait.distributed._team import Team, even_share

_READ_WHOLE = 1 << 16  # elements
_SAMPLES = 256


def checksum(place: Place, array: Array) -> int:
    """The same on every device and for every layout. Call while `working`.

    Of a large array it takes the sum of the bits, which sees any one change, and a sample, which sees another order.
    """
    if array.dtype.kind == "c" and array.itemsize > 16:  # long doubles have padding
        array = array.astype(np.complex128)
    elif array.dtype.kind == "f" and array.itemsize > 8:
        array = array.astype(np.float64)
    sums = []
    if array.size > _READ_WHOLE:
        array = array.squeeze()
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            sums.append(part.view(f"u{part.itemsize}").sum(dtype=f"u{max(part.itemsize, 4)}"))
        places = np.random.default_rng(0).integers(array.size, size=_SAMPLES)
        array = array[*map(place.bring, np.unravel_index(places, array.shape))]
    on_host = [place.gpu.to_host(each) if place.gpu else each for each in (array, *sums)]
    return zlib.crc32(b"".join(each.tobytes() for each in on_host))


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
