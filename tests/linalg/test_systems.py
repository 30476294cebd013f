"""cg, minres, bicgstab and gmres: their results, and what they say when they have none."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

import plait
from plait import linalg
from tests.helpers import DTYPES, host, refused
from tests.linalg.problems import (
    Counter,
    assert_solves,
    convection,
    in_type,
    poisson,
    relative_residual,
    right_side,
    saddle_point,
    second_difference,
    tolerance_for,
    unevenly_scaled,
)

NAMES = ["cg", "minres", "bicgstab", "gmres"]
every_method = pytest.mark.parametrize("method", [getattr(linalg, name) for name in NAMES], ids=NAMES)


def system_for(method, dtype="float64", side=12):
    return in_type((poisson if method in (linalg.cg, linalg.minres) else convection)(side), dtype)


@every_method
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("preconditioned", [False, True], ids=["plain", "jacobi"])
def test_solves_in_the_type_of_its_operands(place, method, dtype, preconditioned):
    a = sp.csr_array(unevenly_scaled(system_for(method, dtype)), dtype=dtype)
    b, matrix, rtol = right_side(a), place.matrix(a), tolerance_for(dtype)
    given, guess = place.array(b), place.array(b / 100)
    result = method(matrix, given, guess, rtol=rtol, M=linalg.jacobi(matrix) if preconditioned else None)
    assert_solves(a, result, b, rtol)
    assert (type(result[0]), result[0].dtype) == (type(given), dtype)
    assert np.array_equal(host(given), b) and np.array_equal(host(guess), b / 100)


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres"])
@pytest.mark.parametrize("preconditioned", [False, True], ids=["plain", "jacobi"])
def test_takes_as_many_iterations_as_scipy(place, name, preconditioned):
    a = system_for(getattr(linalg, name), side=20)
    a = unevenly_scaled(a) if preconditioned else a
    b, own, other, options = (
        right_side(a),
        Counter(),
        Counter(),
        {"callback_type": "pr_norm"} if name == "gmres" else {},
    )
    m = sp.diags_array(1 / a.diagonal()) if preconditioned else None
    assert getattr(linalg, name)(place.matrix(a), b, rtol=1e-8, M=m, callback=own, **options)[1] == 0
    assert getattr(theirs, name)(a, b, rtol=1e-8, M=m, callback=other, **options)[1] == 0
    assert 0.8 * other.calls <= own.calls <= 1.1 * other.calls


@pytest.mark.parametrize("name", ["cg", "minres", "bicgstab"])
def test_its_iterates_are_scipys(place, name):
    a = unevenly_scaled(system_for(getattr(linalg, name)))
    b, own, other, m = right_side(a), [], [], sp.diags_array(1 / a.diagonal())
    x, info = getattr(linalg, name)(place.matrix(a), b, M=m, maxiter=7, callback=own.append)
    getattr(theirs, name)(a, b, M=m, maxiter=7, rtol=1e-12, callback=lambda x: other.append(x.copy()))
    np.testing.assert_allclose(own, other, atol=1e-12)
    assert info == 7 and np.array_equal(x, own[-1])
    np.testing.assert_allclose(getattr(linalg, name)(place.matrix(a), b, M=m, maxiter=7)[0], x, atol=1e-14)


def test_preconditioned_minres_stops_at_the_first_iterate_that_is_good_enough(place):
    a = unevenly_scaled(poisson(12))
    b, matrix, iterates = right_side(a), place.matrix(a), []
    linalg.minres(matrix, b, rtol=1e-6, M=linalg.jacobi(matrix), callback=iterates.append)
    assert [relative_residual(a, x, b) <= 1e-6 for x in iterates] == [False] * (len(iterates) - 1) + [True]


@every_method
def test_atol_and_rtol_each_suffice(place, method):
    a = system_for(method)
    b, counts = 1e6 * right_side(a), []
    for rtol, atol in [(1e-3, 0), (0, 1e-3 * np.linalg.norm(b)), (1e-3, 1e-9), (1e-9, 0)]:
        result = method(place.matrix(a), b, rtol=rtol, atol=atol, callback=(counter := Counter()))
        assert_solves(a, result, b, max(rtol, atol / np.linalg.norm(b)))
        counts.append(counter.calls)
    assert counts[0] == counts[1] == counts[2] < counts[3]


@every_method
def test_nothing_left_to_do_takes_no_iteration(place, method):
    a, counter = place.matrix(second_difference(3)), Counter()
    x, info = method(a, [0, 0, 4], x0=[1, 2, 3], callback=counter)
    assert (x.tolist(), info) == ([1, 2, 3], 0)
    for x0 in (None, [1, 2, 3]):
        x, info = method(a, np.zeros(3), x0=x0, callback=counter)
        assert (x.tolist(), info) == ([0, 0, 0], 0)
    assert not counter.calls
    assert method(place.matrix(sp.csr_array((0, 0))), np.zeros(0))[0].shape == (0,)


@every_method
def test_a_krylov_space_of_one_vector_is_enough(place, method):
    x, info = method(place.matrix(4 * sp.eye_array(5)), np.arange(5.0), rtol=1e-14)
    np.testing.assert_allclose(x, np.arange(5) / 4, rtol=1e-14)
    assert info == 0


def test_gmres_when_nothing_is_left_to_do(place):
    a, b = (
        place.matrix(np.array([[2.0, 1, 0], [0, 3, 1], [1, 0, 4]])),
        place.matrix(np.array([[2.0, 1, 0], [0, 2, 1], [1, 0, 2]])),
    )
    for (x, info), expected in [(linalg.gmres(a, [4, 9, 13], [1, 2, 3]), [1, 2, 3]), (linalg.gmres(b, [3, 3, 3]), 1)]:
        np.testing.assert_allclose(x, expected, rtol=1e-14)
        assert info == 0


def test_gmres_says_that_it_has_stagnated(place):
    shift, b = place.matrix(np.roll(np.eye(6), 1, axis=0)), np.eye(6)[0]
    x, info = linalg.gmres(shift, b, restart=3, maxiter=20)
    assert info == 20 and not x.any()
    x, info = linalg.gmres(shift, b, restart=6)
    np.testing.assert_allclose(x, np.eye(6)[5], atol=1e-15)
    assert info == 0


def test_gmres_stays_orthogonal_on_an_ill_conditioned_matrix(place):
    a = sp.diags_array(np.logspace(-10, 0, 60)) + sp.eye_array(60, k=1) * 1e-11
    b = a @ np.ones(60)
    assert_solves(a, linalg.gmres(place.matrix(a), b, rtol=1e-14, restart=60, maxiter=1), b, 1e-14)


def test_the_callbacks_of_gmres(place):
    a = convection(12)
    matrix, b, seen = place.matrix(a), right_side(a), []
    x, info = linalg.gmres(matrix, b, restart=5, maxiter=3, callback=seen.append, callback_type="x")
    assert (info, len(seen)) == (3, 3) and np.array_equal(seen[-1], x)
    for callback_type, calls in [("pr_norm", 15), ("legacy", 3), (None, 3)]:
        own, other = [], []
        linalg.gmres(matrix, b, restart=5, maxiter=3, callback=own.append, callback_type=callback_type)
        theirs.gmres(a, b, restart=5, maxiter=3, callback=other.append, callback_type=callback_type or "legacy")
        assert len(own) == calls
        np.testing.assert_allclose(own, other, rtol=1e-10)


@every_method
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tolerance_that_only_the_recurrence_meets_is_no_success(place, method, dtype):
    a = in_type(second_difference(60), dtype)
    b, eps, counter = right_side(a), np.finfo(dtype).eps, Counter()
    options = {"restart": 60, "callback_type": "pr_norm"} if method is linalg.gmres else {}
    x, info = method(place.matrix(a), b, rtol=eps / 100, maxiter=100_000, callback=counter, **options)
    assert info == 100_000 and counter.calls < 5000
    assert relative_residual(a, x, b) < 1000 * eps


@every_method
@pytest.mark.parametrize("where", ["A", "b", "x0", "M"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_ends_the_solve_at_once(place, method, where, poison):
    arrays = {"A": poisson(6).toarray(), "b": np.ones(36), "x0": np.ones(36), "M": np.eye(36)}
    arrays[where].flat[0], counter = poison, Counter()
    a, m = place.matrix(arrays["A"]), place.matrix(arrays["M"])
    assert method(a, arrays["b"], arrays["x0"], M=m, callback=counter)[1] < 0
    assert counter.calls <= 1


def test_breakdowns_are_stated(place):
    swap, rotation = place.matrix(np.array([[0.0, 1], [1, 0]])), place.matrix(np.array([[0.0, 1], [-1, 0]]))
    for method, a in [(linalg.cg, swap), (linalg.bicgstab, rotation)]:
        x, info = method(a, [1.0, 0])
        assert info == -10 and np.isfinite(x).all()
    assert linalg.minres(swap, [1.0, 0])[0].tolist() == [0, 1]
    assert linalg.minres(swap, [1.0, 0], M=-np.eye(2))[1] == -11


def test_bicgstab_starts_anew_after_a_breakdown(place):
    a = np.array([[2.0, 0, 1], [1, 3, 0], [0, 1, 4]])  # the second residual is orthogonal to the first
    assert theirs.bicgstab(a, np.eye(3)[0], rtol=1e-12)[1] < 0
    assert_solves(a, linalg.bicgstab(place.matrix(a), np.eye(3)[0], rtol=1e-12), np.eye(3)[0], 1e-12)


@every_method
def test_indefinite_and_singular_systems_are_solved_or_said_not_to_be(place, method):
    neumann = second_difference(30) - sp.diags_array(np.eye(30)[0] + np.eye(30)[-1])
    solvable = [-poisson(8), poisson(8) - 1.7 * sp.eye_array(64), saddle_point(6), neumann]
    options = {"restart": 64} if method is linalg.gmres else {}
    for a in solvable:
        b = a @ right_side(a)
        result = method(place.matrix(a), b, rtol=1e-8, **options)
        if result[1] == 0 or method in (linalg.minres, linalg.gmres) or a is solvable[0]:
            assert_solves(a, result, b, 1e-8)
    for a in (neumann, sp.csr_array((30, 30))):
        assert method(place.matrix(a), np.ones(30) + np.eye(30)[3], **options)[1] != 0


def test_minres_takes_a_shift_and_checks_on_request(place):
    a = poisson(8)
    b = right_side(a)
    assert_solves(a - 1.7 * sp.eye_array(64), linalg.minres(place.matrix(a), b, shift=1.7, check=True), b, 1e-5)
    with refused(ValueError, "A is not Hermitian"):
        linalg.minres(place.matrix(convection(8)), b, check=True)


@every_method
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e-30), ("float32", 1e30), ("float64", 1e-250), ("float64", 1e250)]
)
def test_the_size_of_b_does_not_matter(place, method, dtype, scale):
    a = system_for(method, dtype)
    b, last = right_side(a), []
    options = {"callback_type": "x"} if method is linalg.gmres else {}
    x, info = method(place.matrix(a), b * scale, rtol=1e-4, callback=last.append, **options)
    assert_solves(a, (x / scale, info), b, 1e-4)
    np.testing.assert_allclose(last[-1] / scale, x / scale, atol=1e-6)


def test_a_solution_beyond_its_type_is_no_success(place):
    a = place.matrix(sp.eye_array(3, dtype="float32") * 1e-10)
    assert linalg.cg(a, np.full(3, 1e35, "float32"))[1] != 0
    assert linalg.cg(a * 1e20, np.full(3, 1e-36, "float32"))[1] != 0


@every_method
def test_columns_are_solved_each_to_its_own_tolerance(place, method):
    a = system_for(method)
    b = right_side(a, 3) * [1, 1e-9, 1e9]
    result = method(place.matrix(a), place.array(np.asfortranarray(b)), x0=place.array(b), rtol=1e-8)
    assert_solves(a, result, b, 1e-8)
    assert method(place.matrix(a), b[:, :1])[0].shape == (144,)
    assert method(place.matrix(a), b[:, :0])[0].shape == (144, 0)
    assert method(place.matrix(a), b * [0, 1, 0], maxiter=1)[1] == 1


@pytest.mark.parametrize("name", ["cg", "bicgstab"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_vectors_that_blas_takes_in_pieces(dtype, name):
    a = in_type(second_difference(25_001) + sp.eye_array(25_001), dtype)
    assert_solves(a, getattr(linalg, name)(a, right_side(a), rtol=1e-4, maxiter=20), right_side(a), 1e-4)


def test_the_guess_may_be_the_preconditioned_b(place):
    a, counter = place.matrix(sp.diags_array([1.0, 2, 4])), Counter()
    x, info = linalg.gmres(a, [1, 1, 1], "Mb", M=linalg.jacobi(a), callback=counter)
    assert (x.tolist(), info, counter.calls) == ([1, 0.5, 0.25], 0, 0)


@pytest.mark.parametrize(
    ("of_a", "of_b", "expected"),
    [("float32", "float64", "float64"), ("float64", "complex64", "complex128"), ("complex64", "float32", "complex64"),
     ("float16", "float16", "float32"), ("float64", "int32", "float64")],
)  # fmt: skip
def test_types_are_promoted(place, of_a, of_b, expected):
    b = np.arange(36).astype(of_b)
    result = linalg.cg(place.matrix(poisson(6), dtype=of_a), b, rtol=1e-4)
    assert_solves(poisson(6), result, b, 1e-4)
    assert result[0].dtype == expected


@every_method
def test_deterministic_gives_the_same_bits_whatever_came_before(place, method):
    a = system_for(method, side=40)
    matrix, b = place.matrix(a).T, right_side(a)
    first = method(matrix, b, deterministic=True)[0]
    method(matrix, b, rtol=1e-12)
    assert np.array_equal(method(matrix, b, deterministic=True, callback=Counter())[0], first)


@every_method
def test_progress_is_reported_and_can_stop_the_solve(place, method, capsys):
    a, reports = system_for(method), []
    matrix, b = place.matrix(a), right_side(a)
    method(matrix, b, progress=lambda *each: reports.append(each))
    assert reports[-1] == (method.__name__, 100, 100)
    method(matrix, b, progress=True)
    assert "100%" in capsys.readouterr().err

    def interrupt(*report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        method(matrix, b, progress=interrupt)
    assert_solves(a, method(matrix, b), b, 1e-5)


@every_method
def test_mistakes_are_named(place, method):
    a, b = place.matrix(poisson(3)), np.ones(9)
    for kind, message, arguments, options in [
        (ValueError, r"b must have shape \(9,\) or \(9, k\), but it has shape \(8,\)", (a, b[1:]), {}),
        (ValueError, "x0 must have shape", (a, b, b[1:]), {}),
        (ValueError, "b has 1 columns, but x0 has 2", (a, b, np.ones((9, 2))), {}),
        (ValueError, "needs a square matrix.*lsmr", (a[:4], b[:4]), {}),
        (ValueError, r"M has shape \(4, 4\)", (a, b), {"M": np.eye(4)}),
        (ValueError, "rtol=-1 is negative", (a, b), {"rtol": -1}),
        (ValueError, "atol=None is not a real number", (a, b), {"atol": None}),
        (TypeError, "maxiter=2.5 is not a whole number", (a, b), {"maxiter": 2.5}),
        (TypeError, "callback is a int", (a, b), {"callback": 3}),
        (TypeError, "A is a function; pass a matrix", (lambda x: x, b), {}),
        (TypeError, "b is None", (a, None), {}),
        (TypeError, "unexpected keyword argument 'tol'", (a, b), {"tol": 1e-3}),
    ]:
        with refused(kind, message):
            method(*arguments, **options)
    assert method(a, b, maxiter=0)[1] > 0
    assert plait.linalg is linalg
