"""Values in the order of the entries that a matrix was built from."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import host, random_values, refused

ROWS, COLUMNS = np.array([2, 0, 1, 2, 0, 1, 2, 0]), np.array([1, 2, 1, 1, 0, 0, 2, 1])
EDGES = {"repeated": slice(None), "distinct": slice(1, None), "in order": [4, 7, 1, 5, 2, 0, 6]}


def dense_of(edges, weights):
    return scipy.sparse.coo_array((host(weights), (ROWS[edges], COLUMNS[edges])), (3, 3)).toarray()


def built(place, edges):
    return plait.SparseMatrix.from_coo(ROWS[edges], COLUMNS[edges], None, (3, 3), device=place.device)


@pytest.fixture(params=EDGES.values(), ids=EDGES)
def edges(request):
    return request.param


def test_no_data_stands_for_ones(place, edges):
    a = built(place, edges)
    assert a.dtype == np.float64
    np.testing.assert_array_equal(host(a.toarray()), dense_of(edges, np.ones(len(ROWS[edges]))))
    assert plait.SparseMatrix.from_csr([0, 2], [1, 1], None, (1, 2), dtype="float16").values.tolist() == [2]


def test_every_use_follows_the_array(place, rng, edges):
    weights, x = place.array(random_values(rng, len(ROWS[edges]))), random_values(rng, (3, 2))
    a = built(place, edges).with_values(weights, order="source")
    plan = plait.plan(plait.multiply, a.T, x)
    for _ in range(3):
        dense = dense_of(edges, weights)
        for found, expected in [
            (a.values, dense[dense != 0]),
            (a @ place.array(x), dense @ x),
            (a @ place.array(x[:, 0]), dense @ x[:, 0]),
            (plan(x), dense.T @ x),
            (plait.multiply(a, x, reduce="mean"), dense @ x / (dense != 0).sum(1)[:, None]),
            (plait.triangular_solve(a.triangle("lower"), x), np.linalg.solve(np.tril(dense), x)),
            ((a @ a + a.T).toarray(), dense @ dense + dense.T),
            (plait.einsum("ij,jk->ki", a, x), (dense @ x).T),
            (a[1:].sum(0), dense[1:].sum(0)),
            (pickle.loads(pickle.dumps(a)).toarray(), dense),
        ]:
            np.testing.assert_allclose(host(found), expected, rtol=1e-12, atol=1e-12)
        weights += 0.125
    assert "view" not in repr(a)
    assert host(a.indices).tolist() == host(built(place, edges).indices).tolist()


def test_a_batch(place, rng, edges):
    weights = place.array(random_values(rng, (len(ROWS[edges]), 2))).T
    a = built(place, edges).with_values(weights, order="source")
    expected = np.stack([dense_of(edges, each) for each in weights])
    np.testing.assert_allclose(host(a.T @ place.xp.eye(3)), expected.mT)
    np.testing.assert_allclose(host(a.values), expected[:, expected[0] != 0])
    np.testing.assert_allclose(host(a[1].with_values(weights[0], order="source").toarray()), expected[0])


@pytest.mark.parametrize("heads", [(), (2,)])
def test_a_copy_keeps_the_order(place, heads):
    owner, weights = built(place, slice(None)), place.xp.arange(8.0)
    for a in owner, owner.with_values(place.xp.ones((*heads, 8)), order="source"):
        for copy in a.copy(), a.astype("float32"), pickle.loads(pickle.dumps(a)), a.to("cpu").to(place.device):
            found = copy.with_values(weights, order="source")
            np.testing.assert_array_equal(host(found.toarray()), dense_of(slice(None), weights))


def test_mistakes_are_named(place):
    a, weights = built(place, slice(None)), place.xp.ones(8)
    a.with_values(weights, order="source")
    with refused(ValueError, "pass order='source'"):
        a.with_values(weights)
    with refused(ValueError, "entry that the matrix was built from"):
        a.with_values(weights[:7], order="source")
    with refused(ValueError, "order='edges' is unknown"):
        a.with_values(weights, order="edges")
    for result in a.T.copy(), pickle.loads(pickle.dumps(plait.softmax(a))):
        with refused(ValueError, "the result of an operation"):
            result.with_values(weights[:7], order="source")


@pytest.mark.gpu
@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(("shape", "count"), [((9, 700), 40), ((3, 200), 900), ((1, 10**6), 5000)])
def test_a_list_of_edges_on_the_gpu_takes_the_fast_way(cupy, rng, monkeypatch, has_data, shape, count):
    edges, weights = (
        rng.integers(0, shape, (count, 2)).T.copy(),
        random_values(rng, count) if has_data else np.ones(count),
    )
    arrays = *cupy.array(edges), cupy.array(weights) if has_data else None
    plait.matrix(cupy.eye(1))  # CuPy's arrays are then known
    with monkeypatch.context() as patch:
        patch.delattr("plait._matrix.matrix.ingest")
        a = plait.SparseMatrix.from_coo(*arrays, shape)
    expected = scipy.sparse.coo_array((weights, edges), shape).tocsr()
    assert (host(a.indptr).tolist(), host(a.indices).tolist()) == (expected.indptr.tolist(), expected.indices.tolist())
    for found in a, a.with_values(cupy.array(weights), order="source"):
        np.testing.assert_allclose(host(found.values), expected.data, atol=1e-12)
    for bad in -1, shape[0], 2**32:
        arrays[0][7] = bad
        with refused(ValueError, rf"rows\[7\] is {bad}"):
            plait.SparseMatrix.from_coo(*arrays, shape)
