"""Guesses whether a matrix's factors are affordable, before anything that cannot be interrupted begins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse

from plait._matrix.pattern import Pattern
from plait._runtime.places import Place

_FREE_ROW = 4  # entries, with the diagonal; eliminating such a node adds no more edges than it takes away
_LEAST_ELIMINATED = 0.02  # of the nodes, in a round


def widest_front(place: Place, pattern: Pattern) -> int:
    """Gives the most rows that are open at once in the reverse Cuthill-McKee order of the nodes that cause fill.

    That is about a mesh's cross-section, whose cube the work of the factors is a small multiple of.
    """
    indptr, indices = (place.gpu.to_host(each) if place.gpu else each for each in pattern.csr)
    a = scipy.sparse.csr_array((np.ones(pattern.nnz, bool), indices, indptr), shape=pattern.shape)
    if a.diagonal().all() or (a + a.T).nnz <= 1.5 * a.nnz:
        return _of_graph(a + a.T)
    # The rows may be in another order than the columns, so each is a node of its own.
    return _of_graph(scipy.sparse.block_array([[None, a], [a.T, None]], format="csr")) // 2


def _of_graph(graph: Any) -> int:
    from scipy.sparse.csgraph import reverse_cuthill_mckee  # it takes 0.1 s to import

    graph = graph + scipy.sparse.eye_array(nodes := graph.shape[0], dtype=bool)
    # A good order leaves the nearly dense rows to the end.
    others = np.flatnonzero(np.diff(graph.indptr) <= 10 * math.sqrt(nodes))
    graph = _without_free_nodes(graph if len(others) == nodes else graph[others][:, others])
    if not (left := graph.shape[0]):
        return nodes - len(others)
    places = np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True))
    opened = np.bincount(np.minimum.reduceat(places[graph.indices], graph.indptr[:-1]), minlength=left)
    return int(np.cumsum(opened - 1).max()) + nodes - len(others)


def _without_free_nodes(graph: Any) -> Any:
    """Eliminates trees and chains, which are wide in that order but cost nothing. No two in a round are neighbours."""
    random = np.random.default_rng(0)
    while nodes := graph.shape[0]:
        ranks = (1 + random.random(nodes)) * (np.diff(graph.indptr) <= _FREE_ROW)
        is_free = (ranks > 0) & (ranks == np.maximum.reduceat(ranks[graph.indices], graph.indptr[:-1]))
        if is_free.sum() < _LEAST_ELIMINATED * nodes:
            break
        kept = graph[~is_free]
        graph = kept[:, ~is_free] + (links := kept[:, is_free]) @ links.T
    return graph
