"""Systems for the solvers' tests, as SciPy's matrices."""

import numpy as np
import scipy.sparse as sp

from tests.helpers import host, random_values


def second_difference(n):
    return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")


def on_a_grid(line, dimensions=2):
    whole = line
    for _ in range(dimensions - 1):
        whole = sp.kronsum(whole, line)
    return sp.csr_array(whole)


def poisson(side, dimensions=2):
    return on_a_grid(second_difference(side), dimensions)


def neumann(side, dimensions=2):
    """It is singular: the constants are its null space."""
    a = poisson(side, dimensions)
    return sp.csr_array(a - sp.diags_array(a.sum(axis=1)))


def convection(side, dimensions=2, speed=0.5):
    upwind = sp.diags_array([-speed, speed], offsets=[-1, 0], shape=(side, side))
    return on_a_grid(second_difference(side) + upwind, dimensions)


def in_type(a, dtype):
    """In a complex type each row and column gets a phase, which keeps the eigenvalues, and a Hermitian matrix so."""
    if np.dtype(dtype).kind == "c":
        phases = sp.diags_array(np.exp(1j * np.arange(a.shape[0]) ** 2))
        a = phases @ a @ phases.conj()
    return sp.csr_array(a, dtype=dtype)


def unevenly_scaled(a):
    scales = sp.diags_array(1 + 9 * np.random.default_rng(1).random(a.shape[0]))
    return sp.csr_array(scales @ a @ scales)


def badly_scaled(a, decades, seeds=(0, 0)):
    left, right = (10 ** np.random.default_rng(seed).uniform(-decades, decades, a.shape[0]) for seed in seeds)
    return sp.csr_array(sp.diags_array(left) @ a @ sp.diags_array(right)).sorted_indices()


def saddle_point(side):
    a, size = poisson(side), side**2
    constraints = sp.eye_array(size // 3, size) - sp.eye_array(size // 3, size, k=size // 2)
    return sp.block_array([[a, constraints.T], [constraints, None]], format="csr")


def right_side(a, *columns):
    return random_values(np.random.default_rng(2), (a.shape[0], *columns), a.dtype)


def tolerance_for(dtype):
    return 1e-9 if np.finfo(dtype).bits == 64 else 1e-4


def relative_residual(a, x, b):
    x, b = (np.asarray(host(each)).astype(complex) for each in (x, b))
    return np.max(np.linalg.norm(b - a @ x, axis=0) / np.linalg.norm(b, axis=0))


def assert_solves(a, result, b, rtol):
    """The margin is for the rounding of the solver's own residual."""
    x, info = result
    assert info == 0
    assert relative_residual(a, x, b) <= 1.05 * rtol


class Counter:
    """This is a callback that counts its calls."""

    calls = 0

    def __call__(self, value):
        self.calls += 1
