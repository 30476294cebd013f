"""Triangular, symmetric and Hermitian views, and what else a matrix can be turned into."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from tests.helpers import (
    DTYPES,
    EVERY_VIEW,
    PARTS,
    SIDES,
    SMALL,
    SMALL_X,
    assert_product,
    assert_sparse,
    both_ways,
    host,
    listed,
    mirrored,
    positions,
    random_sparse,
    random_values,
    refused,
    triangle,
    viewed,
)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", EVERY_VIEW)
def test_a_view_as_a_matrix(place, rng, name, dtype):
    source = random_sparse(rng, (13, 13), dtype, 0.4)
    view, dense = viewed(name, place.matrix(source), source)
    assert_sparse(plait.matrix(view), dense, positions(name, source))
    assert view.nnz == positions(name, source).sum()
    assert view.diagonal().dtype == view.dtype
    np.testing.assert_allclose(host(view.diagonal()), np.diag(dense), rtol=1e-6)


@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PARTS)
def test_products_under_every_view(target, rng, planned, name, dtype):
    source = random_sparse(rng, (21, 21), dtype)
    view, dense = viewed(name, target.matrix(source), source)
    for shape in [(21,), (21, 4)]:
        x = target.array(random_values(rng, shape, dtype))
        assert_product(target.call(planned, view, x), dense, x)
        assert_product(target.run(planned, plait.multiply, x.T, view).T, dense.T, x)


STEPS = {
    **{name: EVERY_VIEW[name] for name in ("T", "H", "conj", "lower", "unit upper", "unit lower")},
    **{name: EVERY_VIEW[name] for name in ("symmetric lower", "hermitian lower", "hermitian upper")},
    "twice": (lambda a: 2 * a,) * 2,
    "turned": (lambda a: a * 1j,) * 2,
    "zero": (lambda a: 0 * a,) * 2,
}


@given(
    names=st.lists(st.sampled_from([*STEPS]), max_size=5),
    dtype=st.sampled_from(["float64", "complex128"]),
    size=st.integers(0, 9),
)
def test_views_compose_in_any_order(place, names, dtype, size):
    rng = np.random.default_rng(size)
    source = random_sparse(rng, (size, size), dtype, 0.6)
    view, dense = place.matrix(source), source.toarray()
    for name in names:
        view, dense = STEPS[name][0](view), STEPS[name][1](dense)
    np.testing.assert_array_equal(view.to_scipy().toarray(), dense)
    x = random_values(rng, size)
    assert_product(view @ x, dense, x)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (0, 2), (4, 4)])
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("density", [0, 0.7])
def test_triangles_of_any_shape(place, rng, shape, side, density):
    source = random_sparse(rng, shape, density=density)
    a = place.matrix(source)
    assert listed(a.diagonal()) == source.diagonal().tolist()
    for unit in (False, True):
        found = a.triangle(side, unit_diagonal=unit).to_scipy().toarray()
        np.testing.assert_array_equal(found, triangle(source.toarray(), side, unit))


@both_ways
def test_what_a_view_ignores_is_never_read(target, planned):
    a = target.matrix([[np.nan, np.nan], [2, np.inf]])
    assert listed(target.call(planned, a.triangle("lower", unit_diagonal=True), target.xp.ones(2))) == [1, 3]


@pytest.mark.parametrize("name", PARTS)
def test_views_and_their_plans_follow_new_values(target, rng, name):
    source = random_sparse(rng, (30, 30), "complex128")
    a, x = target.matrix(source), target.array(random_values(rng, 30, "complex128"))
    view = PARTS[name][0](a)
    plan = target.plan(view, x)
    target.multiply(view, x)
    source.data = random_values(rng, source.nnz, "complex128")
    a.set_values(source.data)
    for y in (plan(x), target.multiply(view, x)):
        assert_product(y, PARTS[name][1](source.toarray()), x)


def test_the_operator_tells_views_apart(place):
    a, x = place.matrix(SMALL), place.array(SMALL_X)
    for _ in range(3):
        assert listed(a @ x) == [7, 6, 19]
        assert listed(a.triangle("lower") @ x) == [1, 6, 19]
        assert listed(a.symmetric("upper") @ x) == (mirrored(SMALL, "upper") @ SMALL_X).tolist()
        assert listed((3 * a).triangle("upper", unit_diagonal=True) @ x) == [19, 2, 3]


def test_what_a_view_hands_out_is_not_the_matrix(place):
    a = place.matrix(SMALL)
    for view in (-a, a.conj(), a.triangle("lower")):
        view.to_scipy().indices[:] = 0
    assert a.to_scipy().toarray().tolist() == SMALL.tolist()


def test_dividing(place):
    a = place.matrix(SMALL, dtype="float32")
    assert ((a / 4).dtype, listed(a / 4 @ SMALL_X)) == ("float32", [1.75, 1.5, 4.75])
    with refused(ValueError, "divided by 0"):
        a / 0


def test_astype(place):
    a = place.matrix(SMALL)
    narrow, wide = a.astype("float32"), a.T.astype(complex)
    a.set_values(np.zeros(5))
    assert (narrow.dtype, narrow.device, listed(narrow.values)) == ("float32", a.device, [1, 2, 3, 4, 5])
    assert (wide.dtype, listed(wide.values)) == ("complex128", [1, 4, 3, 2, 5])
    with refused(TypeError, "imaginary"):
        wide.astype("float64")


def test_bad_views():
    a = plait.matrix(scipy.sparse.csr_array(SMALL[:2]))
    with refused(ValueError, "'lower' or 'upper'"):
        a.triangle("L")
    with refused(ValueError, r"square.*\(2, 3\)"):
        a.hermitian("lower")
    with refused(ValueError, "no arrays of its own"):
        a.triangle("lower").set_values([1, 2])
    assert "A.triangle('upper').T" in repr(a.T.triangle("lower"))
