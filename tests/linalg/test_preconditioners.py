"""Each preconditioner is the matrix that its definition gives, follows new values, and works in other solvers."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

from plait import linalg
from plait._backends.threads import factors
from tests.conftest import needs_numba
from tests.emulator import not_emulated
from tests.helpers import DTYPES, host, random_sparse, refused
from tests.linalg.problems import (
    Counter,
    assert_solves,
    convection,
    in_type,
    poisson,
    right_side,
    saddle_point,
    tolerance_for,
    unevenly_scaled,
)

MAKERS = {
    "jacobi": linalg.jacobi,
    "blocks": lambda a: linalg.jacobi(a, block_size=5),
    "chebyshev": linalg.chebyshev,
    "ilu0": linalg.ilu0,
    "ilu0 natural": lambda a: linalg.ilu0(a, "natural"),
    "ilu0 colors": lambda a: linalg.ilu0(a, "colors"),
    "ic0": linalg.ic0,
}
every_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
both_orders = pytest.mark.parametrize("ordering", ["natural", "colors"])


def as_dense(m):
    return m @ np.eye(m.shape[0], dtype=m.dtype)


def by_definition(a, ordering):
    """Gives L U of ILU(0), by elimination on a dense array."""
    size, stored = a.shape[0], (a.toarray() != 0) | np.eye(a.shape[0], dtype=bool)
    colors = np.zeros(size, int)
    for neighbours in (stored, stored | stored.T) if ordering == "colors" else ():
        for row in range(size):
            colors[row] = min(set(range(size)) - set(colors[:row][neighbours[row, :row]]))
        if (stored & (colors == colors[:, None])).sum() == size:
            break
    order = np.ix_(*[np.argsort(colors, kind="stable")] * 2)
    both, stored, product = a.toarray()[order].astype(complex), stored[order], np.empty(a.shape, complex)
    for step in range(size):
        both[step + 1 :, step] /= both[step, step]
        both[step + 1 :, step + 1 :] -= np.outer(both[step + 1 :, step], both[step, step + 1 :])
        both *= stored
    product[order] = (np.tril(both, -1) + np.eye(size)) @ np.triu(both)
    return product


def assert_inverts(m, dense):
    np.testing.assert_allclose(as_dense(m) @ dense, np.eye(len(dense)), atol=tolerance_for(m.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_jacobi_inverts_the_diagonal_blocks(place, rng, dtype, size):
    a = random_sparse(rng, (23, 23), dtype) + 9 * sp.eye_array(23, dtype=dtype)
    blocks = [a.toarray()[first : first + size, first : first + size] for first in range(0, 23, size)]
    assert_inverts(linalg.jacobi(place.matrix(a), size), scipy.linalg.block_diag(*blocks))


def test_blocks_are_pivoted(place):
    a = scipy.linalg.block_diag(*[np.roll(np.diag([1.0, 2, 4]), 1, axis=0)] * 2)
    assert_inverts(linalg.jacobi(place.matrix(a), 3), a)


@both_orders
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0.05, 0.3])
def test_ilu0_is_its_definition(place, rng, ordering, dtype, density):
    a = sp.csr_array(random_sparse(rng, (40, 40), dtype, density) + 12 * sp.eye_array(40, dtype=dtype))
    assert_inverts(linalg.ilu0(place.matrix(a), ordering), by_definition(a, ordering))


@needs_numba
@both_orders
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_the_compiled_factorisation_is_the_same(rng, monkeypatch, ordering, dtype):
    monkeypatch.setattr(factors, "_FEWEST_COMPILED_STEPS", 0)
    a = sp.csr_array(random_sparse(rng, (40, 40), dtype) + 12 * sp.eye_array(40, dtype=dtype))
    assert_inverts(linalg.ilu0(a, ordering), by_definition(a, ordering))
    assert not factors.why_no_numba()  # or the interpreter has stood in


@both_orders
def test_a_dense_row_and_column_and_more_than_64_colours(place, rng, ordering):
    arrow = np.diag(np.full(80, 90.0))
    arrow[0, 1:], arrow[1:, 0], arrow[5, 70] = rng.normal(size=79), rng.normal(size=79), 3
    assert_inverts(linalg.ilu0(place.matrix(arrow), ordering), by_definition(sp.csr_array(arrow), ordering))
    full = rng.normal(size=(70, 70)) + 30 * np.eye(70)
    np.testing.assert_allclose(linalg.ilu0(place.matrix(full), ordering) @ full[:, 0], np.eye(70)[0], atol=1e-12)


@both_orders
@pytest.mark.parametrize("sign", [1, -1])
def test_ic0_is_its_definition(place, ordering, sign):
    a = in_type(sign * unevenly_scaled(poisson(6)), "complex128")
    m = linalg.ic0(place.matrix(a), ordering)
    assert_inverts(m, by_definition(a, ordering))
    assert ("2 colours" if ordering == "colors" else "natural order") in m.explain()


def test_ic0_enlarges_the_diagonal_until_it_is_definite(place):
    kershaw = np.array([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])
    m = linalg.ic0(place.matrix(kershaw), "natural")
    assert np.linalg.eigvalsh(as_dense(m)).min() > 0
    assert "diagonal times 1.256" in m.explain()


@pytest.mark.parametrize("is_stored", [False, True])
def test_ilu0_with_an_unstored_diagonal_entry(place, is_stored):
    rows, columns, values = [0, 0, 1, 1, 2, 2, 1], [0, 1, 0, 2, 1, 2, 1], [2.0, 1, 4, 1, 2, 3, 0]
    count = 6 + is_stored
    a = place.matrix(sp.coo_array((values[:count], (rows[:count], columns[:count]))))
    np.testing.assert_allclose(linalg.ilu0(a) @ np.array([4.0, 7, 13]), [1, 2, 3])


def test_a_saddle_point_matrix_keeps_its_order(place):
    a = saddle_point(6)
    m, b = linalg.ilu0(place.matrix(a)), right_side(a)
    assert "natural order" in m.explain()
    assert_solves(a, linalg.gmres(place.matrix(a), b, M=m), b, 1e-5)


@pytest.mark.parametrize("degree", [0, 1, 2, 5])
def test_chebyshev_is_its_polynomial(place, degree):
    a = unevenly_scaled(poisson(5))
    m = linalg.chebyshev(place.matrix(a), degree)
    low, high = map(float, m.explain().split("[")[1].split("]")[0].split(","))
    values = np.sort(np.linalg.eigvals(a.toarray() / a.diagonal()[:, None]).real)
    polynomial = np.polynomial.Chebyshev.basis(degree + 1, domain=[low, high])
    found = np.linalg.eigvals(as_dense(m) @ a.toarray()).real
    np.testing.assert_allclose(np.sort(found), np.sort(1 - polynomial(values) / polynomial(0)), atol=0.03)
    assert values[-1] <= high <= 1.11 * values[-1]


@every_kind
def test_it_saves_iterations_and_follows_update(place, make):
    a = unevenly_scaled(poisson(12))
    matrix, b, plain, preconditioned = place.matrix(a), right_side(a), Counter(), Counter()
    m = make(matrix)
    linalg.cg(matrix, b, callback=plain)
    assert_solves(a, linalg.cg(matrix, b, M=m, callback=preconditioned), b, 1e-5)
    assert_solves(a, linalg.minres(matrix, b, M=m), b, 1e-5)
    assert preconditioned.calls < plain.calls / 2
    before = m @ b
    matrix.set_values((a + sp.eye_array(144)).data)
    assert np.array_equal(m @ b, before)
    m.update()
    np.testing.assert_allclose(m @ b, make(matrix) @ b, rtol=1e-12)


@every_kind
def test_its_adjoint_and_other_types_of_vectors(place, make):
    a = in_type(poisson(4) if make is linalg.ic0 else convection(4) + 1j * sp.eye_array(16), "complex64")
    m, r = make(place.matrix(a)), right_side(a)
    np.testing.assert_allclose(host(m.rmatvec(place.array(r))), as_dense(m).conj().T @ r, atol=1e-5)
    real = make(place.matrix(poisson(4), dtype="float32"))
    np.testing.assert_allclose(real @ r.astype(complex), as_dense(real) @ r, atol=1e-5)


@every_kind
def test_scipys_solvers_take_it(place, make):
    a = unevenly_scaled(poisson(6))
    m, b = make(place.matrix(a)), right_side(a)
    for method in (theirs.cg, theirs.gmres, theirs.bicg):
        assert_solves(a, method(a, b, M=m), b, 1e-5)


@pytest.mark.gpu
@not_emulated
@every_kind
def test_cupys_solvers_take_it(cupy, make):
    import cupyx.scipy.sparse.linalg

    a = unevenly_scaled(poisson(6))
    on_gpu, b = cupyx.scipy.sparse.csr_matrix(sp.csr_matrix(a)), right_side(a)
    assert_solves(a, cupyx.scipy.sparse.linalg.cg(on_gpu, cupy.asarray(b), M=make(on_gpu)), b, 1e-5)


def test_update_reads_another_librarys_matrix_again():
    a = poisson(3)
    m = linalg.jacobi(a)
    a.data *= 2
    m.update()
    assert (m @ np.ones(9)).tolist() == [0.125] * 9
    a.indices[1] = 2
    with refused(ValueError, "pattern has changed"):
        m.update()


@every_kind
def test_an_update_that_fails_changes_nothing(place, make):
    matrix, r = place.matrix(poisson(4)), np.arange(16.0)
    before = (m := make(matrix)) @ r
    for value in (0, np.nan):
        matrix.set_values(np.full(matrix.nnz, value))
        with refused(ValueError, "row|Hermitian"):
            m.update()
        assert np.array_equal(m @ r, before)


@every_kind
def test_an_empty_matrix(place, make):
    assert (make(place.matrix(sp.csr_array((0, 0)))) @ np.zeros(0)).shape == (0,)


def test_mistakes_are_named(place):
    pivotless = place.matrix(np.array([[1.0, 0, 0], [0, 1, 1], [0, 1, 1]]))
    for kind, message, make in [
        (ValueError, "breaks down in row 2, whose pivot is 0", lambda: linalg.ilu0(pivotless)),
        (ValueError, "breaks down in row 2", lambda: linalg.ilu0(pivotless, "colors")),
        (ValueError, "block of rows 0 to 2 is singular", lambda: linalg.jacobi(pivotless, 3)),
        (ValueError, "that of row 24 is 0", lambda: linalg.jacobi(place.matrix(saddle_point(6))[12:, 12:])),
        (ValueError, "diagonal entry of row 36 is 0", lambda: linalg.ic0(place.matrix(saddle_point(6)))),
        (ValueError, "needs a finite Hermitian matrix", lambda: linalg.ic0(place.matrix(convection(3)))),
        (ValueError, "block_size=65 is more than 64", lambda: linalg.jacobi(pivotless, 65)),
        (ValueError, "degree=-1 is too small", lambda: linalg.chebyshev(pivotless, -1)),
        (ValueError, "ordering='rcm'", lambda: linalg.ilu0(pivotless, "rcm")),
        (ValueError, "needs a square matrix", lambda: linalg.ilu0(pivotless[:2])),
        (ValueError, "r must have shape", lambda: linalg.jacobi(pivotless) @ np.ones(4)),
        (TypeError, "needs a sparse matrix's entries", lambda: linalg.jacobi(np.eye(2))),
    ]:
        with refused(kind, message):
            make()
