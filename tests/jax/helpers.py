import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import plait

# It is not symmetric, and row 3 and column 0 have only their diagonal.
MASK = np.array([[1, 1, 0, 0, 1], [0, 1, 1, 0, 0], [0, 1, 1, 1, 1], [0, 0, 0, 1, 0], [0, 0, 1, 1, 1]], bool)
ROWS, COLUMNS = MASK.nonzero()


def random(rng, shape, dtype="float64"):
    values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return (values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def values_for(rng, dtype="float64", batch=()):
    """The diagonal outweighs the rest."""
    return random(rng, (*batch, len(ROWS)), dtype) + (8 * (ROWS == COLUMNS)).astype(dtype)


def matrix_on(place, values):
    return plait.matrix(scipy.sparse.csr_array((values, (ROWS, COLUMNS)), shape=MASK.shape), device=place.device)


def dense_of(values):
    return jnp.zeros((*values.shape[:-1], *MASK.shape), values.dtype).at[..., ROWS, COLUMNS].set(values)


def assert_close(found, expected, tolerance=1e-9):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, own), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype), path
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance, err_msg=str(path))
