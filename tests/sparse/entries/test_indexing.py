import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import EVERY_VIEW, SMALL, host, listed, refused, with_row_lengths
from tests.sparse.entries.helpers import ALL_DTYPES, assert_canonical, assert_same, dense, whole_numbers

MASK = np.array([True, False, True, True, False, False, True])
INDICES = [
    *(3, -1, np.int8(2), np.array(4)),
    *(slice(None), slice(2, 6), slice(1, None, 3), slice(None, None, -1), slice(5, 0, -2), slice(4, 2), slice(-3, 99)),
    *([1, 4, 5, 6], [5, 0, -1, 2], [2, 2, 6, -5], [], np.array([3, 1, 0, 2], np.uint8), MASK),
]
OTHER_KEYS = [
    *(..., (..., 2), (2, ...), (..., [1, 0]), (None, 2), (2, None), (slice(None), 2, None), (None, slice(1, 4), 2)),
    *(np.ix_([4, 1, 1], [0, 6, 2]), np.ix_(MASK, MASK), (np.array([[5], [0]]), [1, 2, 3]), ([2], [0, 1, 5])),
    *(([[0, 1], [2, 3]], [[3, 2], [1, 1]]), ([[0, 1], [2, 3]], 4), (range(3), (1, 2, 3)), np.eye(7, dtype=bool)[::-1]),
]


@pytest.mark.parametrize("rows", INDICES, ids=str)
def test_every_pair_of_indices(place, rng, rows):
    """Against NumPy, since SciPy 1.17 fails on a list beside a slice with a step."""
    source = whole_numbers(rng, (7, 7), density=0.6).toarray()
    a = place.matrix(source)
    assert_same(a[rows], scipy.sparse.coo_array(source[rows]))
    for columns in INDICES:
        of_rows, of_columns = (np.arange(7)[each].shape for each in (rows, columns))
        are_pairs = slice not in (type(rows), type(columns)) and len(of_rows) == len(of_columns)
        if are_pairs and of_rows != of_columns:
            with refused(IndexError, r"do not broadcast.*numpy\.ix_"):
                a[rows, columns]
        else:
            expected = source[rows, columns]
            assert_same(a[rows, columns], expected if are_pairs else scipy.sparse.coo_array(expected))


@pytest.mark.parametrize("key", OTHER_KEYS, ids=str)
def test_other_keys(place, rng, key):
    source = whole_numbers(rng, (7, 7), density=0.6)
    found = place.matrix(source)[key]
    np.testing.assert_array_equal(dense(found), source.toarray()[key], strict=True)
    assert isinstance(found, plait.SparseMatrix) == (found.ndim == 2)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_type_with_indices_on_the_device(place, rng, dtype):
    source, rows, columns = whole_numbers(rng, (9, 7), dtype, 0.6), [8, 1, 1, -2], [6, 0, 3, 2]
    a, own_rows, own_columns = place.matrix(source, dtype=dtype), place.array(rows, "int32"), place.array(columns)
    for found, expected in [
        (a[own_rows][:, own_columns], source[rows][:, columns]),
        (a[own_rows, own_columns], source[rows, columns]),
        (a[::2, place.array(MASK)], source[::2, MASK]),
        (a[place.array([0, 9, 1, 9])[::2]], source[[0, 1]]),
        (a[own_rows[0], own_columns[1]], source[8, 0]),
        (a.diagonal(-3), source.diagonal(-3)),
        (plait.tril(a, 1), scipy.sparse.tril(source, 1)),
    ]:
        assert_same(found, expected)
        assert found.dtype == a.dtype
        assert getattr(found, "device", "cpu") == a.device or isinstance(found, place.xp.ndarray)


@pytest.mark.parametrize("name", EVERY_VIEW)
def test_every_view(place, rng, name):
    source = whole_numbers(rng, (6, 6), "complex128", 0.6)
    view, expected = EVERY_VIEW[name][0](place.matrix(source)), EVERY_VIEW[name][1](source.toarray())
    for key in [np.ix_([4, 0], [5, 1, 2]), ([0, 3, 5], [1, 3, 2]), (4, 1), (slice(None), 2)]:
        np.testing.assert_array_equal(dense(view[key]), expected[key], strict=True)
    for k in (-7, -2, 0, 1, 6):
        assert listed(view.diagonal(k)) == np.diagonal(expected, k).tolist()
        assert view.trace(k) == np.trace(expected, k)
        assert_same(plait.triu(view, k), scipy.sparse.csr_array(np.triu(expected, k)))
    assert listed(view.toarray()) == listed(view.copy().toarray()) == expected.tolist()


def test_long_rows_among_empty_ones(place, rng):
    source = with_row_lengths(rng, [0] * 300 + [2500, 0, 1, 700] + [3] * 300 + [0] * 40, 3000)
    a, rows, columns = place.matrix(source), rng.integers(0, 644, 700), rng.permutation(3000)
    for key in [np.r_[rows, 300], slice(290, 400), (..., columns), (..., columns % 1000), (..., slice(2990, 7, -3))]:
        assert_same(a[key], source[key])


def test_stored_zeros_and_bits_stay(place):
    values = np.array([0.0, -0.0, np.nan, 1e-44], np.float32)
    a = plait.SparseMatrix.from_coo([0, 0, 1, 1], [0, 1, 0, 1], values, (2, 2), device=place.device)
    for found in (a[[1, 0]][::-1], a[:, [1, 0]][:, ::-1], a[:, [0, 0, 1]][:, 1:], plait.tril(a, 1), a[:]):
        assert host(found.values).tobytes() == values.tobytes()
    assert host(a[[0, 0, 1, 1], [0, 1, 0, 1]])[2:].tobytes() == values[2:].tobytes()


def test_a_result_has_values_of_its_own(place):
    weights = place.array([1.0, 2, 3, 4, 5])
    a = place.matrix(SMALL).with_values(weights)
    results = [a[:], a[:, :], a[0:3], a.copy(), a.real, plait.vstack([a]), a + 0, a.prune(), a.multiply(1)]
    weights *= 2
    assert [listed(each.values) for each in results] == [[1, 2, 3, 4, 5]] * len(results)
    results[0].set_values(np.zeros(5))
    assert listed(a[2].values) == listed(weights[3:]) == [8, 10]


def test_memory_follows_the_entries_and_not_the_width(place):
    wide = 2**40
    a = plait.SparseMatrix.from_coo([0, 0, 1], [5, wide - 1, 7], [1.0, 2, 3], (2, wide), device=place.device)
    assert listed(a[:, [-1, 7, 6, 5, 5]].toarray()) == [[2, 0, 0, 1, 1], [0, 3, 0, 0, 0]]
    assert listed(a[:, ::-2].indices) == [0, wide // 2 - 3, wide // 2 - 4]
    assert (listed(a[0].indices), a[0, -1], a.sum(), a.max(), a.min()) == ([5, wide - 1], 2, 6, 3, 0)
    for each in (a[:, 4:9], a[[1, 0]], plait.hstack([a, a]), plait.kron(a, np.eye(2)), plait.triu(a, 7)):
        assert_canonical(each)
    with refused(IndexError, f"column index {wide} is out"):
        a[:, [wide]]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "row index 3"),
        ((0, -5), "column index -5"),
        ([0, 3], "row index 3"),
        ((slice(0), [1, 4]), "column index 4"),
        ((..., [-5, 0]), "column index -5"),
        (([0, 1], [1, 4]), "column index 4"),
        (np.ix_([-4], [0]), "row index -4"),
        ([2**32], "row index 4294967296"),
        ((..., [2**32]), "column index 4294967296"),
        (([2**32], [0]), "row index 4294967296"),
        (np.array([2**64 - 1], np.uint64), f"row index {2**64 - 1}"),
        (10**30, f"row index {10**30}"),
    ],
)
def test_an_index_out_of_range_is_named_with_the_shape(place, key, message):
    a = place.matrix(np.ones((3, 4)))
    with refused(IndexError, rf"{message} is out of range for a matrix of shape \(3, 4\)"):
        a[key]
    assert a[[2]].nnz == 4


@pytest.mark.parametrize(
    ("key", "message"),
    [
        *((each, "pass an integer, a slice") for each in (1.0, [0.5], "a", True)),
        *((each, "is not valid") for each in (slice(0.5), slice(0, 2, 0))),
        ((0, 0, 0), "at most two indices"),
        ((..., np.ones(3, bool)), r"must have shape \(4,\)"),
        (np.ones((4, 3), bool), r"the mask has shape \(4, 3\)"),
        (([[0], [1]], slice(None)), "one dimension"),
        (np.zeros((1, 1, 1), int), "two axes at most"),
        (None, "None can only"),
    ],
)
def test_what_is_no_index(key, message):
    with refused(IndexError, message):
        plait.matrix(np.ones((3, 4)))[key]


@pytest.mark.parametrize("height", [100, 30_000], ids=["small", "beyond the cache"])
def test_shuffled_columns_give_sorted_rows(place, rng, height):
    source, columns = rng.integers(1, 9, (height, 40)).astype(float), rng.integers(-40, 40, 25)
    assert_same(place.matrix(source)[:, columns], scipy.sparse.coo_array(source[:, columns]))


def test_repeats_that_cannot_fit_are_refused():
    row = plait.matrix(np.ones((1, 10**6)))
    for work in (
        lambda: row[np.zeros(10**6, int)],
        lambda: row.T[:, np.zeros(10**6, int)],
        lambda: plait.kron(row, row),
    ):
        with refused(MemoryError, "1000000000000 entries"):
            work()


def test_a_sparse_mask(place):
    a = place.matrix(SMALL)
    assert listed(a[a > 2]) == listed(a[scipy.sparse.csr_array(SMALL > 2)]) == [3, 4, 5]


VECTORS = {
    "itself": lambda a, x: a[0].T.conj(),
    "a part": lambda a, x: a[:, 0][1:],
    "an element": lambda a, x: a[2][-1],
    "times a vector": lambda a, x: a[2] @ x + x @ a[:, 1] + a[0].dot(x),
    "times a matrix": lambda a, x: a[2] @ a,
    "after a matrix": lambda a, x: a @ a[2],
    "times its like": lambda a, x: a[2] @ a[:, 0],
    "sums": lambda a, x: abs(-a[0] * 2 - a[1] / 4 + a[2].power(2)),
    "with an array": lambda a, x: x - a[:, 2] + a[0].multiply(x).toarray(),
    "reductions": lambda a, x: a[0].sum() + a[0].mean() + a[1].max() + a[2].min() + a[0].count_nonzero(),
    "a comparison": lambda a, x: a[2] > 4,
}


@pytest.mark.parametrize("name", VECTORS)
def test_a_row_or_column_has_one_dimension(place, name):
    x = [1.0, 2, 3]
    found, expected = (
        VECTORS[name](place.matrix(SMALL), place.array(x)),
        VECTORS[name](scipy.sparse.csr_array(SMALL), np.array(x)),
    )
    assert_same(found, expected if scipy.sparse.issparse(expected) else np.asarray(expected), 1e-15)


def test_iteration_gives_the_rows(place):
    rows = [*place.matrix(SMALL)]
    assert [(listed(row.indices), listed(row.values)) for row in rows] == [
        ([0, 2], [1, 2]),
        ([1], [3]),
        ([0, 2], [4, 5]),
    ]
    assert listed(plait.vstack(rows).toarray()) == SMALL.tolist()
    assert repr(rows[1]) == f"<plait.SparseVector: 3 long, 1 entries, float64, on {place.device}>"
