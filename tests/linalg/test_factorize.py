"""`factorize` solves as a dense solver does, or says that the matrix is singular."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

import plait
from plait import linalg
from plait._errors import UnsuitableMatrixError
from plait._linalg.preconditioners import direct
from plait._linalg.preconditioners.preconditioner import made_from
from tests.conftest import skip_without
from tests.emulator import IS_EMULATED, not_emulated
from tests.helpers import DTYPES, Target, counted_calls, host, keep_busy, random_sparse, random_values, refused
from tests.linalg.problems import (
    assert_solves,
    badly_scaled,
    convection,
    in_type,
    neumann,
    poisson,
    relative_residual,
    right_side,
    saddle_point,
)


def without_cudss(monkeypatch):
    monkeypatch.setattr(direct, "open_library", lambda architecture: "cudss was not found")


@pytest.fixture
def cudss():
    skip_without("the emulator has no cuDSS" if IS_EMULATED else direct.why_no_cudss(0))


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cudss", "through the host"))])
def solver(request, monkeypatch):
    if request.param == "cudss":
        request.getfixturevalue("cudss")
    if request.param == "through the host":
        without_cudss(monkeypatch)
    return request.param


@pytest.fixture
def place(solver):
    return Target("scipy" if solver == "cpu" else "native")


@pytest.fixture
def factorize(solver):
    return partial(made_from, device=None, make=direct.Factors) if solver == "through the host" else linalg.factorize


def shifted(a, shift):
    return sp.csr_array(a - shift * sp.eye_array(a.shape[0]))


def assert_inverts(m, a):
    for found, dense in [(m.matmat, a.toarray()), (m.rmatmat, a.toarray().conj().T)]:
        b = right_side(a, 2)
        x, expected = found(b), np.linalg.solve(dense.astype(complex), b)
        assert x.dtype == a.dtype
        assert abs(x - expected).max() <= 40 * np.finfo(a.dtype).eps * np.linalg.cond(dense) * abs(expected).max()


KINDS = {
    "definite": poisson(7),
    "negative": -poisson(7),
    "indefinite": shifted(poisson(7), 2.9),
    "saddle point": saddle_point(6),
    "nonsymmetric": convection(7),
    "no diagonal": convection(7)[np.roll(np.arange(49), 3)],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_inverse(place, factorize, kind, dtype):
    a = in_type(KINDS[kind], dtype)
    assert_inverts(factorize(place.matrix(a)), a)


def test_random_and_complex_symmetric_matrices(place, factorize, rng):
    a = random_sparse(rng, (60, 60), "complex128", 0.15)
    for each in (a, a + a.T, sp.csr_array([[0, 1.0], [1, 0]]), sp.csr_array([[3.0]])):
        assert_inverts(factorize(place.matrix(each)), each)


@pytest.mark.parametrize(
    ("kind", "decades", "seeds"), [("definite", 60, (1, 1)), ("saddle point", 8, (1, 1)), ("nonsymmetric", 8, (1, 2))]
)
def test_bad_scales_cost_no_accuracy(place, factorize, kind, decades, seeds):
    a = badly_scaled(KINDS[kind], decades, seeds)
    x = factorize(place.matrix(a)) @ (b := right_side(a))
    assert (abs(b - a @ x) <= 1e-13 * (abs(a) @ abs(x) + abs(b))).all()


@pytest.mark.parametrize("name", ["bcsstk18", "bcircuit"])
def test_real_systems(place, factorize, workloads, name):
    a = sp.csr_array(sp.load_npz(workloads / "systems" / f"{name}.npz"))
    assert relative_residual(a, factorize(place.matrix(a)) @ (b := right_side(a)), b) < 1e-9


def test_a_singular_matrix_is_an_error(place, factorize):
    dependent = convection(7).toarray()
    dependent[5] = 0.3 * dependent[7] + 0.7 * dependent[30]
    for message, a in [
        ("singular, or too near that for float64", neumann(12)),
        ("singular, or too near that for float64", badly_scaled(neumann(12), 3, (1, 2))),
        ("or use float64", (0.1 * neumann(12)).astype("float32")),
        ("singular", sp.block_diag([poisson(12), 0.1 * neumann(2)])),
        ("singular", shifted(poisson(6), 4)),
        ("singular", dependent),
        ("singular", [[0, 0, 1.0], [0, 0, 2], [1, 3, 1]]),
        ("singular: row 0 has only zeros", np.zeros((2, 2))),
        ("singular: column 1 has only zeros", [[1.0, 0], [2, 0]]),
        ("row 1 has an infinity or a NaN", [[1.0, 0], [np.nan, 1]]),
    ]:
        with refused(UnsuitableMatrixError, message):
            factorize(place.matrix(sp.csr_array(a)))


@pytest.mark.parametrize("shift", [2, 2.0001, 3])
def test_small_pivots_do_not_fill_the_factors(shift):
    m = linalg.factorize(a := shifted(poisson(60), shift))
    assert m._approximation._factors.entries <= 1.2 * theirs.splu(a.tocsc()).nnz
    assert relative_residual(a, m @ (b := right_side(a)), b) < 1e-9


def test_shuffled_rows(place, factorize, rng):
    a = poisson(100)[rng.permutation(10_000)]
    assert relative_residual(a, factorize(place.matrix(a)) @ (b := right_side(a)), b) < 1e-12


def test_a_nearly_singular_matrix_is_none(place, factorize):
    a = shifted(neumann(8), -1e-12)
    assert_inverts(factorize(place.matrix(a)), a)


@pytest.mark.parametrize(("own", "other"), [("f", "d"), ("f", "D"), ("F", "d"), ("d", "F"), ("d", "f")])
def test_vectors_of_another_type_get_the_wider_precision(place, factorize, rng, own, other):
    a, b = in_type(convection(6), own), random_values(rng, 36, other)
    size = 1e-60 if other in "dD" else 1
    m = factorize(place.matrix(a))
    for solve, matrix in [(m.matvec, a), (m.rmatvec, a.conj().T)]:
        x = solve(place.array(size * b))
        assert x.dtype == np.promote_types(own, other)
        assert relative_residual(matrix, x, size * b) < 1e-13


def test_odd_operands(place, factorize):
    a = convection(5)
    wide = plait.SparseMatrix.from_csr(
        *map(place.array, (a.indptr.astype("q"), a.indices.astype("q"), a.data)), a.shape
    )
    assert_inverts(m := factorize(wide), a)
    assert_inverts(factorize(2 * wide.T), 2 * a.T)
    assert not (m @ np.zeros(25)).any() and np.isnan(m @ np.full(25, np.nan)).all()
    assert (m @ np.zeros((25, 0))).shape == (25, 0)
    empty = factorize(place.matrix(sp.csr_array((0, 0))))
    assert (empty @ np.zeros(0)).shape == (0,) and "0 x 0" in empty.explain()


def test_update_keeps_the_analysis(place, factorize, monkeypatch):
    analyses = counted_calls(monkeypatch, direct.Factors, "_analysed")
    for kind in ("definite", "saddle point", "no diagonal"):
        a = KINDS[kind]
        m = factorize(matrix := place.matrix(a))
        for seed in (1, 2):
            changed = badly_scaled(a, 0.5, (seed, seed))
            matrix.set_values(place.array(changed.data))
            m.update()
            assert_inverts(m, changed)
    assert len(analyses) == 3


def test_update_follows_values_of_another_kind(place, factorize):
    m = factorize(matrix := place.matrix(poisson(7)))
    for kind in ("indefinite", "nonsymmetric", "negative"):
        matrix.set_values(place.array(KINDS[kind].data))
        assert "49 x 49" in m.explain()
        m.update()
        assert_inverts(m, KINDS[kind])


def test_an_update_that_raises_changes_nothing(place, factorize):
    a = poisson(7)
    m = factorize(matrix := place.matrix(a))
    for values in (0.1 * neumann(7).data, np.nan * a.data, -a.data * (a.data < 0)):
        matrix.set_values(place.array(values))
        with refused(UnsuitableMatrixError, "singular|NaN"):
            m.update()
        assert_inverts(m, a)


def test_as_a_preconditioner(place, factorize):
    a, b = poisson(7), right_side(poisson(7))
    m = factorize(matrix := place.matrix(a))
    for method in (linalg.cg, linalg.gmres):
        assert_solves(a, method(matrix, place.array(b), rtol=1e-12, maxiter=2, M=m), b, 1e-12)
    assert_solves(a, theirs.cg(a, b, rtol=1e-12, maxiter=2, M=m), b, 1e-12)
    assert relative_residual(a, linalg.solve(matrix, b, preconditioner=m), b) < 1e-12


def test_explain_names_the_solver(place, factorize, solver):
    said = factorize(place.matrix(poisson(4))).explain()
    assert said.startswith("cuDSS's Cholesky" if solver == "cudss" else "SuperLU's LU")
    assert ("on the host" in said) == (solver == "through the host")


def test_from_several_threads(place, factorize):
    a = convection(7)
    with ThreadPoolExecutor(3) as pool:
        m = pool.submit(factorize, place.matrix(a)).result()
        for task in [pool.submit(*each) for each in [(assert_inverts, m, a), (m.update,)] * 3]:
            task.result()


def test_gradients_take_its_adjoint():
    torch = pytest.importorskip("torch")
    a = convection(4)
    b = torch.ones(16, dtype=torch.float64, requires_grad=True)
    linalg.solve(plait.matrix(a), b, preconditioner=linalg.factorize(a), method="gmres", maxiter=1).sum().backward()
    np.testing.assert_allclose(b.grad, np.linalg.solve(a.toarray().T, np.ones(16)))


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("SUPERLU_MALLOC fails for buf in intCalloc()")])
def test_too_little_memory_on_the_host(monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(theirs, "splu", fail)
    with refused(MemoryError, "ran out of memory: SuperLU has no room"):
        linalg.factorize(poisson(3))


@pytest.mark.gpu
def test_without_cudss_the_error_names_the_ways_out(monkeypatch):
    without_cudss(monkeypatch)
    matrix = plait.matrix(poisson(3), device="cuda")
    with refused(plait.toolchain.DynamicLibNotFoundError, r'(?s)cu1\d-direct.*device="cpu".*cudss was not found'):
        linalg.factorize(matrix)
    assert_inverts(linalg.factorize(matrix, device="cpu"), poisson(3))


@pytest.mark.gpu
@not_emulated
def test_on_the_callers_stream_and_in_cupys_solver(cudss, cupy):
    from cupyx.scipy.sparse import linalg as of_cupy

    a, b = poisson(20), right_side(poisson(20))
    matrix, given, late = plait.matrix(a, device="cuda"), cupy.asarray(b), cupy.zeros(400)
    m = linalg.factorize(matrix)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        keep_busy(cupy, stream)
        matrix *= 2
        m.update()
        keep_busy(cupy, stream)
        late[...] = given
        assert relative_residual(2 * a, host(m @ late), b) < 1e-12
    assert_solves(2 * a, of_cupy.cg(matrix.to_cupy(), given, rtol=1e-12, maxiter=2, M=m), b, 1e-12)
