"""The iterative solvers of SciPy and CuPy, on a matrix and on its operator."""

import importlib

import numpy as np
import pytest
import scipy.sparse.linalg

import plait
from tests.helpers import SMALL, SMALL_X, host, listed, mirrored, random_values, solvable

forms = pytest.mark.parametrize("form", [lambda a: a, plait.as_linear_operator], ids=["matrix", "operator"])


@pytest.fixture(
    params=[
        ("cpu", "scipy", "numpy"),
        pytest.param(("cuda", "scipy", "numpy"), marks=pytest.mark.gpu),
        pytest.param(("cuda", "cupyx.scipy", "cupy"), marks=pytest.mark.gpu),
    ],
    ids=lambda param: f"{param[1]} on {param[0]}",
)
def setting(request):
    device, library, arrays = request.param
    return device, importlib.import_module(f"{library}.sparse.linalg"), importlib.import_module(arrays)


@forms
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_solvers(setting, rng, form, dtype):
    device, solvers, xp = setting
    source, b = solvable(rng, 80, dtype), random_values(rng, 80, dtype)
    a, hermitian = plait.matrix(source, device=device), mirrored(source.toarray(), "lower", True)
    for solver, view, dense in [(solvers.cg, a.hermitian("lower"), hermitian), (solvers.gmres, a, source.toarray())]:
        x, failure = solver(form(view), xp.asarray(b), rtol=1e-11)
        assert not failure
        np.testing.assert_allclose(host(x), np.linalg.solve(dense, b), atol=1e-9)
    values = solvers.eigsh(form(a.hermitian("lower")), k=3, which="LA", return_eigenvectors=False)
    np.testing.assert_allclose(sorted(listed(values)), np.linalg.eigvalsh(hermitian)[-3:], atol=1e-9)


@forms
def test_scipys_eigenvectors_of_the_identity(place, form):  # cupy/cupy#7495
    values, vectors = scipy.sparse.linalg.eigsh(form(place.matrix(np.eye(100))), k=6)
    np.testing.assert_allclose(values, 1)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(6), atol=1e-12)


def test_an_operator_has_an_adjoint_and_follows_new_values(place):
    a, x = place.matrix(SMALL * 1j), place.array(SMALL_X)
    operator = plait.as_linear_operator(a)
    assert listed(operator.H @ x) == [-13j, -6j, -17j]
    a.set_values(np.ones(5))
    assert listed(operator @ place.xp.ones((3, 2))) == [[2, 2], [1, 1], [2, 2]]


def test_an_operator_of_another_librarys_matrix():
    operator = plait.as_linear_operator(scipy.sparse.coo_array(SMALL))
    assert isinstance(operator, scipy.sparse.linalg.LinearOperator)
    assert operator.matvec(SMALL_X).tolist() == [7, 6, 19]
