"""One small case of each operation, with its dense reference. They are small enough for the emulator."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import softmax

import plait
from tests.helpers import host, random_values, solvable, with_row_lengths

SIZE = 12


class Case(NamedTuple):
    operation: Callable
    arguments: Callable  # of the matrix and the dense operands
    reference: Callable  # of the same, all dense
    shapes: tuple = ()  # of the dense operands
    source: Callable = lambda rng: solvable(rng, SIZE, density=0.4)

    def operands(self, rng):
        return [random_values(rng, shape) for shape in self.shapes]


def _one_long_row(rng):
    """It is summed in pieces, through scratch memory that runs must not share."""
    return with_row_lengths(rng, [4200, 3], 4200)


CASES = {
    "vector": Case(plait.multiply, lambda a, x: (a, x), np.matmul, [SIZE]),
    "long row": Case(plait.multiply, lambda a, x: (a, x), np.matmul, [4200], _one_long_row),
    "transpose": Case(plait.multiply, lambda a, x: (2 * a.T, x), lambda a, x: 2 * a.T @ x, [SIZE]),
    "symmetric": Case(
        plait.multiply, lambda a, x: (a.symmetric("lower"), x), lambda a, x: (np.tril(a) + np.tril(a, -1).T) @ x, [SIZE]
    ),
    "from the left": Case(plait.multiply, lambda a, x: (x, a), lambda a, x: x @ a, [SIZE]),
    "rows from the left": Case(plait.multiply, lambda a, x: (x, a), lambda a, x: x @ a, [(4, SIZE)]),
    "columns": Case(plait.multiply, lambda a, x: (a, x), np.matmul, [(SIZE, 4)]),
    "leading axes": Case(plait.multiply, lambda a, x: (a, x), np.matmul, [(2, 4200, 2)], _one_long_row),
    "solve": Case(
        plait.triangular_solve,
        lambda a, b: (a.triangle("lower"), b),
        lambda a, b: np.linalg.solve(np.tril(a), b),
        [SIZE],
    ),
    "sum": Case(plait.add, lambda a: (a, a.T), lambda a: a + a.T),
    "sparse product": Case(plait.multiply, lambda a: (a, a), lambda a: a @ a),
    "sampled": Case(
        plait.sampled_multiply, lambda a, u, v: (a, u, v), lambda a, u, v: (a != 0) * (u @ v), [(SIZE, 4), (4, SIZE)]
    ),
    "sampled sum": Case(
        plait.sampled_add, lambda a, u, v: (a, u, v), lambda a, u, v: (a != 0) * (u[..., None] + v), [(2, SIZE), SIZE]
    ),
    "softmax": Case(plait.softmax, lambda a: (a,), lambda a: softmax(np.where(a != 0, a, -np.inf), axis=1)),
    "einsum": Case(
        plait.einsum,
        lambda a, *vectors: ("ij,j,kl,l,i,k->", *vectors),
        lambda a, *vectors: np.einsum("ij,j,kl,l,i,k->", *vectors),
        [(3, 3), 3, (3, 3), 3, 3, 3],
    ),
    "einsum of one product": Case(plait.einsum, lambda a, x: ("ij,j->i", a, x), np.matmul, [SIZE]),
    "sparse einsum": Case(
        plait.einsum, lambda a, x, y: ("ij,jk,k,i->i", a, a, x, y), lambda a, x, y: a @ a @ x * y, [SIZE, SIZE]
    ),
    "sparse einsum of every kind of step": Case(
        plait.einsum,
        lambda a, u, v, x: ("ij,ik,jk,jhd->ihd", a, u, v, x),
        lambda a, u, v, x: np.einsum("ij,ik,jk,jhd->ihd", a, u, v, x),
        [(SIZE, 2), (SIZE, 2), (SIZE, 2, 2)],
    ),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_result(found, case, source, operands):
    found = host(found.to("cpu").toarray() if isinstance(found, plait.SparseMatrix) else found)
    np.testing.assert_allclose(found, case.reference(source.toarray(), *map(host, operands)), atol=1e-10)
