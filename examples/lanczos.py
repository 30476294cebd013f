"""The ground state of a Heisenberg ring, by the Lanczos method. Only the Hamiltonian's lower triangle is stored."""

from typing import Any

import numpy as np
import scipy.linalg

import plait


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


def ground_state(hamiltonian: plait.SparseMatrix, most_steps: int = 200, tolerance: float = 1e-10) -> tuple[float, Any]:
    """The lowest eigenvalue and its vector, on the matrix's device."""
    if hamiltonian.device == "cpu":
        xp = np
    else:
        import cupy as xp
    basis = xp.empty((most_steps, hamiltonian.shape[0]), hamiltonian.dtype)
    vector = xp.asarray(np.random.default_rng(0).standard_normal(hamiltonian.shape[0]), hamiltonian.dtype)
    diagonal, norms = [], [float(xp.linalg.norm(vector))]
    with plait.plan(plait.multiply, hamiltonian, vector) as apply:
        for step in range(most_steps):
            basis[step] = vector / norms[-1]
            apply(basis[step], out=vector)
            diagonal.append(float(xp.vdot(basis[step], vector).real))
            known = basis[: step + 1]
            for _ in range(2):  # once is not enough to keep the basis orthogonal
                vector -= (known @ vector.conj()).conj() @ known
            energies, weights = scipy.linalg.eigh_tridiagonal(diagonal, norms[1:], select="i", select_range=(0, 0))
            norms.append(float(xp.linalg.norm(vector)))
            if norms[-1] * abs(weights[-1, 0]) < tolerance:  # the residual; this also ends a breakdown
                return float(energies[0]), xp.asarray(weights[:, 0]) @ known
    raise RuntimeError(f"no convergence in {most_steps} steps")


if __name__ == "__main__":
    energy, _ = ground_state(heisenberg_ring(14, "auto"))
    print(f"energy a site: {energy / 14:.10f}")
