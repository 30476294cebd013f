"""Seeded random programs of the operations on entries, mixed with products, against SciPy."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import DTYPES
from tests.sparse.entries.helpers import assert_same, dense, whole_numbers

STEPS, MOST_ROWS = 14, 24


def an_index(rng, extent):
    ends = rng.integers(-extent, extent + 1, 2).tolist()
    return [
        slice(min(ends), None, int(rng.choice([1, 1, 2, -1, -3]))),
        rng.integers(-extent, extent, rng.integers(1, 9)),
        rng.permutation(extent)[: rng.integers(1, extent + 1)],
        rng.random(extent) < 0.8,
    ][rng.integers(4)]


def with_diagonal(source, d):
    changed = source.tolil()
    changed.setdiag(d)
    return changed


# Each gets the library, a matrix, another of its shape, and a generator. The entries stay small whole numbers.
OPERATIONS = [
    lambda own, a, b, rng: a[an_index(rng, a.shape[0])],
    lambda own, a, b, rng: a[:, an_index(rng, a.shape[1])],
    lambda own, a, b, rng: a[rng.integers(a.shape[0]) :, an_index(rng, a.shape[1])],
    lambda own, a, b, rng: a[np.ix_(*(rng.integers(0, extent, 6) for extent in a.shape))],
    lambda own, a, b, rng: a.T,
    lambda own, a, b, rng: -a.conj(),
    lambda own, a, b, rng: a.copy(),
    lambda own, a, b, rng: pickle.loads(pickle.dumps(a)),
    lambda own, a, b, rng: abs(a.real) - a.imag,
    lambda own, a, b, rng: a.power(2),
    lambda own, a, b, rng: a.multiply(b),
    lambda own, a, b, rng: a.multiply(rng.integers(-1, 3, (a.shape[0], 1))),
    lambda own, a, b, rng: a.multiply(a.sum(0)),
    lambda own, a, b, rng: a.multiply(a != b),
    lambda own, a, b, rng: own.prune(own.add(a, b)),
    lambda own, a, b, rng: own.multiply(a, b.T),
    lambda own, a, b, rng: own.multiply(own.library.diags(a.count_nonzero(1) / 1), a),
    lambda own, a, b, rng: own.with_diagonal(a, rng.integers(-2, 3, min(a.shape))),
    lambda own, a, b, rng: own.library.tril(a, int(rng.integers(-2, 5))),
    lambda own, a, b, rng: own.library.triu(a, int(rng.integers(-5, 2))),
    lambda own, a, b, rng: own.library.hstack([a, b]),
    lambda own, a, b, rng: own.library.vstack([b, a]),
    lambda own, a, b, rng: own.library.block_diag([a, b.T]),
    lambda own, a, b, rng: own.block([[a, None], [b, own.library.eye(a.shape[0])]]),
    lambda own, a, b, rng: own.library.kron(b[:2, :3], a),
]
SCIPY = SimpleNamespace(
    library=scipy.sparse,
    block=scipy.sparse.block_array,
    add=lambda a, b: a + b,
    multiply=lambda a, b: a @ b,
    prune=lambda a: a,
    with_diagonal=with_diagonal,
)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(target, seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 4]
    own = SimpleNamespace(
        library=plait,
        block=plait.block,
        add=lambda a, b: target.run(seed % 2, plait.add, a, b),
        multiply=lambda a, b: target.call(seed % 2, a, b),
        prune=plait.SparseMatrix.prune,
        with_diagonal=plait.SparseMatrix.with_diagonal,
    )
    source = None
    for step in range(STEPS):
        if source is None or not source.nnz or max(source.shape) > MOST_ROWS or abs(source).max() > 30:
            a = target.matrix(source := whole_numbers(rng, rng.integers(2, 10, 2), dtype, 0.6))
        operation, other = OPERATIONS[rng.integers(len(OPERATIONS))], whole_numbers(rng, source.shape, dtype, 0.5)
        a = operation(own, a, target.matrix(other), np.random.default_rng([seed, step]))
        source = scipy.sparse.csr_array(operation(SCIPY, source, other, np.random.default_rng([seed, step])))
        assert_same(a, source)
        assert a.device == target.device
        x = rng.integers(-2, 3, a.shape[1]).astype(dtype)
        assert_same(target.multiply(a, target.array(x)), source @ x)
        if 0 not in a.shape:
            assert dense(a.real.max(0)).tolist() == source.toarray().real.max(0).tolist()
