"""Leading axes, reductions, sampled sums and the softmax, against dense references."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import plait
from plait._runtime.devices import open_gpu
from tests.helpers import (
    TRIANGLES,
    VIEWS,
    both_ways,
    capturing,
    host,
    random_sparse,
    random_values,
    refused,
    solvable,
    with_row_lengths,
)

REDUCTIONS = "sum", "mean", "max", "min"
# Around the lengths at which a GPU cuts a row into pieces.
SKEWED = [0, 3, 128, 129, 0, 0, 1, 700, 127, 256, 257, 2, 0]


def dense_of(source, values):
    """The batch with those values on the pattern of `source`."""
    dense = np.zeros(values.shape[:-1] + source.shape, values.dtype)
    dense[(..., *source.tocoo().coords)] = values
    return dense


def batch_of(target, rng, source, leading, dtype="float64"):
    values = random_values(rng, (*leading, source.nnz), dtype)
    return target.matrix(source).with_values(target.array(values)), dense_of(source, values)


def reduced(reduce, dense, x):
    stored, terms = (dense != 0)[..., None], dense[..., None] * x[..., None, :, :]
    if reduce in ("sum", "mean"):
        return terms.sum(-2) / (np.maximum(stored.sum(-2), 1) if reduce == "mean" else 1)
    sign = 1 if reduce == "max" else -1
    return np.where(stored.any(-2), sign * np.where(stored, sign * terms, -np.inf).max(-2), 0)


def assert_close(found, expected, tolerance=1e-11):
    found = host(found.toarray() if isinstance(found, plait.SparseMatrix) else found)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.astype(expected.dtype), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("of_a", "of_x"), [((3,), (3,)), ((3,), ()), ((), (2, 3)), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 1)), ((0,), (1,))]
)
def test_leading_axes_broadcast_as_in_matmul(target, rng, of_a, of_x):
    a, dense = batch_of(target, rng, random_sparse(rng, (7, 5)), of_a)
    x, left, vector = (random_values(rng, shape) for shape in [(*of_x, 5, 4), (*of_x, 2, 7), 5])
    assert (a.shape, a.ndim, a.T.shape) == (dense.shape, dense.ndim, (*of_a, 5, 7))
    assert_close(target.multiply(a, target.array(x)), dense @ x)
    assert_close(target.multiply(target.array(left), a), left @ dense)
    assert_close(a @ target.array(vector), dense @ vector)
    assert_close(target.array(vector) @ a.T, vector @ dense.swapaxes(-1, -2))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("heads", "width"), [((), 1), ((3,), 6), ((2,), 20)])
def test_reductions_on_skewed_rows(target, rng, reduce, heads, width):
    a, dense = batch_of(target, rng, with_row_lengths(rng, SKEWED, 701), heads)
    x, y = random_values(rng, (*heads, 701, width)), random_values(rng, (*heads, len(SKEWED), width))
    assert_close(target.multiply(a, target.array(x), reduce=reduce), reduced(reduce, dense, x))
    found = target.multiply(-2 * a.T, target.array(y), reduce=reduce)
    assert_close(found, reduced(reduce, -2 * dense.swapaxes(-1, -2), y))


def test_a_very_long_row_has_joined_pieces(target, rng):
    source = with_row_lengths(rng, [5, 70_000, 0], 70_000)
    a, x = target.matrix(source), random_values(rng, (70_000, 1))
    assert_close(target.multiply(a, target.array(x), reduce="mean"), reduced("mean", source.toarray(), x))
    assert_close(target.run(False, plait.softmax, a).values[5:], scipy.special.softmax(source.data[5:]))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float16"])
def test_heads_are_read_and_written_where_they_lie(target, rng, dtype):
    source, tolerance = random_sparse(rng, (9, 8)), 4e-3 if dtype == "float16" else 1e-5
    values, x = random_values(rng, (source.nnz, 3), dtype), random_values(rng, (8, 3, 8), dtype)
    a = target.matrix(source).with_values(target.array(values).T)
    found = target.multiply(a, target.array(x).transpose(1, 0, 2))
    assert found.dtype == dtype
    assert found.transpose(1, 0, 2).flags.c_contiguous
    assert_close(found, dense_of(source, values.T).astype(complex) @ x.transpose(1, 0, 2), tolerance)


def test_any_strides(target, rng):
    a, dense = batch_of(target, rng, random_sparse(rng, (6, 5)), (2,))
    whole = random_values(rng, (4, 11, 10))
    for cut in np.s_[::2, :5, :4], np.s_[:2, 1:6, 1:5], np.s_[::-2, :-6:-1, ::3], np.s_[:1, 1::2, 2:8]:
        assert_close(target.multiply(a, target.array(whole)[cut]), dense @ whole[cut])
    assert_close(target.multiply(a, target.array(whole)[:2, :4, :5].swapaxes(1, 2)), dense @ whole[:2, :4, :5].mT)


def test_halves_are_summed_in_float32(target):
    a = target.matrix(scipy.sparse.csr_array(np.ones((1, 3000))), dtype="float16")
    ones = target.xp.ones((2, 3000, 1), "float16")
    assert host(target.multiply(a, ones)).ravel().tolist() == [3000] * 2
    assert host(target.multiply(a, 60_000 * ones, reduce="mean")).ravel().tolist() == [60_000] * 2
    assert set(host(target.run(False, plait.softmax, a).values)) == {np.float16(1 / 3000)}


@pytest.mark.parametrize("name", [*VIEWS, *TRIANGLES])
def test_views_of_a_batch(place, rng, name):
    view, of_dense = {**VIEWS, **TRIANGLES}[name]
    a, dense = batch_of(place, rng, solvable(rng, 6, density=0.4), (2,), "complex128")
    expected, x = np.stack([*map(of_dense, dense)]), random_values(rng, (2, 6, 3))
    assert_close(view(a) @ place.array(x), expected @ x)
    assert_close(view(a).copy(), expected)
    assert_close(view(a)[1], expected[1])
    if name in TRIANGLES:
        assert_close(plait.triangular_solve(view(a), place.array(x)), np.linalg.solve(expected, x), 1e-8)


@both_ways
def test_out_and_scalars(target, rng, planned):
    a, dense = batch_of(target, rng, with_row_lengths(rng, [2, 300, 0], 301), (2,))
    x, old = random_values(rng, (301, 3)), random_values(rng, (3, 3, 2))
    out = target.array(old).T
    assert target.call(planned, a, target.array(x), out=out, alpha=2, beta=-1, reduce="max") is out
    assert_close(out, 2 * reduced("max", dense, x) - old.T)


def test_out_may_be_the_operand(target, rng):
    a, dense = batch_of(target, rng, random_sparse(rng, (5, 5)), (2,))
    x = target.array(given := random_values(rng, (2, 5, 3)))
    assert_close(target.multiply(a, x, out=x, beta=1), dense @ given + given)


def test_a_nan_is_the_maximum_and_unstored_entries_touch_nothing(target):
    a = target.matrix(np.array([[1.0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]))
    x = target.array([np.nan, -5, -7, -np.inf])
    np.testing.assert_array_equal(host(target.multiply(a, x, reduce="max")), [np.nan, -5, -np.inf, 0])
    np.testing.assert_array_equal(host(target.multiply(a, x, reduce="min")), [np.nan, -7, -np.inf, 0])


@both_ways
@pytest.mark.parametrize(
    ("of_u", "of_v", "depth"), [((3,), (3,), 8), ((2, 1), (3,), 3), ((), (35,), 1), ((2,), (), 70)]
)
def test_sampled_operations(target, rng, planned, of_u, of_v, depth):
    source = with_row_lengths(rng, [0, 2, 270, 0, 5], 280)
    a, stored = target.matrix(source), source.toarray() != 0
    u, v = random_values(rng, (*of_u, 5, depth)), random_values(rng, (*of_v, 280, depth))
    found = target.run(planned, plait.sampled_multiply, a, target.array(u), target.array(v).swapaxes(-1, -2), alpha=2)
    assert_close(found.values, (2 * u @ v.mT)[..., stored])
    found = target.run(planned, plait.sampled_add, a.T, target.array(v)[..., 0], target.array(u)[..., 0])
    assert found.shape[-2:] == (280, 5)
    assert_close(found.values, (v[..., :1] + u[..., :1].mT)[..., stored.T])


def test_a_sampled_batch_can_be_an_out(target, rng):
    source = random_sparse(rng, (4, 5))
    a, u, v = target.matrix(source, copy=False), random_values(rng, (2, 4, 3)), random_values(rng, (3, 5))
    operands = a, target.array(u), target.array(v)
    out = target.run(False, plait.sampled_multiply, *operands)
    assert target.run(False, plait.sampled_multiply, *operands, out=out, beta=2) is out
    assert_close(out, 3 * (u @ v) * (source.toarray() != 0))
    with refused(TypeError, "earlier call"):
        plait.sampled_multiply(*operands, out=a.with_values(out.values))


@both_ways
@pytest.mark.parametrize("heads", [(), (3,), (2, 17)])
def test_softmax(target, rng, planned, heads):
    a, dense = batch_of(target, rng, with_row_lengths(rng, SKEWED, 701), heads)
    for view, scores in (a * 900, dense * 900), (a.T, dense.mT):
        with np.errstate(invalid="ignore"):
            expected = scipy.special.softmax(np.where(scores != 0, scores, -np.inf), axis=-1)
        assert_close(target.run(planned, plait.softmax, view).values, expected[scores != 0].reshape(*heads, -1))


def test_a_softmax_in_place_is_followed(place):
    a = place.matrix([[1.0, 1], [0, 5]])
    plan = plait.plan(plait.multiply, a.T, x := place.array([2.0, 3]))
    assert plait.softmax(a, out=a) is a
    assert host(plan(x)).tolist() == [1, 4]


def test_softmax_of_infinities(target):
    values = np.full((3, 600), -np.inf)
    values[0, 500:502], values[2, 0] = 7, np.nan
    a = target.matrix(np.ones((3, 600))).with_values(target.array(values.ravel()))
    found = host(target.run(False, plait.softmax, a).values).reshape(3, 600)
    np.testing.assert_array_equal(found[0], (values[0] == 7) / 2)
    assert np.isnan(found[1:]).all()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_no_entries(place, shape):
    a = place.matrix(scipy.sparse.csr_array(shape)).with_values(place.xp.zeros((2, 0)))
    x, u = place.xp.ones((2, shape[1], 4)), place.xp.ones((2, shape[0], 4))
    for reduce in REDUCTIONS:
        assert_close(plait.multiply(a, x, reduce=reduce), np.zeros(u.shape))
    sampled = plait.sampled_multiply(a, u, x.swapaxes(1, 2)), plait.sampled_add(a, u[..., 0], x[..., 0])
    assert [each.values.shape for each in (*sampled, plait.softmax(a), a.T.copy())] == [(2, 0)] * 4


@both_ways
@pytest.mark.parametrize(("of_a", "of_b"), [((3,), (3, 6, 2)), ((2, 1), (3, 6, 1)), ((), (2, 3, 6, 2)), ((3,), (6,))])
def test_solves(target, rng, planned, of_a, of_b):
    a, dense = batch_of(target, rng, solvable(rng, 6, density=0.4), of_a)
    b = random_values(rng, of_b)
    found = target.run(planned, plait.triangular_solve, a.triangle("upper").T, target.array(b), alpha=2)
    assert_close(found, np.linalg.solve(np.triu(dense).mT, 2 * b), 1e-9)


@both_ways
def test_a_singular_member_is_named(place, planned):
    values = place.array([[1.0, 2, 3], [1, 2, 0]])
    triangles = place.matrix(np.eye(3)).with_values(values).triangle("lower")
    with refused(ValueError, "row 2, counted from 0, is zero in the batch's matrix 1"):
        place.run(planned, plait.triangular_solve, triangles, place.xp.ones(3))


@both_ways
def test_a_solve_takes_any_alpha_and_a_wider_out(place, planned):
    triangles = place.matrix(np.eye(2)).with_values(place.array([[1, 2], [4, 8]], "float32")).triangle("upper")
    b, out = place.xp.ones(2, "float32"), place.xp.zeros((2, 2), "complex128")
    place.run(planned, plait.triangular_solve, triangles, b, alpha=place.array([8j]), out=out)
    assert host(out).tolist() == [[8j, 4j], [2j, 1j]]
    assert place.run(planned, plait.triangular_solve, triangles[:0], b).shape == (0, 2)


def test_a_call_leaves_nothing_for_the_garbage_collector(place):
    values, x = place.xp.ones((2, 3)), place.xp.ones((3, 1))
    a, alive = place.matrix(np.eye(3)).with_values(values), weakref.ref(values)
    gc.disable()
    try:
        results = a.T.copy(), a @ x, plait.softmax(a.T), plait.triangular_solve(a.triangle("lower"), x)
        del a, values
        if place.xp is not np:
            open_gpu().release_pending(wait=True)  # queued work holds its operands
        assert alive() is None
        assert len(results) == 4
    finally:
        gc.enable()


def test_calls_and_plans_follow_the_array(place, rng):
    source = solvable(rng, 5, density=0.4)
    values, x = place.array(given := random_values(rng, (2, source.nnz))), random_values(rng, (5, 2))
    a, dense = place.matrix(source).with_values(values), dense_of(source, given)
    product, solve = plait.plan(plait.multiply, a.T, x), plait.plan(plait.triangular_solve, a.triangle("lower"), x)
    for _ in range(2):
        assert_close(product(x), dense.mT @ x)
        assert_close(solve(x), np.linalg.solve(np.tril(dense), x), 1e-9)
        assert_close(a[1] @ x, dense[1] @ x)
        values *= 2
        dense *= 2
    assert "leading axes are (2,)" in product.explain()
    assert "Chosen" in solve.explain()


@pytest.mark.gpu
def test_a_plan_can_be_captured(cupy, rng):
    source = with_row_lengths(rng, [300, 2], 300)
    values, x = cupy.array(random_values(rng, (2, source.nnz))), cupy.array(random_values(rng, (300, 2)))
    a, out = plait.matrix(source, device="cuda").with_values(values), cupy.empty((2, 2, 2))
    with plait.plan(plait.multiply, a, x) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=out)
            with refused(ValueError, "cannot be captured"):
                plan(x)
        values *= 3
        graphs[0].launch()
        cupy.cuda.Device().synchronize()
        assert_close(out, dense_of(source, host(values)) @ host(x))


@pytest.mark.gpu
def test_operands_and_matrices_on_the_host_go_to_the_gpu(cupy, rng):
    source = random_sparse(rng, (4, 5))
    values, x = random_values(rng, (2, source.nnz)), random_values(rng, (2, 5, 3))
    a, expected = plait.matrix(source).with_values(values), dense_of(source, values) @ x
    assert_close(plait.multiply(a, cupy.array(x), device="cuda"), expected)
    found = a.to("cuda") @ x
    assert isinstance(found, np.ndarray)
    assert_close(found, expected)


@pytest.mark.gpu
def test_results_may_be_dropped_on_any_stream(cupy, rng):
    source = with_row_lengths(rng, [300, 2], 300)
    a, stream = plait.matrix(source, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    with stream:
        u, v = cupy.zeros((2, 2)), cupy.zeros((2, 300))
        found = plait.softmax(plait.sampled_add(a, u, v)).T @ cupy.ones((2, 2, 1))
    del a
    cupy.zeros(source.nnz, "int32")
    stream.synchronize()
    assert_close(found.sum(1), np.full((2, 1), 2.0))


@pytest.mark.gpu
def test_a_result_is_in_order_on_every_stream(cupy):
    a, stream = plait.matrix(np.eye(3), device="cuda"), cupy.cuda.Stream(non_blocking=True)
    u, x = cupy.ones((2, 3, 1)), cupy.ones((3, 1))
    cupy.cuda.Device().synchronize()
    batch = plait.sampled_multiply(a, u, x.T, stream=stream)
    found = [batch @ x, batch[1] @ x]
    with stream:
        found.append(batch @ x)
    plait.sampled_multiply(a, u, x.T, out=batch, alpha=2)
    with stream:
        found.append(batch @ x)
    del batch
    cupy.zeros((2, 3))
    stream.synchronize()
    assert [set(host(each).ravel()) for each in found] == [{1}, {1}, {1}, {2}]


def test_methods_of_a_batch(place, rng):
    a, dense = batch_of(place, rng, source := random_sparse(rng, (4, 5)), (2, 3))
    assert repr(a) == f"<plait.SparseMatrix: 2 x 3 x 4 x 5, {source.nnz} entries, float64, on {place.device}>"
    assert (a.nnz, host(a.indices).tolist()) == (source.nnz, source.indices.tolist())
    for found, expected in [
        (a[1, ::2], dense[1, ::2]),
        (a[None][0, 1, -1].mT, dense[1, -1].T),
        (a.sum(-1), dense.sum(-1)),
        (a.T.sum(3), dense.sum(2)),
        (a[:0].sum(-2), dense[:0].sum(-2)),
        (plait.transpose(a, (0, 1, 3, 2)), dense.mT),
        (pickle.loads(pickle.dumps(a[:0])).values, np.ones((0, 3, source.nnz))),
        (a.astype("complex128"), dense + 0j),
        (a.to("cpu"), dense),
        (copy.deepcopy(a), dense),
        (pickle.loads(pickle.dumps(a.T)), dense.mT),
    ]:
        assert_close(found, expected)
    assert [each.shape for each in a] == [(3, 4, 5)] * 2


ONE_MATRIX_ONLY = {
    "add": lambda a: a + a,
    "product": lambda a: a @ a,
    "einsum": lambda a: plait.einsum("hij,j->hi", a, np.ones(3)),
    "solve": lambda a: plait.linalg.solve(a, np.ones(3)),
    "cg": lambda a: plait.linalg.cg(a, np.ones(3)),
    "norm": lambda a: plait.linalg.norm(a),
    "jacobi": lambda a: plait.linalg.jacobi(a),
    "operator": plait.as_linear_operator,
    "stack": lambda a: plait.vstack([a, a]),
    "kron": lambda a: plait.kron(a, a),
    "tril": plait.tril,
    "scipy": lambda a: a.to_scipy(),
    "set_values": lambda a: a.set_values(a.values),
    "max": lambda a: a.max(1),
    "diagonal": lambda a: a.diagonal(),
    "abs": abs,
    "multiply": lambda a: a.multiply(np.ones(3)),
    "dense sum": lambda a: a + np.ones((3, 3)),
    "with_diagonal": lambda a: a.with_diagonal(1),
    "with_identity_rows": lambda a: a.with_identity_rows([0]),
}


@pytest.mark.parametrize("call", ONE_MATRIX_ONLY.values(), ids=ONE_MATRIX_ONLY)
def test_what_takes_one_matrix_refuses_a_batch(call):
    with refused(TypeError, r"a batch of shape \(2, 3, 3\)"):
        call(plait.eye(3).with_values(np.ones((2, 3))))


def test_mistakes_are_named():
    a = plait.matrix(np.ones((2, 3)))
    batch, ones = a.with_values(np.ones((4, 6))), np.ones
    for kind, message, call in [
        (ValueError, "the entries are the last axis", lambda: a.with_values(ones((6, 4)))),
        (ValueError, r"\(4,\) of A and \(5,\) of x", lambda: batch @ ones((5, 3, 1))),
        (ValueError, "last but one dimension must be 3", lambda: batch @ ones((3, 4, 2))),
        (ValueError, "pass u.T and v.T", lambda: plait.sampled_add(a, ones((2, 4)), ones((3, 4)))),
        (ValueError, "pass V.mT", lambda: plait.sampled_multiply(a, ones((4, 2, 5)), ones((4, 3, 5)))),
        (ValueError, "choose from sum, mean, max, min", lambda: plait.multiply(a, ones(3), reduce="amax")),
        (ValueError, "pass A.T and x.T", lambda: plait.multiply(ones(2), a, reduce="max")),
        (TypeError, "takes real numbers", lambda: plait.multiply(1j * a, ones(3), reduce="min")),
        (TypeError, "takes real numbers", lambda: plait.softmax(1j * a)),
        (TypeError, "takes real numbers", lambda: plait.multiply(a, ones(3), reduce="max", alpha=1j)),
        (ValueError, "only its last two axes", lambda: plait.transpose(batch)),
        (ValueError, "For a batch, pass None", lambda: plait.SparseMatrix.from_coo([0], [0], ones((2, 1)), (1, 1))),
        (TypeError, "has no alpha", lambda: plait.plan(plait.softmax, a)(alpha=2)),
        (IndexError, "only the leading axes", lambda: batch[0, 1]),
        (IndexError, r"leading axes \(4,\)", lambda: batch[4]),
    ]:
        with refused(kind, message):
            call()
