"""The host's solves against plain substitution, at every scale."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._backends.scipy import substitution
from tests.conftest import needs_numba
from tests.helpers import DTYPES, Target, assert_solution, both_ways, listed, random_values, refused, solvable

# Each gives a view of a lower triangle's system, and the order of its rows.
ORIENTATIONS = {
    "lower": (lambda lower: plait.matrix(lower).triangle("lower"), 1),
    "upper": (lambda lower: plait.matrix(lower[::-1, ::-1]).triangle("upper"), -1),
    "T of upper": (lambda lower: plait.matrix(lower.T).triangle("upper").T, 1),
    "H of lower": (lambda lower: plait.matrix(lower[::-1, ::-1].conj().T).triangle("lower").H, -1),
}
every_orientation = pytest.mark.parametrize("orientation", ORIENTATIONS)
every_type = pytest.mark.parametrize("dtype", DTYPES)


def solved_by(backend, lower, b, orientation, planned=False):
    view_of, step = ORIENTATIONS[orientation]
    return Target(backend).run(planned, plait.triangular_solve, view_of(lower), b[::step])[::step]


@pytest.fixture(params=["scipy", pytest.param("threads", marks=needs_numba)])
def solved(request):
    return partial(solved_by, request.param)


def times_power_of_two(array, exponents):
    scaled = np.ldexp(array.real, exponents).astype(array.dtype)
    if array.dtype.kind == "c":
        scaled.imag = np.ldexp(array.imag, exponents)
    return scaled


@both_ways
@every_orientation
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_row_that_its_diagonal_would_scale_out_of_range(solved, planned, orientation, dtype):
    lower, b = np.array([[1, 0], [1e8, 1e-30]], dtype), np.array([1e2, 1e10], dtype)
    assert listed(solved(lower, b, orientation, planned)) == [100, 0]


@every_orientation
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 5])
def test_a_tiny_diagonal_does_not_magnify_the_rounding_of_a_reciprocal(solved, orientation, dtype, width):
    for first in range(1, 60):
        for row, side in [([1e8, 0, 1e-30], 1e10), ([1e8, -1e8, 1e-30], 0)]:
            lower, b = np.array([[first, 0, 0], [0, 1, 0], row], dtype), np.array([100 * first, 100, side], dtype)
            assert listed(solved(lower, np.tile(b[:, None], width), orientation).T) == [[100, 100, 0]] * width


@every_orientation
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_quotient_that_needs_no_rounding_is_exact_for_the_rows_after_it(solved, rng, orientation, dtype):
    most = 2 ** (np.finfo(dtype).nmant // 2)
    for first in [*range(1, 100), *rng.integers(-most, -1, 50)]:
        lower, x = np.array([[first, 0, 0], [1, 1, 0], [0, 1, 1e-30]], dtype), np.zeros((3, 200), dtype)
        x[0] = [*range(100), *rng.integers(-most, most, 100)]
        np.testing.assert_array_equal(solved(lower, lower @ x, orientation), x)


@every_type
@every_orientation
@pytest.mark.parametrize(("of_rows", "of_columns"), [(0.8, 0), (0, 0.8), (0.4, 0.4)])
def test_scaling_rows_and_columns_by_powers_of_two_changes_no_bit(solved, rng, dtype, orientation, of_rows, of_columns):
    lower, widest = np.tril(solvable(rng, 40, dtype).toarray()), np.finfo(dtype).maxexp
    rows, columns = ((rng.uniform(-part, part, (40, 1)) * widest).astype(int) for part in (of_rows, of_columns))
    scaled = times_power_of_two(lower, rows + columns.T)
    for width in (1, 2, 9):
        b = random_values(rng, (40, width), dtype)
        assert_solution(x := solved(lower, b, orientation), lower, b)
        found = solved(scaled, times_power_of_two(b, rows), orientation)
        np.testing.assert_array_equal(times_power_of_two(found, columns), x)


@every_type
@every_orientation
@pytest.mark.parametrize("width", [1, 5])
def test_diagonals_whose_reciprocals_are_out_of_range(solved, dtype, orientation, width):
    limits, unit = np.finfo(dtype), 1 + 1j if "complex" in dtype else 1
    least, large = limits.smallest_subnormal * unit, limits.max * 0.75 * unit
    lower = np.array([[least, 0, 0, 0], [1, 2, 0, 0], [0, large, large, 0], [least, least, least, 2 * least]], dtype)
    b = np.array([3 * least, 5, 0, 11 * least], dtype)
    found = solved(lower, np.tile(b[:, None], width), orientation)
    np.testing.assert_allclose(found.T, [[3, 1, -1, 4]] * width, rtol=16 * limits.eps)


@every_orientation
def test_an_overflow_reaches_only_the_rows_that_need_it(solved, orientation):
    lower = np.array([[1e-30, 0, 0, 0], [0, 49, 0, 0], [2, 0, 1, 0], [0, 1, 0, np.inf]], "float32")
    assert listed(solved(lower, np.array([1e30, 49, 1, 5], "float32"), orientation)) == [np.inf, 1, -np.inf, 0]


@needs_numba
@every_orientation
@pytest.mark.parametrize("width", [1, 3, 19])
def test_the_threads_give_the_bits_of_the_textbooks_loop(rng, orientation, width):
    lower, b = np.tril(solvable(rng, 30, "float32").toarray()), random_values(rng, (30, width), "float32")
    x = b.copy()
    for row in range(30):
        for column in range(row):
            x[row] -= lower[row, column] * x[column]
        x[row] /= lower[row, row]
    np.testing.assert_array_equal(solved_by("threads", lower, b, orientation), x)


@both_ways
@needs_numba
def test_the_threads_see_a_zero_that_is_written_into_a_triangles_own_array(planned):
    values, b = np.array([1.0, 1, 2]), np.ones(2)
    lower = plait.matrix([[1.0, 0], [1, 1]]).with_values(values).triangle("lower")
    operation = plait.triangular_solve
    solve = (
        plait.plan(operation, lower, b, backend="threads") if planned else partial(operation, lower, backend="threads")
    )
    assert [listed(solve(b)) for _ in range(3)] == [[1, 0]] * 3
    values[2] = 0
    with refused(ValueError, "row 1.*is zero"):
        solve(b)


def test_new_values_may_have_another_scale():
    a, b = plait.matrix(np.array([[1, 0], [1, 1]], "float32")), np.array([2.0**-140, 3], "float32")
    with plait.plan(plait.triangular_solve, a.triangle("lower"), b, backend="scipy") as plan:
        a.set_values([2.0**-141, 1, 4])
        assert listed(plan(b)) == [2, 0.25]


@every_type
def test_this_scipy_needs_no_stop_at_each_row(dtype):
    assert substitution._products_read_their_results(np.dtype(dtype))


@every_orientation
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("name", ["csr_matvec", "csr_matvecs", "csc_matvec", "csc_matvecs"])
def test_a_scipy_that_copies_its_operand_still_solves(monkeypatch, rng, orientation, dtype, name):
    kernel = getattr(substitution.kernels, name)
    monkeypatch.setattr(substitution.kernels, name, lambda *given: kernel(*given[:-2], given[-2].copy(), given[-1]))
    monkeypatch.setattr(
        substitution, "_products_read_their_results", substitution._products_read_their_results.__wrapped__
    )
    lower = np.tril(solvable(rng, 30, dtype).toarray())
    for shape in [(30,), (30, 7)]:
        b = random_values(rng, shape, dtype)
        assert_solution(solved_by("scipy", lower, b, orientation), lower, b)


@every_orientation
def test_64_bit_indices(monkeypatch, rng, orientation):
    monkeypatch.setattr(substitution, "index_dtype", lambda *counts: np.dtype(np.int64))
    lower, b = scipy.sparse.tril(solvable(rng, 30)).toarray(), random_values(rng, 30)
    assert_solution(solved_by("scipy", lower, b, orientation), lower, b)
