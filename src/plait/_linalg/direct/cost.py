"""Guesses whether a matrix's factors are affordable, before anything that cannot be interrupted begins."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse

from plait._matrix.pattern import Pattern
from plait._runtime.places import Place


def widest_front(place: Place, pattern: Pattern) -> int:
    """Gives the most rows that are open at once in the reverse Cuthill-McKee order.

    That is about a mesh's cross-section, whose cube the work of the factors is a small multiple of.
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee  # it takes 0.1 s to import

    indptr, indices = (place.gpu.to_host(each) if place.gpu else each for each in pattern.csr)
    graph = scipy.sparse.csr_array((np.ones(pattern.nnz, bool), indices, indptr), shape=pattern.shape)
    graph = graph + graph.T + scipy.sparse.eye_array(pattern.shape[0], dtype=bool)
    # A good order leaves the nearly dense rows to the end.
    others = np.flatnonzero(np.diff(graph.indptr) <= 10 * math.sqrt(pattern.shape[0]))
    if len(others) < pattern.shape[0]:
        graph = graph[others][:, others]
    places = np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True)) if len(others) else others
    opened = np.bincount(np.minimum.reduceat(places[graph.indices], graph.indptr[:-1]), minlength=len(others))
    return int(np.cumsum(opened - 1).max(initial=0)) + pattern.shape[0] - len(others)
