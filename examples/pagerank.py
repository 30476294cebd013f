"""PageRank of a random web graph, by power iteration."""

from typing import Any

import numpy as np

import plait


def random_links(pages: int, device: str) -> plait.SparseMatrix:
    """Row i has the links from page i. Pages with low numbers are linked to most."""
    rng = np.random.default_rng(0)
    sources, targets = rng.integers(0, pages, 5 * pages), (pages * rng.random(5 * pages) ** 3).astype(int)
    return plait.SparseMatrix.from_coo(sources, targets, np.ones(5 * pages), (pages, pages), device=device)


def pagerank(links: plait.SparseMatrix, damping: float = 0.85, tolerance: float = 1e-10, most_steps: int = 1000) -> Any:
    pages = links.shape[0]
    rank = links.diagonal()  # a new vector on the matrix's device
    rank[...] = 1 / pages
    degrees = links @ (pages * rank)
    transitions = plait.matrix(links)
    transitions.set_values(links.values / degrees[links.row_indices])
    dead_ends = degrees == 0
    with plait.plan(plait.multiply, transitions.T, rank, alpha=damping) as follow:
        for _ in range(most_steps):
            jumps = (1 - damping + damping * (rank * dead_ends).sum()) / pages
            rank, previous = follow(rank) + jumps, rank
            if abs(rank - previous).sum() < tolerance:
                return rank
    raise RuntimeError(f"no convergence in {most_steps} steps")


if __name__ == "__main__":
    ranks = pagerank(random_links(100_000, "auto"))
    for page in (-ranks).argsort()[:3].tolist():
        print(f"page {page}: {float(ranks[page]):.5f}")
