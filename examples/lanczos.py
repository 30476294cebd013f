"""The lowest states of a Heisenberg ring, by the Lanczos method. Only the Hamiltonian's lower triangle is stored."""

import numpy as np

import plait
from plait import linalg


def heisenberg_ring(spins: int, device: str) -> plait.SparseMatrix:
    """The sum of S_i . S_(i+1). Bit i of a state is spin i."""
    states = np.arange(2**spins)
    rows, columns, values = [], [], []
    for site in range(spins):
        pair = 1 << site | 1 << (site + 1) % spins
        opposite = np.bitwise_count(states & pair) == 1
        flipping = states[opposite & (states ^ pair < states)]
        rows += [states, flipping]
        columns += [states, flipping ^ pair]
        values += [np.where(opposite, -0.25, 0.25), np.full(len(flipping), 0.5)]
    triplets = map(np.concatenate, (rows, columns, values))
    return plait.SparseMatrix.from_coo(*triplets, (len(states), len(states)), device=device).hermitian("lower")


if __name__ == "__main__":
    energies, states = linalg.eigsh(heisenberg_ring(14, "auto"), k=4, which="SA")  # a singlet, and then a triplet
    print(f"energy a site: {float(energies[0]) / 14:.10f}; above it: {energies[1:] - energies[0]}")
