"""Finds a plate's conductivity from its temperatures, by JAX's gradient through a sparse solve.

The plate is a grid of cells, and its border is held at 0. Each of three heaters gives one field of temperatures.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import plait
from plait import linalg


def model(side: int) -> Callable[[jax.Array], jax.Array]:
    """Gives the temperatures as a function of the logarithm of each cell's conductivity."""
    cells = np.arange(side**2).reshape(side, side)
    low, high = np.c_[[cells[:-1].ravel(), cells[1:].ravel()], [cells[:, :-1].ravel(), cells[:, 1:].ravel()]]
    border = np.r_[cells[0], cells[-1], cells[:, 0], cells[:, -1]]
    rows, columns = np.r_[low, high, low, high, border], np.r_[high, low, low, high, border]
    pattern = plait.SparseMatrix.from_coo(rows, columns, None, (side**2, side**2))
    x, y = np.indices((side, side)).reshape(2, -1) / side
    heaters = np.stack([np.ones_like(x), np.cos(3 * x), np.cos(3 * y)], axis=1) / side**2

    def temperatures(log_conductivity: jax.Array) -> jax.Array:
        k = jnp.exp(log_conductivity)
        face = (k[low] + k[high]) / 2
        A = pattern.with_values(jnp.concatenate([-face, -face, face, face, 2 * k[border]]), order="source")
        return linalg.solve(A, heaters)

    return temperatures


def fit(side: int, steps: int) -> float:
    """Gives the error of the fitted logarithm, relative to the true one."""
    x, y = np.indices((side, side)).reshape(2, -1) / side
    truth, temperatures = np.exp(-20 * ((x - 0.6) ** 2 + (y - 0.4) ** 2)), model(side)
    measured = jax.jit(temperatures)(truth)

    @jax.jit
    @jax.value_and_grad
    def misfit(guess: jax.Array) -> jax.Array:
        return jnp.sum((temperatures(guess) - measured) ** 2) / jnp.mean(measured**2)

    found = scipy.optimize.minimize(misfit, np.zeros(side**2), jac=True, method="L-BFGS-B", options={"maxiter": steps})
    return float(np.linalg.norm(found.x - truth) / np.linalg.norm(truth))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(f"the conductivity of 1,024 cells is found within {fit(32, 100):.1%}")
