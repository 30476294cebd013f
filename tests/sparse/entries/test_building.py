"""Constructors and stacking."""

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import SMALL, listed, random_sparse, refused, with_row_lengths
from tests.sparse.entries.helpers import ALL_DTYPES, assert_same, whole_numbers


@pytest.mark.parametrize("arguments", [(4,), (0,), (3, 5), (5, 3, -1), (3, 5, 4), (3, 3, 7), (3, 3, -3)], ids=str)
def test_eye(place, arguments):
    found = plait.eye(*arguments, device=place.device)
    assert_same(found, scipy.sparse.csr_array(np.eye(*arguments)))
    assert (found.device, found.dtype) == (place.device, np.float64)


@pytest.mark.parametrize(
    ("diagonals", "offsets", "shape"),
    [
        ([1.0, 2, 3], 0, None),
        ([1.0, 2, 3], -2, None),
        ([2.0], 1, (3, 4)),
        ([-1.0, 2, -1], [-1, 0, 1], (5, 5)),
        ([[1.0, 2], [3, 4, 5], [6j]], (1, 0, -2), None),
        ([[1.0, 2, 3, 4], [5.0]], [2, -3], (6, 4)),
        (np.arange(1.0, 7).reshape(2, 3), np.array([0, 1]), (3, 4)),
        ([[1.0, 2]], [0], None),
        ([], [], (2, 3)),
    ],
    ids=str,
)
def test_diags(place, diagonals, offsets, shape):
    expected = (
        scipy.sparse.diags_array(diagonals, offsets=offsets, shape=shape) if len(np.atleast_1d(offsets)) else None
    )
    found = plait.diags(diagonals, offsets, shape, format="csr", device=place.device)
    assert_same(found, scipy.sparse.csr_array(shape) if expected is None else expected)


def test_diags_stays_where_the_data_is_and_stores_zeros(place):
    d = place.array([1, 9, 0, 9, 3], "float32")[::2]
    a = plait.diags([d, d[:2]], [0, 1])
    assert (a.device, a.dtype, listed(a.values)) == (place.device, np.float32, [1, 1, 0, 0, 3])
    assert plait.diags([1, 2]).dtype == np.float64
    assert plait.diags(d, dtype="bfloat16").dtype.name == plait.eye(2, dtype="bfloat16", device=place.device).dtype.name


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_stacking(place, rng, dtype):
    sources = [whole_numbers(rng, shape, dtype, 0.5) for shape in [(4, 4), (2, 4), (2, 3)]]

    def stacked(library, block, a, b, c):
        return [
            block([[a, b.T, None], [b, None, c]]),
            block([[None, a], [None, None], [c, b]]),
            library.hstack([b, c, -b], format="csr"),
            library.vstack((a, b, a[:0], a.T)),
            library.block_diag([a, c[:0], c, b]),
            library.kron(b, c),
            library.kron(c.T, a),
        ]

    own = stacked(plait, plait.block, *(place.matrix(each, dtype=dtype) for each in sources))
    for found, expected in zip(own, stacked(scipy.sparse, scipy.sparse.block_array, *sources), strict=True):
        assert_same(found, expected)
        assert (found.device, found.dtype.name) == (place.device, dtype)


def test_blocks_of_any_kind_go_to_the_gpu_and_promote(place):
    a, source = place.matrix(SMALL, dtype="float32"), scipy.sparse.coo_array(SMALL)
    found = plait.block([[a, np.ones((3, 1))], [plait.matrix(1j * SMALL), None], [source, None], [[1, 2, 3], 4]])
    expected = np.block(
        [[SMALL, np.ones((3, 1))], [1j * SMALL, np.zeros((3, 1))], [SMALL, np.zeros((3, 1))], [1, 2, 3, 4]]
    )
    assert_same(found, scipy.sparse.csr_array(expected))
    assert (found.device, plait.vstack([a, a], dtype="float16").dtype) == (place.device, np.float16)
    assert_same(plait.kron(np.eye(2), a), scipy.sparse.csr_array(np.kron(np.eye(2), SMALL)))


def test_many_blocks_and_long_rows(place, rng):
    sources = [random_sparse(rng, (3, width)) for width in rng.integers(0, 5, 110)]
    sources.insert(50, with_row_lengths(rng, [2500, 0, 1], 2600))
    blocks = [*map(place.matrix, sources)]
    assert_same(plait.block_diag(iter(blocks)), scipy.sparse.block_diag(sources))
    assert_same(plait.hstack(blocks), scipy.sparse.hstack(sources))
    tall = scipy.sparse.csr_array(([1.0, 2], ([0, 4999], [0, 1])))
    assert_same(plait.vstack([place.matrix(tall)] * 2), scipy.sparse.vstack([tall] * 2))
    for left, right in [(sources[50], sources[1]), (sources[1], sources[50]), (tall, tall[:0]), (tall[:0], tall)]:
        assert_same(plait.kron(place.matrix(left), right), scipy.sparse.kron(left, right, "csr"))


def test_with_diagonal(place):
    a = place.matrix(np.array([[np.nan, 1, 2], [3, 0, 4]], np.float32))
    assert listed(a.with_diagonal(place.array([5, 0], "float32")).values) == [5, 1, 2, 3, 0, 4]
    assert listed(a.T.with_diagonal(7).with_diagonal([8j], -2).toarray()) == [[7, 3], [1, 7], [8j, 4]]
    assert a.with_diagonal(1.5).dtype == np.float32


@pytest.mark.parametrize("rows", [[0, -1, 0], np.array([True, False, False, True]), slice(None, None, 3)], ids=str)
@pytest.mark.parametrize("columns", [False, True])
def test_with_identity_rows(place, rows, columns):
    source = np.arange(16.0).reshape(4, 4)
    source[3, 1] = np.nan
    found = place.matrix(source).with_identity_rows(rows, columns=columns)
    source[:, [0, 3] if columns else []] = 0
    source[[0, 3]] = np.eye(4)[[0, 3]]
    assert_same(found, scipy.sparse.csr_array(source))
    assert found.nnz == np.count_nonzero(source)
    assert found.with_identity_rows([]).nnz == found.with_identity_rows(0).nnz == found.nnz


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda a: plait.vstack([a, a.T]), ValueError, r"block \[1\]\[0\] has shape \(3, 2\).*equally many columns"),
        (lambda a: plait.hstack([a, a.T]), ValueError, "equally many rows"),
        (lambda a: plait.block([[a, a], [a]]), ValueError, r"\[2, 1\] blocks"),
        (lambda a: plait.block([a, a]), TypeError, r"plait\.block\(\[\[A, B\]"),
        (lambda a: plait.block([[None]]), ValueError, "every block is None"),
        (lambda a: plait.vstack(a), TypeError, "in a list"),
        (lambda a: plait.block_diag([]), TypeError, "not empty"),
        (lambda a: plait.vstack([a], format="csc"), ValueError, "every matrix is CSR"),
        (lambda a: plait.eye(-1), ValueError, "shape"),
        (lambda a: plait.eye(10**13), MemoryError, "needs"),
        (lambda a: plait.diags([1, 2], [0, 0], (2, 2)), ValueError, "another offset for each"),
        (lambda a: plait.diags([1, 2], [0], (2, 2)), ValueError, "another offset for each"),
        (lambda a: plait.diags([1, 2], 0, (3, 3)), ValueError, "takes one number or 3"),
        (lambda a: plait.diags(1, 4, (3, 3)), ValueError, "no diagonal at offset 4"),
        (lambda a: plait.diags([1], 0.5), TypeError, "integer offset"),
        (lambda a: a.with_diagonal([1, 2, 3]), ValueError, r"array of shape \(2,\)"),
        (lambda a: a.with_identity_rows([0]), ValueError, "square"),
        (lambda a: a[:, :2].with_identity_rows([2]), IndexError, r"row index 2 .* shape \(2, 2\)"),
    ],
)
def test_refusals(work, kind, message):
    with refused(kind, message):
        work(plait.matrix(np.ones((2, 3))))


def test_stacking_matrices_without_rows_or_columns(place):
    no_rows = place.matrix(np.zeros((0, 3)))
    assert plait.hstack([no_rows] * 2).shape == plait.block([[no_rows] * 2] * 2).shape == (0, 6)
    assert plait.vstack([no_rows.T] * 2).shape == plait.hstack([no_rows] * 2).T.shape
    assert plait.hstack([no_rows.T] * 2).shape == (3, 0)
