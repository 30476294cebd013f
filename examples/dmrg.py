"""The ground state of an open Heisenberg chain by two-site DMRG, checked against exact diagonalisation."""

from typing import Any

import numpy as np
import scipy.sparse.linalg

import plait
from plait import linalg

IDENTITY, Z, RAISE = np.eye(2), np.diag([0.5, -0.5]), np.array([[0.0, 1], [0, 0]])
BOND = [(0.5 * RAISE, RAISE.T), (0.5 * RAISE.T, RAISE), (Z, Z)]  # S . S, as a sum of products

# Environments are (ket bond, operator bond, bra bond), sites (left, spin, right), operators (left, right, out, in).
HAMILTONIAN = "astb,axc,xyus,yzvt,bzd->cuvd"
GROW_LEFT = "axc,asb,xyus,cud->byd"
GROW_RIGHT = "byd,asb,xyus,cud->axc"


def site_operator() -> np.ndarray:
    """A matrix product operator. State 0 of its bond means that no term has begun, and 4 that one has ended."""
    operator = np.zeros((5, 5, 2, 2))
    operator[0, 0] = operator[4, 4] = IDENTITY
    for state, (first, second) in enumerate(BOND, 1):
        operator[0, state], operator[state, 4] = first, second
    return operator


def lowest(hamiltonian: tuple[Any, ...], start: Any) -> tuple[float, Any]:
    """The lowest eigenvalue and its vector. The Hamiltonian is a plan that holds all operands but the state."""
    with plait.plan(plait.einsum, HAMILTONIAN, start, *hamiltonian, constants=[1, 2, 3, 4], tune=False) as operator:
        energies, states = linalg.eigsh(operator, k=1, which="SA", v0=start, ncv=10, tol=1e-6)
    return float(energies[0]), states.reshape(start.shape)


def split(pair: Any, most_states: int, rightwards: bool, xp: Any) -> tuple[Any, Any]:
    """Two sites. The one that the sweep leaves behind is orthonormal."""
    u, weights, v = map(xp.asarray, np.linalg.svd(_on_host(pair).reshape(2 * len(pair), -1), full_matrices=False))
    u, weights, v = u[:, :most_states], weights[:most_states], v[:most_states]
    u, v = (u, weights[:, None] * v) if rightwards else (u * weights, v)
    return u.reshape(len(pair), 2, -1), v.reshape(len(weights), 2, -1)


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def ground_energy(spins: int, most_states: int, xp: Any = np, sweeps: int = 3) -> float:
    """`xp` is NumPy or CuPy."""
    operator = xp.asarray(site_operator())
    sites = [xp.asarray(np.eye(2)[site % 2].reshape(1, 2, 1)) for site in range(spins)]  # up, down, up, ...
    left, right = {0: xp.asarray(np.eye(5)[0].reshape(1, 5, 1))}, {spins: xp.asarray(np.eye(5)[4].reshape(1, 5, 1))}
    for site in range(spins - 1, 1, -1):
        right[site] = plait.einsum(GROW_RIGHT, right[site + 1], sites[site], operator, sites[site])

    steps = [(site, True) for site in range(spins - 1)] + [(site, False) for site in range(spins - 2, -1, -1)]
    for site, rightwards in steps * sweeps:
        pair = plait.einsum("asb,btc->astc", sites[site], sites[site + 1])
        energy, pair = lowest((left[site], operator, operator, right[site + 2]), pair)
        first, second = sites[site : site + 2] = split(pair, most_states, rightwards, xp)
        if rightwards:
            left[site + 1] = plait.einsum(GROW_LEFT, left[site], first, operator, first)
        else:
            right[site + 1] = plait.einsum(GROW_RIGHT, right[site + 2], second, operator, second)
    return energy


def exact_energy(spins: int) -> float:
    bond, eye = sum(np.kron(*factors) for factors in BOND), scipy.sparse.eye_array
    terms = (
        scipy.sparse.kron(scipy.sparse.kron(eye(2**site), bond), eye(2 ** (spins - site - 2)))
        for site in range(spins - 1)
    )
    return float(scipy.sparse.linalg.eigsh(sum(terms), k=1, which="SA")[0][0])


if __name__ == "__main__":
    if plait.matrix([[1.0]], device="auto").device == "cpu":
        xp = np
    else:
        import cupy as xp
    print(f"DMRG:  {ground_energy(14, 48, xp):.9f}\nexact: {exact_energy(14):.9f}")
