"""Reductions and element-wise operations."""

import operator
import weakref

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import EVERY_VIEW, SMALL, host, listed, random_sparse, refused, with_row_lengths
from tests.sparse.entries.helpers import ALL_DTYPES, assert_same, dense, whole_numbers

REDUCTIONS = ["sum", "mean", "max", "min", "count_nonzero"]


def assert_reductions(a, expected, rtol=1e-13):
    for name in REDUCTIONS:
        for axis in (None, 0, -1):
            found, right = getattr(a, name)(axis), getattr(np, name)(expected, axis)
            assert np.shape(found) == np.shape(right)
            np.testing.assert_allclose(dense(found), right, rtol=rtol, atol=rtol, err_msg=f"{name}({axis})")
            assert name == "count_nonzero" or found.dtype == a.dtype


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_reductions_count_the_zeros(place, rng, dtype):
    source = whole_numbers(rng, (8, 16), dtype).toarray()
    source[0], source[:, 1], source[2], source[:, 3] = -1, -2, 0, 3
    source[2, 1] = -2
    a = place.matrix(source, dtype=dtype)
    assert_reductions(a, source, 2**-8)
    assert_reductions(-abs(a)[:2, :2], -abs(source)[:2, :2], 2**-8)


@pytest.mark.parametrize("name", EVERY_VIEW)
def test_every_view(place, rng, name):
    source = whole_numbers(rng, (5, 5), "complex128", 0.7)
    view, expected = EVERY_VIEW[name][0](place.matrix(source)), EVERY_VIEW[name][1](source.toarray())
    assert_reductions(view, expected)
    x = np.arange(5.0)
    for found, right in [(abs(view), abs(expected)), (view.imag, expected.imag), (view.multiply(x), expected * x)]:
        np.testing.assert_allclose(dense(found), right, rtol=1e-15)


@pytest.mark.parametrize("lengths", [[0] * 200 + [5000, 1, 300] + [2] * 200, [40] * 30, [4500, 5000, 3000]], ids=len)
def test_rows_of_any_lengths(place, rng, lengths):
    source, d = with_row_lengths(rng, lengths, 5000), rng.random((len(lengths), 1))
    a = place.matrix(source)
    assert_reductions(a, source.toarray(), 1e-12)
    assert_same(a.multiply(d), source.multiply(d))
    assert_same(a.toarray(), source.toarray())


def test_stored_zeros_and_what_is_not_finite(place):
    expected = np.array([[np.nan, 1, 0], [-np.inf, -1, -2], [0, 0, 0], [0, np.inf, 0]])
    a = place.matrix(expected + np.eye(4, 3, -2)).multiply(1 - np.eye(4, 3, -2) * [1, 0, 0])
    assert a.nnz == 7
    with np.errstate(invalid="ignore"):
        assert_reductions(a, expected)
    z = place.matrix(np.array([[complex(np.inf, 1)], [2j]]))
    assert listed(z.sum(0)) == [complex(np.inf, 3)]
    assert listed(z.multiply(place.array([2.0])).values) == [complex(np.inf, 2), 4j]


def test_halves_are_summed_in_float32_and_rounded_once(place):
    a = place.matrix(np.full((3000, 2), 100.0), dtype="float16")
    assert (listed(a.mean(0)), a.mean(), a.T.mean(1).dtype) == ([100, 100], 100, np.float16)
    assert (a.sum(dtype="float32"), a.count_nonzero(), (a != 0).sum()) == (600_000, 6000, 6000)


def test_subnormal_numbers_stay(place):
    tiny = np.float32(1e-42)
    a = place.matrix(np.array([[tiny, -tiny], [tiny, 0]]))
    assert (listed(a.sum(0)), listed(a.max(1))) == ([2 * tiny, -tiny], [tiny, tiny])
    assert a.count_nonzero() == a.prune().nnz == (a != 0).nnz == 3
    assert listed(abs(a).multiply(place.array([1, 2], "float32")).values) == [tiny, 2 * tiny, tiny]
    assert listed(place.array([tiny, tiny]) - a) == [[0, 2 * tiny], [0, tiny]]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 3)], ids=str)
def test_no_entries(place, shape):
    a = place.matrix(np.zeros(shape))
    assert (a.sum(), a.count_nonzero(), a.trace()) == (0, 0, 0)
    assert [listed(a.sum(axis)) for axis in (0, 1)] == [[0] * shape[1], [0] * shape[0]]
    assert np.isnan(host(a.mean())) == (0 in shape)
    made = [abs(a), a.prune(), a != a, a.multiply(np.ones(shape)), a.multiply(a.copy()), a[::-1, ::-1], plait.tril(a)]
    assert {(each.shape, each.nnz) for each in made} == {(shape, 0)}
    assert (a + np.ones(shape)).shape == a.toarray().shape == shape
    if 0 in shape:
        with refused(ValueError, "there are no elements"):
            a.max()


def test_numpys_functions_reach_the_methods(place):
    a, out = place.matrix(SMALL), place.xp.empty(3)
    assert [each(a).item() for each in (np.sum, np.max, np.min, np.mean)] == pytest.approx([15, 5, 0, 15 / 9])
    assert a.sum(axis=1, out=out) is out and listed(out) == [3, 3, 9]
    assert a.sum(axis=(0, 1)) == 15


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_functions_of_the_values(place, rng, dtype):
    source = whole_numbers(rng, (5, 6), dtype, 0.6)
    a, rtol = place.matrix(source, dtype=dtype), 2**-8 if "16" in dtype else 1e-6
    for function in (
        abs,
        lambda a: a.real,
        lambda a: a.imag,
        lambda a: abs(a).power(0.5),
        lambda a: abs(a).power(-1.5),
    ):
        assert_same(found := function(a), function(source), 3 * rtol)
        assert found.dtype.name == {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)
        assert found.nnz == a.nnz
    for exponent in (2, 3, -2, 1, *[0.7, 1 + 2j] * ("complex" in dtype)):
        assert_same(a.power(exponent), source.power(exponent), rtol)
    assert a.power(2).dtype == a.dtype


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("float64", "float64"),
        ("float32", "complex128"),
        ("complex64", "float32"),
        ("float16", "int8"),
        ("float32", "bool"),
    ],
)
@pytest.mark.parametrize("shape", [(), (1,), (6,), (1, 6), (5, 1), (5, 6)], ids=str)
def test_dense_operands_broadcast(place, rng, own, other, shape):
    source, x = whole_numbers(rng, (5, 6), own, 0.5), np.asarray(rng.choice([1, 2, 4], shape)).astype(other)
    a, expected, given = place.matrix(source, dtype=own), source.toarray(), place.array(x)
    assert_same(a.multiply(given), scipy.sparse.csr_array(expected * x))
    assert_same(a / given, scipy.sparse.csr_array(expected / x))
    assert a.multiply(x).dtype == (a / given).dtype == np.result_type(own, other)
    for function in [operator.add, operator.sub] * bool(shape):
        assert_same(function(a, given), function(expected, x))
        assert_same(function(given, a), function(x, expected))
        assert (type(function(a, given)), type(function(x, a))) == (place.xp.ndarray, np.ndarray)


def test_a_matrix_broadcasts_too(place, rng):
    row, column, x = (
        whole_numbers(rng, (1, 4), density=0.7),
        whole_numbers(rng, (3, 1), density=0.7),
        rng.random((3, 4)),
    )
    for source in (row, column):
        assert_same(place.matrix(source).multiply(x), source.multiply(x))
        assert_same(place.matrix(source) + x, source.toarray() + x)
    assert_same(place.matrix(row).multiply(column), row.multiply(column))


def test_what_is_not_stored_touches_nothing(place):
    a, holes = place.matrix(SMALL), np.where(SMALL, 2, np.nan)
    for found in (a.multiply(holes), a.multiply(place.matrix(holes)), place.matrix(holes).multiply(a), a / (1 / holes)):
        assert listed(found.values) == [2, 4, 6, 8, 10]
    assert a.multiply(0).nnz == a.multiply(0 * a).nnz == 5


def test_products_of_two_matrices(place, rng):
    left, right = random_sparse(rng, (30, 20), "float32"), random_sparse(rng, (30, 20), "complex128")
    a = place.matrix(left)
    for other in (right, plait.matrix(right), place.matrix(right.T).T):
        assert_same(a.multiply(other), left.multiply(right), 1e-15)
    assert_same(a.multiply(a), left.multiply(left))


def test_a_number_on_the_device_scales_as_any_other(place):
    a = place.matrix(SMALL, dtype="float32")
    for view in (a / a.max(), a * (1 / a.max()), (1 / a.max()) * a, a.dot(1 / a.max())):
        assert view.dtype == np.float32
        np.testing.assert_allclose(dense(view), SMALL / 5, rtol=1e-6)
    a /= a[1, 1]
    a *= place.array(6.0)
    assert listed(a.values) == [2, 4, 6, 8, 10]
    half = a.astype("bfloat16")
    assert (half / half.max()).dtype == half.dtype
    with refused(ValueError, "divided by 0"):
        a / a.min()


def test_comparisons_store_ones(place):
    left = np.array([[1, np.inf, 0, np.nan], [0, 2, -3, 1e308]])
    right = np.array([[1, np.inf, 4, np.nan], [0, 0, -2, -1e308]])
    a, b = place.matrix(left), place.matrix(right)
    for function, other, own in [
        *((each, right, b) for each in (operator.ne, operator.lt, operator.gt)),
        *((each, number, number) for each, number in [(operator.ne, 0), (operator.ge, 2), (operator.le, -3)]),
    ]:
        found = function(a, own)
        assert_same(found, scipy.sparse.csr_array(function(left, other)))
        assert listed(found.values) == [1] * found.nnz
    assert (a != scipy.sparse.csr_array(left)).nnz == (scipy.sparse.csr_array(left) != a).nnz == 1
    assert (place.matrix([[1 + 1j, 2]]) != place.matrix([[1, 2]])).nnz == 1
    assert [(place.matrix([[0.1]], dtype=each) > 0.1).nnz for each in ("float16", "bfloat16", "float32")] == [0] * 3


def test_prune(place):
    a = plait.SparseMatrix.from_coo([0] * 5, range(5), [0, -0.5, 0.25j, np.nan, 2], (1, 5), device=place.device)
    assert [listed(a.prune(each).indices) for each in (0, 0.25, 0.5, a[0, 4].real)] == [
        [1, 2, 3, 4],
        [1, 3, 4],
        [3, 4],
        [3],
    ]
    assert a.nnz == 5


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda a: a * a, TypeError, r"write @ .* \.multiply"),
        (lambda a: np.ones(3) * a, TypeError, r"write @ .* \.multiply"),
        (lambda a: a**2, TypeError, r"A\.power"),
        (lambda a: a == a, TypeError, r"\(A != B\)\.nnz"),
        (lambda a: a == 0, TypeError, "would be dense"),
        (lambda a: a >= a, ValueError, "would be dense"),
        (lambda a: a != 1, ValueError, "would be dense"),
        (lambda a: a != np.ones((2, 3)), TypeError, "toarray"),
        (lambda a: a != a.T, ValueError, "cannot be compared"),
        (lambda a: 1j * a > 1, TypeError, "no order"),
        (bool, ValueError, "no truth value"),
        (lambda a: a + 1, TypeError, r"plait\.eye"),
        (lambda a: a / a, TypeError, r"B\.power\(-1\)"),
        (lambda a: a.power(0), ValueError, "dense"),
        (lambda a: a.power([1, 2, 3]), TypeError, "one number"),
        (lambda a: a.multiply(np.ones(2)), ValueError, r"d\[:, None\]"),
        (lambda a: a + np.ones((1, 2, 3)), ValueError, "do not broadcast"),
        (lambda a: a.multiply("2"), TypeError, "is a str"),
        (lambda a: a.sum(2), ValueError, "axis=2 is not an axis"),
        (lambda a: a.sum(keepdims=True), TypeError, "keepdims"),
        (lambda a: a.prune(-1), ValueError, "not negative"),
        (lambda a: a.diagonal(0.5), TypeError, "is an integer"),
        (lambda a: operator.setitem(a, (0, 0), 1), TypeError, "never changes in place.*with_diagonal"),
        (lambda a: plait.eye(10**7).toarray(), MemoryError, "a dense array of shape"),
    ],
)
def test_refusals(work, kind, message):
    with refused(kind, message):
        work(plait.matrix(np.ones((2, 3))))


def test_a_matrix_still_serves_as_a_key():
    a = plait.matrix(SMALL)
    assert {a: 1}[a] == 1 and a not in (None, "a") and a in [a]
    assert weakref.WeakKeyDictionary({a: 1})[a] == 1 and a in weakref.WeakSet([a])
