import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    SIDES,
    SMALL,
    SMALL_X,
    TRIANGLES,
    assert_solution,
    both_ways,
    host,
    listed,
    random_values,
    refused,
    solvable,
    viewed,
)

solve = plait.triangular_solve


@both_ways
def test_a_small_system(target, planned):
    lower, b = target.matrix(SMALL).triangle("lower"), target.array([1.0, 6, 19])
    assert listed(target.run(planned, solve, lower, b)) == pytest.approx([1, 2, 3], rel=1e-15)
    assert listed(b) == [1, 6, 19]


@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TRIANGLES)
def test_every_view(target, rng, planned, name, dtype):
    source = solvable(rng, 41, dtype)
    view, dense = viewed(name, target.matrix(source), source)
    for shape in [(41,), (41, 3)]:
        b = target.array(random_values(rng, shape, dtype))
        x = target.run(planned, solve, view, b, alpha=-2)
        assert (type(x), x.dtype) == (type(b), view.dtype)
        assert_solution(x, dense, b, -2)


@both_ways
@given(
    size=st.integers(0, 30),
    width=st.sampled_from([0, 1, 2, 5, 40]),
    density=st.sampled_from([0, 0.2, 1]),
    name=st.sampled_from(["lower", "unit upper", "lower of T"]),
    layouts=st.tuples(*[st.sampled_from([*LAYOUTS])] * 2),
)
def test_against_dense(target, planned, size, width, density, name, layouts):
    rng = np.random.default_rng([size, width])
    source = solvable(rng, size, density=density)
    view, dense = viewed(name, target.matrix(source), source)
    b = target.array(random_values(rng, (size, width)))
    x = LAYOUTS[layouts[1]](b * np.nan)
    assert target.run(planned, solve, view, LAYOUTS[layouts[0]](b), out=x) is x
    assert_solution(x, dense, b)


@both_ways
@pytest.mark.parametrize(
    ("dtype", "b_dtype"), [("float32", "float64"), ("float64", "complex64"), ("complex64", "int16")]
)
@pytest.mark.parametrize("shape", [(30,), (30, 2)])
def test_promotion_is_numpys(target, rng, planned, dtype, b_dtype, shape):
    source, b = solvable(rng, 30, dtype), target.array(random_values(rng, shape, b_dtype) * 3)
    view, dense = viewed("upper", target.matrix(source), source)
    x = target.run(planned, solve, view, b)
    assert x.dtype == np.result_type(dtype, b_dtype)
    assert_solution(x, dense, b)


@both_ways
def test_in_place_and_with_an_array_for_alpha(target, rng, planned):
    source, b = solvable(rng, 500), random_values(rng, 500)
    view, dense = viewed("lower", target.matrix(source), source)
    x = target.array(b)
    target.run(planned, solve, 4 * view, x, out=x, alpha=target.array(3.0))
    assert_solution(x, 4 * dense, b, 3)


@both_ways
@pytest.mark.parametrize("side", SIDES)
def test_a_long_chain(target, planned, side):
    size = 20_000
    a = target.matrix(scipy.sparse.diags_array([-1.0, 1, -1], offsets=[-1, 0, 1], shape=(size, size)))
    x = listed(
        target.run(planned, solve, a.triangle(side), target.xp.ones(size), **({"tune": False} if planned else {}))
    )
    assert (x if side == "lower" else x[::-1]) == [*range(1, size + 1)]


@both_ways
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("row", "fault"), [(0, "zero"), (2, "zero"), (0, "not stored"), (1, "not stored"), (3, "not stored")]
)
def test_a_singular_triangle_names_its_row(target, planned, side, transposed, row, fault):
    source = scipy.sparse.csr_array(np.ones((4, 4)))
    source[row, row] = 0
    if fault == "not stored":
        source.eliminate_zeros()
    a, b = target.matrix(source), target.xp.ones(4)
    a = a.T if transposed else a
    with refused(ValueError, f"row {row}, counted from 0, is {fault}"):
        target.run(planned, solve, a.triangle(side), b)
    assert sum(listed(target.run(planned, solve, a.triangle(side, unit_diagonal=True), b))) == 1


def test_a_matrix_with_no_entries(target):
    a, b = target.matrix(scipy.sparse.csr_array((3, 3))), target.array(SMALL_X)
    assert listed(target.run(False, solve, a.triangle("upper", unit_diagonal=True), b)) == [1, 2, 3]
    with refused(ValueError, "row 0.*not stored"):
        target.run(False, solve, a.triangle("upper"), b)


@pytest.mark.parametrize("name", ["lower", "H of scaled unit", "upper of hermitian"])
@pytest.mark.parametrize("shape", [(60,), (60, 3)])
def test_it_follows_new_values(target, rng, name, shape):
    source, b = solvable(rng, 60, "complex128"), target.array(random_values(rng, shape, "complex128"))
    a = target.matrix(source)
    view = TRIANGLES[name][0](a)
    plan = plait.plan(solve, view, b, backend=target.backend)
    for _ in range(3):
        for x in (plan(b), target.run(False, solve, view, b)):
            assert_solution(x, TRIANGLES[name][1](source.toarray()), b)
        source.data *= rng.uniform(0.8, 1.2, source.nnz)
        a.set_values(source.data)


def test_new_values_may_be_singular_for_a_while(target):
    a, b = target.matrix(SMALL), target.array([1.0, 2, 5])
    plan = plait.plan(solve, a.triangle("lower"), b, backend=target.backend)
    target.run(False, solve, a.triangle("lower"), b)
    a.set_values([1, 2, 0, 4, 5])
    for attempt in (lambda: plan(b), lambda: target.run(False, solve, a.triangle("lower"), b)):
        with refused(ValueError, "row 1.*is zero"):
            attempt()
    a.set_values([1, 1, 1, 1, 1])
    assert listed(plan(b)) == [1, 2, 4]


@both_ways
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_reaches_only_the_rows_that_need_it(target, planned):
    lower = target.matrix([[1, 0, 0], [0, 1, 0], [1, 0, 1]]).triangle("lower")
    np.testing.assert_array_equal(
        host(target.run(planned, solve, lower, target.array([np.nan, 2, 3]))), [np.nan, 2, np.nan]
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_complex_diagonal_whose_square_is_out_of_range(place, scale):
    a = place.matrix(np.array([[scale * (3 + 4j)]], "complex64"))
    assert listed(solve(a.triangle("lower"), place.array([25 * scale], "complex64"))) == pytest.approx([3 - 4j])


@both_ways
@pytest.mark.parametrize(
    ("lower", "b", "expected"),
    [
        ([[1e25, 0], [1e-25, 1e-25]], [1e25, 0], [1, -1]),
        ([[1e-25, 0], [1e15, 1]], [1e-25, 1], [1, -1e15]),
        ([[1e25, 0], [1e25, 1e-25]], [1e5, 1e-25], [1e-20, -1e30]),
    ],
)
def test_a_badly_scaled_triangle(target, planned, lower, b, expected):
    lower, b = np.array(lower, "float32"), target.array(b, "float32")
    for view in (target.matrix(lower).triangle("lower"), target.matrix(lower.T).triangle("upper").T):
        assert listed(target.run(planned, solve, view, b)) == pytest.approx(expected, rel=1e-6)
    flipped = target.matrix(lower[::-1, ::-1]).triangle("upper")
    assert listed(target.run(planned, solve, flipped, b[::-1])) == pytest.approx(expected[::-1], rel=1e-6)


@both_ways
def test_the_same_bits_under_every_orientation(target, rng, planned):
    source, b = solvable(rng, 700, "float32"), target.array(random_values(rng, (700, 2), "float32"))
    for view in (lambda a: a.triangle("lower"), lambda a: a.triangle("lower").T):
        for operand in (b, b[:, 0]):
            runs = (
                target.run(planned, solve, view(target.matrix(source)), operand, deterministic=True) for _ in range(4)
            )
            assert len({host(x).tobytes() for x in runs}) == 1


@pytest.mark.slow
def test_real_matrices(target, rng, workloads):
    for file in sorted((workloads / "real").glob("*.npz")):
        source = scipy.sparse.load_npz(file)
        if source.shape[0] == source.shape[1]:
            source = source + scipy.sparse.diags_array(1 + 2 * np.ravel(abs(source).sum(axis=1)))
            b = target.array(random_values(rng, source.shape[0], source.dtype))
            x = target.run(False, solve, target.matrix(source).triangle("lower"), b)
            assert_solution(x, scipy.sparse.tril(source, format="csr"), b)


@pytest.mark.parametrize(
    ("a", "b", "kind", "message"),
    [
        (plait.matrix(SMALL), SMALL_X, ValueError, "which triangle"),
        (plait.matrix(SMALL).symmetric("lower"), SMALL_X, ValueError, "which triangle"),
        (scipy.sparse.csr_array(SMALL), SMALL_X, TypeError, r"plait.matrix\(A\).triangle"),
        (plait.matrix(SMALL[:2]).triangle("lower"), SMALL_X, ValueError, r"square.*\(2, 3\).*\(3,\)"),
        (plait.matrix(SMALL).triangle("lower"), np.ones((2, 3)), ValueError, r"\(3, 3\).*\(2, 3\)"),
        (plait.matrix(SMALL).triangle("lower"), plait.matrix(SMALL), TypeError, "dense right-hand sides"),
        (0 * plait.matrix(SMALL).triangle("lower"), SMALL_X, ValueError, "row 0.*scaled by 0"),
    ],
)
def test_bad_calls(a, b, kind, message):
    with refused(kind, message):
        solve(a, b)


def test_a_solve_has_no_beta():
    with refused(TypeError, "no beta"):
        plait.plan(solve, plait.matrix(SMALL).triangle("lower"), SMALL_X)(SMALL_X, beta=1)
