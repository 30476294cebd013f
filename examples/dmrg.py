"""The ground state of an open Heisenberg chain by two-site DMRG with U(1) symmetry, and by exact diagonalisation.

The key of a spin is 1 for up and 0 for down, and that of a bond counts the up spins to its left.
"""

from itertools import product

import numpy as np
import scipy.sparse.linalg

import plait
from plait import BlockLayout, BlockTensor, linalg

IDENTITY, Z, RAISE = np.eye(2), np.diag([-0.5, 0.5]), np.array([[0.0, 0], [1, 0]])
BOND = [(0.5 * RAISE.T, RAISE), (Z, Z), (0.5 * RAISE, RAISE.T)]  # S . S, as a sum of products
SPIN = {0: 1, 1: 1}

# Environments are (ket bond, operator bond, bra bond), sites (left, spin, right), operators (left, right, out, in).
HAMILTONIAN = "astb,axc,xyus,yzvt,bzd->cuvd"
GROW_LEFT = "axc,asb,xyus,cud->byd"
GROW_RIGHT = "byd,asb,xyus,cud->axc"


def site_operator(device: str) -> BlockTensor:
    """A matrix product operator. The key of its bond is the change in up spins that the open term has made."""
    whole, not_begun, ended = np.zeros((5, 5, 2, 2)), 1, 3
    whole[not_begun, not_begun] = whole[ended, ended] = IDENTITY
    for state, (first, second) in zip((0, 2, 4), BOND, strict=True):
        whole[not_begun, state], whole[state, ended] = first, second
    states = {-1: slice(0, 1), 0: slice(1, 4), 1: slice(4, 5)}
    keys = product(states, states, SPIN, SPIN)
    blocks = {(x, y, u, s): whole[states[x], states[y], u : u + 1, s : s + 1] for x, y, u, s in keys}
    return BlockTensor.from_blocks({key: block for key, block in blocks.items() if block.any()}, device)


class Chain:
    """A matrix product state with its environments. It starts as down, up, down, and so on."""

    def __init__(self, spins: int, device: str = "cpu") -> None:
        def single(key: tuple[int, ...], values: list[float]) -> BlockTensor:
            return BlockTensor.from_blocks({key: np.reshape(values, (1, -1, 1))}, device)

        self.operator, ups = site_operator(device), spins // 2
        self.sites = [single((site // 2, site % 2, (site + 1) // 2), [1.0]) for site in range(spins)]
        self.left, self.right = {0: single((0, 0, 0), [1.0, 0, 0])}, {spins: single((ups, 0, ups), [0.0, 0, 1])}
        for site in range(spins - 1, 1, -1):
            self.grow(site, rightwards=False)

    def sweep(self, most_states: int) -> float:
        """Goes to the right and back. Gives the energy."""
        last = len(self.sites) - 2
        for site, rightwards in [*product(range(last), [True]), *product(range(last, -1, -1), [False])]:
            energy, pair = self.lowest(site, self.pair(site))
            self.split(site, pair, most_states, rightwards)
            self.grow(site if rightwards else site + 1, rightwards)
        return energy

    def pair(self, site: int) -> BlockTensor:
        """Joins two sites. The result has every block that the symmetry allows, since the solver may fill them."""
        first, second = self.sites[site : site + 2]
        lefts, rights = first.sectors[0], second.sectors[2]
        keys = [(a, s, t, a + s + t) for a, s, t in product(lefts, SPIN, SPIN) if a + s + t in rights]
        layout = BlockLayout([lefts, SPIN, SPIN, rights], keys)
        out = BlockTensor(layout, np.empty_like(first.data, shape=layout.size))
        return plait.einsum("asb,btc->astc", first, second, out=out)

    def lowest(self, site: int, pair: BlockTensor) -> tuple[float, BlockTensor]:
        """The lowest eigenvalue and its vector. The Hamiltonian is a plan that holds all operands but the state."""
        hamiltonian = self.left[site], self.operator, self.operator, self.right[site + 2]
        start = pair.data + 1e-12  # eigsh distrusts an exact eigenvector, and would search again from a random one
        with plait.plan(plait.einsum, HAMILTONIAN, pair, *hamiltonian, constants=[1, 2, 3, 4], tune=False) as operator:
            energies, states = linalg.eigsh(operator, k=1, which="SA", v0=start, ncv=6, tol=1e-6)
        return float(energies[0]), pair.with_data(states[:, 0])

    def split(self, site: int, pair: BlockTensor, most_states: int, rightwards: bool) -> None:
        """The site that the sweep leaves behind is orthonormal."""
        absorb = "right" if rightwards else "left"
        first, _, second, _ = plait.svd("astb->ask,ktb", pair, max_rank=most_states, absorb=absorb, label=sum)
        self.sites[site : site + 2] = first, second

    def grow(self, site: int, rightwards: bool) -> None:
        """Adds a site to the environment on its left, or on its right."""
        factors = self.sites[site], self.operator, self.sites[site].conj()
        if rightwards:
            self.left[site + 1] = plait.einsum(GROW_LEFT, self.left[site], *factors)
        else:
            self.right[site] = plait.einsum(GROW_RIGHT, self.right[site + 1], *factors)


def ground_energy(spins: int, most_states: int, device: str = "cpu", sweeps: int = 3) -> float:
    chain = Chain(spins, device)
    return [chain.sweep(most_states) for _ in range(sweeps)][-1]


def exact_energy(spins: int) -> float:
    bond, eye = sum(np.kron(*factors) for factors in BOND), scipy.sparse.eye_array
    terms = (
        scipy.sparse.kron(scipy.sparse.kron(eye(2**site), bond), eye(2 ** (spins - site - 2)))
        for site in range(spins - 1)
    )
    return float(scipy.sparse.linalg.eigsh(sum(terms), k=1, which="SA")[0][0])


if __name__ == "__main__":
    print(f"DMRG:  {ground_energy(14, 48, 'auto'):.9f}\nexact: {exact_energy(14):.9f}")
