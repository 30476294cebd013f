"""A matrix in the hands of SciPy, and of programs that were written for SciPy's."""

import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg

import plait
from tests.helpers import SMALL, SMALL_X, host, listed, refused


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "dia_matrix", "lil_array"])
def test_scipys_matrix_on_the_left(place, kind):
    source, a = getattr(scipy.sparse, kind)(SMALL.T), place.matrix(SMALL)
    for found, expected in [
        (source @ a, SMALL.T @ SMALL),
        (source + a, SMALL.T + SMALL),
        (source - a, SMALL.T - SMALL),
    ]:
        assert (found.device, listed(found.toarray())) == (place.device, expected.tolist())


@pytest.mark.gpu
def test_cupys_matrix_on_the_left():
    a = plait.matrix(SMALL, device="cuda")
    assert listed((a.to_cupy() @ a).toarray()) == (SMALL @ SMALL).tolist()


CALLS = {
    "vstack": lambda a: scipy.sparse.vstack([a, a]),
    "block_diag": lambda a: scipy.sparse.block_diag([a, a]),
    "kron": lambda a: scipy.sparse.kron(a, a),
    "tril": scipy.sparse.tril,
    "csr_array": scipy.sparse.csr_array,
    "save_npz": lambda a: scipy.sparse.save_npz(io.BytesIO(), a),
    "mmwrite": lambda a: scipy.io.mmwrite(io.BytesIO(), a),
    "expm_multiply": lambda a: scipy.sparse.linalg.expm_multiply(a, np.ones(a.shape[0])),
    "expm_multiply at times": lambda a: scipy.sparse.linalg.expm_multiply(a, np.ones(a.shape[0]), 0, 1, 3),
    "spsolve": lambda a: scipy.sparse.linalg.spsolve(a, np.ones(a.shape[0])),
    "splu": scipy.sparse.linalg.splu,
    "norm": scipy.sparse.linalg.norm,
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", CALLS)
def test_scipys_functions_give_advice_that_works_and_make_nothing_dense(name, monkeypatch):
    a = plait.matrix(SMALL)
    with monkeypatch.context() as patch, pytest.raises(plait.PlaitError, match=r"A\.to_scipy\(\)"):
        patch.setattr(np, "eye", None)
        CALLS[name](a)
    CALLS[name](a.to_scipy())


def test_the_advice_for_expm_multiply_keeps_the_matrix_where_it_is(place):
    a = place.matrix(SMALL)
    found = scipy.sparse.linalg.expm_multiply(scipy.sparse.linalg.aslinearoperator(a), SMALL_X, traceA=a.trace().item())
    np.testing.assert_allclose(found, scipy.linalg.expm(SMALL) @ SMALL_X, rtol=1e-12)


def test_every_attribute_of_scipys_is_there_or_names_the_way():
    a, source = plait.matrix(SMALL), scipy.sparse.csr_matrix(SMALL)
    for name in dir(source):
        if not name.startswith("_") and not hasattr(a, name) and name != "maxprint":
            with refused(AttributeError, f"has no '{name}': .*(A[.[]|leave this step out)"):
                getattr(a, name)
    with refused(AttributeError, "would be lost.*set_values"):
        a.data = np.ones(5)
    with refused(AttributeError, "has no 'nonsense'$"):
        a.nonsense  # noqa: B018
    assert a.tocsr() is a and a.tocsr(copy=True) is not a
    assert listed(a.transpose().dot(SMALL_X)) == (SMALL.T @ SMALL_X).tolist()


def test_scikit_fems_condense(place):
    skfem = pytest.importorskip("skfem")
    from skfem.models.poisson import laplace, unit_load

    basis = skfem.Basis(skfem.MeshTri().refined(3), skfem.ElementTriP1())
    source, load, boundary = laplace.assemble(basis), unit_load.assemble(basis), basis.get_dofs()
    x, a = basis.doflocs[0].copy(), place.matrix(source)
    inner, right_side, _, free = skfem.condense(a, load, x=x, D=boundary)
    assert inner.device == place.device
    expected = skfem.solve(*skfem.condense(source, load, x=x, D=boundary))
    np.testing.assert_allclose(scipy.sparse.linalg.cg(inner, right_side, rtol=1e-12)[0], expected[free], atol=1e-10)

    fixed = boundary.flatten()
    load[fixed] = x[fixed]
    np.testing.assert_allclose(np.linalg.solve(host(a.with_identity_rows(fixed).toarray()), load), expected, atol=1e-12)
