"""eigsh, expm_multiply, lsmr and norm, against dense references."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

from plait import linalg
from plait._linalg.spectra.filter import Filter
from tests.emulator import IS_EMULATED
from tests.helpers import DTYPES, counted_calls, host, random_sparse, random_values, refused
from tests.linalg.problems import convection, in_type, neumann, poisson, right_side, second_difference


def assert_eigenpairs(a, result, which, tol=0, sigma=None):
    values, vectors = map(host, result)
    count, everything = len(values), np.linalg.eigvalsh(a.toarray().astype(complex))
    scores = everything if sigma is None else 1 / (everything - sigma)
    ascending = everything[np.argsort(scores)]
    ranked = {
        "LA": ascending[::-1],
        "SA": ascending,
        "LM": everything[np.argsort(-abs(scores))],
        "SM": everything[np.argsort(abs(scores))],
        "BE": np.r_[ascending[: count // 2], ascending[::-1]],
    }
    rounding = 1000 * np.finfo(vectors.dtype).eps
    allowed = np.maximum(tol * abs(values), rounding * abs(everything).max())
    assert np.all(abs(values - np.sort(ranked[which][:count])) <= allowed)
    assert np.all(np.linalg.norm(a @ vectors - vectors * values, axis=0) <= allowed)
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(count), atol=rounding)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA", "BE"])
def test_eigsh(place, rng, dtype, which):
    a = random_sparse(rng, (50, 50), dtype, 0.1)
    a = a + a.conj().T
    result = linalg.eigsh(place.matrix(a), 3, which=which)
    assert_eigenpairs(a, result, which)
    assert (result[0].dtype, result[1].dtype) == (np.finfo(dtype).dtype, dtype)
    assert type(result[0]) is type(result[1]) is place.xp.ndarray


@pytest.mark.parametrize("start", [np.arange(1.0, 31), np.ones(30), None], ids=["two dimensions", "one", "random"])
@pytest.mark.parametrize("which", ["LA", "SA"])
@pytest.mark.parametrize("count", [1, 4])
def test_few_distinct_eigenvalues(place, start, which, count):
    a = sp.kron(sp.eye_array(15), [[4.0, 3], [3, 4]])
    assert_eigenpairs(a, linalg.eigsh(place.matrix(a), count, which=which, v0=start), which)


@pytest.mark.parametrize("tol", [0, 1e-4])
@pytest.mark.parametrize(("which", "count"), [("LM", 4), ("SA", 7)])
def test_repeated_eigenvalues_are_all_found(place, tol, which, count):
    a = poisson(7, 3)
    assert_eigenpairs(a, linalg.eigsh(place.matrix(a), count, which=which, tol=tol), which, tol)


@pytest.mark.parametrize(
    ("which", "scale", "shift"), [("LM", 1, 0), ("LM", -1, 0), ("LM", 1, -2.00001), ("SA", 1, 0), ("LA", 1e-30, -1e-30)]
)
def test_clustered_eigenvalues_are_found_through_a_filter(place, monkeypatch, which, scale, shift):
    a, inversions = (
        scale * second_difference(300) + shift * sp.eye_array(300),
        counted_calls(monkeypatch, Filter, "record"),
    )
    assert_eigenpairs(a, linalg.eigsh(place.matrix(a), 3, which=which), which)
    assert len(inversions) > 1


@pytest.mark.parametrize(
    ("diagonal", "options"),
    [
        (np.repeat(np.arange(11.0), 30 if not IS_EMULATED else 9), {"k": 6}),
        (np.repeat(np.arange(-2.0, 4), 25) + 1e-12 * np.random.default_rng(0).normal(size=150), {"k": 3}),
        (np.repeat(np.arange(-3.0, 8), 7), {"k": 6, "which": "BE", "ncv": 11}),
        (np.linspace(0.02, 2, 80) ** 2, {"k": 4, "which": "BE", "tol": 1e-3}),
    ],
    ids=["many copies", "tight clusters", "both ends", "ends of unlike size"],
)
def test_hard_spectra_take_few_restarts(place, rng, diagonal, options):
    rotation = np.linalg.qr(rng.normal(size=(len(diagonal),) * 2))[0]
    dense = rotation * diagonal @ rotation.T
    for a in (sp.diags_array(diagonal), sp.csr_array((dense + dense.T) / 2)):
        result = linalg.eigsh(place.matrix(a), **options, maxiter=300)
        assert_eigenpairs(a, result, options.get("which", "LM"), options.get("tol", 0))


def test_inner_eigenvalues_are_right_or_refused(place):
    rng = np.random.default_rng(7)
    a = sp.random(200, 200, 3 / 200, random_state=rng)
    a = a + a.T + sp.diags_array(rng.uniform(-1, 1, 200))
    assert_eigenpairs(a, linalg.eigsh(place.matrix(a), 1, which="SM", tol=1e-6), "SM", 1e-6)
    for sign in (1, -1):
        a = sign * sp.diags_array(np.r_[-0.5, np.arange(1100.0) ** 0.25])
        assert_eigenpairs(a, linalg.eigsh(place.matrix(a), 3, which="SM", tol=1e-3), "SM", 1e-3)
        with refused(linalg.ConvergenceError, "A is indefinite"):
            linalg.eigsh(theirs.aslinearoperator(a), 1, which="SM", tol=1e-3)


@pytest.mark.parametrize("nearest", [0.0, 0.1], ids=["singular", "regular"])
def test_inner_eigenvalues_of_a_large_matrix(place, nearest):
    a = sp.diags_array(np.r_[-9, -5, -0.5, nearest, np.linspace(1, 2, 1000)])
    values = linalg.eigsh(place.matrix(a), 2, which="SM", return_eigenvectors=False)
    np.testing.assert_allclose(host(values), [-0.5, nearest], atol=1e-12)


@pytest.mark.parametrize(
    ("which", "dtype"), [*zip(["LM", "LA", "SA", "BE"], DTYPES, strict=True), ("SM", "float64"), ("LM", "float64")]
)
def test_eigsh_with_a_shift(place, rng, which, dtype):
    a = random_sparse(rng, (50, 50), dtype, 0.1)
    a = a + a.conj().T
    result = linalg.eigsh(place.matrix(a), 3, sigma=0.4, which=which)
    assert_eigenpairs(a, result, which, sigma=0.4)
    assert (result[0].dtype, result[1].dtype) == (np.finfo(dtype).dtype, dtype)


@pytest.mark.parametrize(("sigma", "tol"), [(-1e-3, 1e-6), (-1e-8, 0), (1e-12, 0)])
def test_a_shift_very_near_an_eigenvalue(place, sigma, tol):
    a = neumann(9)
    assert_eigenpairs(a, linalg.eigsh(place.matrix(a), 4, sigma=sigma, tol=tol), "LM", tol, sigma)


def test_a_shift_far_from_all_eigenvalues(place):
    assert_eigenpairs(a := poisson(12), linalg.eigsh(place.matrix(a), 4, sigma=-1000.0), "LM", 1e-8, -1000.0)


@pytest.mark.parametrize(("dtype", "penalty"), [("float64", 1e30), ("float32", 1e20)])
def test_a_shift_with_penalties_for_a_boundary(place, dtype, penalty):
    a = sp.csr_array(poisson(12) + sp.diags_array(penalty * (np.arange(144) < 12)), dtype=dtype)
    values = linalg.eigsh(place.matrix(a), 4, sigma=0.0, return_eigenvectors=False)
    expected = np.linalg.eigvalsh(poisson(12).toarray()[12:, 12:])[:4]
    np.testing.assert_allclose(host(values), expected, rtol=300 * np.finfo(dtype).eps)


def test_an_eigenvalue_that_the_start_lacks_is_found(place):
    assert_eigenpairs(poisson(12), linalg.eigsh(place.matrix(poisson(12)), 1, v0=np.ones(144), tol=1e-6), "LM", 1e-6)
    a = sp.block_diag([second_difference(200), [[50.0]], [[-50.0]]], format="csr")
    assert_eigenpairs(a, linalg.eigsh(place.matrix(a), 2, which="LA", v0=np.r_[np.arange(200.0), 0, 0]), "LA")


@pytest.mark.parametrize("count", [1, 4, 5])
def test_tiny_and_trivial_matrices(place, count):
    for a in (second_difference(5), sp.eye_array(5), sp.csr_array((5, 5)), sp.diags_array([0.0, 0, 0, 1, 1])):
        for which in ("LA", "BE"):
            assert_eigenpairs(a, linalg.eigsh(place.matrix(a), count, which=which), which)


def test_the_options_of_eigsh(place):
    a, reports = poisson(6), []
    matrix = place.matrix(a)
    assert_eigenpairs(a, linalg.eigsh(matrix, 2, ncv=5, rng=3, progress=lambda *each: reports.append(each)), "LM")
    assert reports[-1] == ("eigsh", 2, 2)
    first, second = (linalg.eigsh(matrix, return_eigenvectors=False, deterministic=True) for _ in range(2))
    assert first.shape == (6,) and np.array_equal(host(first), host(second))
    assert_eigenpairs(a, linalg.eigsh(theirs.aslinearoperator(a), 3, v0=place.array(np.arange(36.0))), "LM")


def test_eigsh_says_why_it_has_no_result(place):
    a = place.matrix(poisson(12))
    imprecise = SimpleNamespace(shape=a.shape, matvec=lambda x: (a @ x) * (1 + 1e-9 * np.sin(1e6 * x)), dtype=float)
    for kind, message, operator, options in [
        (linalg.ConvergenceError, "maxiter=1 restarts", a, {"maxiter": 1}),
        (linalg.ConvergenceError, "an infinity or a NaN", a * np.nan, {}),
        (linalg.ConvergenceError, "misses tol=0", imprecise, {"k": 1}),
        (ValueError, "A is not Hermitian", place.matrix(convection(12)), {}),
        (ValueError, "v0 is zero", a, {"v0": np.zeros(144)}),
        (ValueError, "k=145 is more than", a, {"k": 145}),
        (ValueError, "ncv=6 is too small", a, {"ncv": 6}),
        (ValueError, "which='LR'", a, {"which": "LR"}),
        (ValueError, "takes no M", a, {"M": a}),
        (ValueError, "sigma=4 is an eigenvalue of A", a, {"sigma": 4}),
        (ValueError, "sigma=1j is not a real number", a, {"sigma": 1j}),
        (ValueError, "sigma=inf is not finite", a, {"sigma": np.inf}),
        (ValueError, "sigma needs A's entries", imprecise, {"sigma": 1}),
        (ValueError, "A is not Hermitian", place.matrix(convection(12)), {"sigma": 1}),
        (ValueError, "an infinity or a NaN", a * np.nan, {"sigma": 1}),
    ]:
        with refused(kind, message):
            linalg.eigsh(operator, **options)


def assert_close(found, expected, roundings=300):
    assert found.shape == expected.shape
    assert np.linalg.norm(host(found) - expected) <= roundings * np.finfo(found.dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0, 1e-3, 1, -6])
def test_expm_multiply(place, dtype, scale):
    a = in_type(scale * convection(8), dtype)
    b = right_side(a, 2)
    found = linalg.expm_multiply(place.matrix(a), place.array(b))
    assert_close(found, scipy.linalg.expm(a.toarray().astype(complex)) @ b)
    assert found.dtype == dtype


@pytest.mark.parametrize("factor", [-40j, -300, 30], ids=["unitary", "stiff", "growing"])
def test_long_times(place, factor):
    a = poisson(9)
    (values, vectors), b = np.linalg.eigh(a.toarray()), right_side(a)
    expected = vectors @ (np.exp(factor * values) * (b @ vectors))
    assert_close(linalg.expm_multiply(factor * place.matrix(a), b), expected, 10_000)


@pytest.mark.parametrize("times", [(0, 2, 5, True), (1, -1, 4, False), (9, 0, 3, None), (0.5, 1, None, None)])
def test_a_range_of_times(place, times):
    a = -convection(4)
    b, (start, stop, num, endpoint) = right_side(a), times
    found = linalg.expm_multiply(place.matrix(a), b, *times)
    for each, time in zip(found, np.linspace(start, stop, num or 50, endpoint is not False), strict=True):
        assert_close(each, scipy.linalg.expm(time * a.toarray()) @ b, 2000)


@pytest.mark.parametrize(
    ("dense", "dtype"),
    [
        ([[0, 1e-5], [-1e7, -1]], "float64"),
        ([[0, 1e-2], [-1e4, -1]], "float32"),
        ([[-2, 1e8], [1e-8, -2]], "float64"),
        (200 * (np.eye(50, k=-1) - np.eye(50)), "float64"),
        (300 * np.eye(100, k=-1), "float64"),
    ],
    ids=["oscillator", "in float32", "scaled", "decaying chain", "growing chain"],
)
def test_matrices_that_are_far_from_normal(place, dense, dtype):
    a, b = sp.csr_array(np.array(dense, dtype)), np.ones(len(dense), dtype)
    assert_close(linalg.expm_multiply(place.matrix(a), b), theirs.expm_multiply(a.astype(float), b.astype(float)), 3000)


def test_the_edges_of_expm_multiply(place):
    nilpotent = place.matrix(sp.eye_array(3, k=1))
    np.testing.assert_allclose(linalg.expm_multiply(nilpotent, [0, 0, 1e-300]), [0.5e-300, 1e-300, 1e-300])
    assert not linalg.expm_multiply(nilpotent, np.zeros(3)).any()
    assert not linalg.expm_multiply(place.matrix(-1e4 * sp.eye_array(3)), np.ones(3)).any()
    with refused(ValueError, "B has an infinity or a NaN"):
        linalg.expm_multiply(nilpotent, [0, 0, np.nan])
    with refused(linalg.ConvergenceError, "an infinity or a NaN"):
        linalg.expm_multiply(nilpotent * np.inf, np.ones(3))
    with refused(linalg.ConvergenceError, "over 1e.08 steps"):
        linalg.expm_multiply(place.matrix(1e18 * np.array([[-1.0, 2], [1, -2]])), np.ones(2))
    assert_close(linalg.expm_multiply(theirs.aslinearoperator(np.diag([1.0, 3])), np.ones(2), traceA=4), np.exp([1, 3]))
    with refused(TypeError, "pass a dense array"):
        linalg.expm_multiply(nilpotent, nilpotent)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(60, 25), (25, 60)])
@pytest.mark.parametrize("damp", [0, 0.7])
def test_lsmr(place, rng, dtype, shape, damp):
    a, b, x0 = random_sparse(rng, shape, dtype), *(random_values(rng, (size,), dtype) for size in shape)
    tolerance = 1e-11 if np.finfo(dtype).bits == 64 else 1e-6
    x, reason, *_, x_norm = linalg.lsmr(place.matrix(a), b, damp, tolerance, tolerance, maxiter=200, x0=x0)
    stacked = np.vstack([a.toarray(), damp * np.eye(shape[1])]), np.r_[b - a @ x0, np.zeros(shape[1])]
    np.testing.assert_allclose(x, x0 + np.linalg.lstsq(*stacked)[0], atol=1000 * tolerance)
    assert reason in (1, 2, 4, 5) and x.dtype == dtype
    assert x_norm == pytest.approx(np.linalg.norm(x), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"maxiter": 4}, {"damp": 2.0}, {"conlim": 1.5}, {"btol": 0.9}, {"atol": 0, "btol": 0, "maxiter": 99}],
)
def test_lsmr_gives_what_scipy_gives(place, rng, options):
    a, b = random_sparse(rng, (200, 30)), rng.normal(size=200)
    own, other = linalg.lsmr(place.matrix(a), b, **options), theirs.lsmr(a, b, **options)
    np.testing.assert_allclose(own[0], other[0], atol=1e-9)
    assert own[1] == other[1]
    if own[1] != 5:
        np.testing.assert_allclose(own[2:], other[2:], rtol=1e-5)


def test_the_edges_of_lsmr(place, rng):
    a = place.matrix(np.array([[1.0, 0], [0, 2], [0, 0]]))
    for b in ([0.0, 0, 0], [0.0, 0, 5]):
        x, reason, iterations, *_ = linalg.lsmr(a, b)
        assert (x.tolist(), reason, iterations) == ([0, 0], 0, 0)
    x, reasons, *_ = linalg.lsmr(a, np.array([[1, 1e-250], [4, 4e-250], [0, 1e-250]]))
    np.testing.assert_allclose(x, [[1, 1e-250], [2, 2e-250]])
    assert reasons == (1, 2)
    assert linalg.lsmr(place.matrix(rng.normal(size=(1, 9))), [0.3], 0.1, atol=0, btol=0)[1] != 7
    assert linalg.lsmr(a, [1, np.nan, 0])[1] == 7
    dense = rng.normal(size=(30, 8))
    wrong = theirs.LinearOperator(dense.shape, lambda x: dense @ x, lambda y: (dense + 0.3).T @ y)
    assert linalg.lsmr(wrong, place.array(np.ones(30)), maxiter=50)[1] == 7
    with refused(TypeError, "has no adjoint"):
        linalg.lsmr(theirs.LinearOperator(dense.shape, lambda x: dense @ x), np.ones(30))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_norms(place, rng, dtype):
    a = random_sparse(rng, (7, 9), dtype, 0.4)
    of_matrices = [(each, axis) for each in (None, "fro", 1, -1, 2, np.inf, -np.inf) for axis in (None, (0, 1), (1, 0))]
    of_vectors = [(each, axis) for each in (None, 0, 1, 2, 3, 0.5, np.inf, -np.inf) for axis in (0, -1)]
    for order, axis in of_matrices + of_vectors:
        found = host(linalg.norm(place.matrix(a), order, axis))
        np.testing.assert_allclose(found, np.linalg.norm(a.toarray(), order, axis), rtol=1e-5)
    np.testing.assert_allclose(host(linalg.norm(place.matrix(a)[2])), np.linalg.norm(a.toarray()[2]), rtol=1e-5)


def test_norms_of_extreme_entries(place):
    for value in (0, 1e-30, 1e30, np.inf):
        a = place.matrix(np.array([[3, 0], [4, 0]], "float32")) * np.float32(value)
        assert [float(linalg.norm(a, order)) for order in (None, 2)] == pytest.approx([5 * value] * 2, rel=1e-5, abs=0)
    with refused(ValueError, "ord='nuc'"):
        linalg.norm(a, "nuc")
