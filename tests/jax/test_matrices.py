"""Matrices as pytrees and from JAX's own, their new values, and their memory."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import plait
from plait._runtime.devices import open_gpu
from tests.helpers import SMALL, SMALL_X, listed, refused

PRODUCT = [7, 6, 19]


def test_a_matrix_is_a_pytree_of_its_values(place):
    a, traces = place.matrix(SMALL), []
    assert [leaf.tolist() for leaf in jax.tree.leaves(a)] == [[1, 2, 3, 4, 5]]

    @jax.jit
    def step(a):
        traces.append(a)
        return jax.tree.map(jnp.subtract, a, jax.grad(lambda a: (a @ jnp.asarray(SMALL_X)).sum())(a))

    after = step(step(a))
    assert isinstance(after.values, jax.Array) and after.values.tolist() == [-1, -4, -1, 2, -1] and len(traces) == 1
    assert listed(after @ place.array(SMALL_X)) == [-13, -2, -1] and listed(after.T.toarray()[0]) == [-1, 0, 2]
    assert listed(pickle.loads(pickle.dumps(after)).values) == [-1, -4, -1, 2, -1]


def test_views_and_batches_are_pytrees(place):
    a, x = place.matrix(SMALL), jnp.asarray(SMALL_X)
    product = jax.jit(lambda a: a @ x)
    assert product(2 * a.triangle("lower").T).tolist() == [26, 12, 30]
    assert product(jax.tree.map(lambda v: v.astype("float32"), a.symmetric("upper"))).tolist() == [7, 6, 17]
    batch = jax.vmap(lambda scale: scale * a)(jnp.array([1.0, 2]))
    assert batch.shape == (2, 3, 3) and batch[1].values.tolist() == [2, 4, 6, 8, 10]
    assert jax.vmap(product)(batch).tolist() == product(batch).tolist() == [PRODUCT, [14, 12, 38]]
    assert batch.sum(-1).tolist() == [[3, 3, 9], [6, 6, 18]] and isinstance(batch.toarray(), jax.Array)


@pytest.mark.parametrize("order", ["canonical", "source"])
def test_a_batch_on_jaxs_array_does_all_that_another_does(place, order):
    a = plait.SparseMatrix.from_coo([1, 0, 1, 1], [1, 0, 0, 1], None, (2, 2), device=place.device)
    values, x = np.arange(1.0, 9).reshape(2, 4)[:, : 3 + (order == "source")], place.array(np.ones((2, 1)))

    def results(b):
        copies = b.copy(), b.astype("float32"), b.to("cpu"), b.T.copy(), b[::-1], pickle.loads(pickle.dumps(b))
        arrays = b @ x, plait.triangular_solve(b.triangle("lower"), x), b.sum(-2), b.values, b[1].toarray()
        return [listed(each) for each in (*arrays, *(each.toarray() for each in (*copies, plait.softmax(b))))]

    array = jnp.asarray(values)
    expected, b = results(a.with_values(place.array(values), order=order)), a.with_values(array, order=order)
    assert results(b) == results(jax.tree.map(jnp.copy, b)) == expected
    array.delete()
    assert results(b) == expected


def test_a_jacobian_in_a_matrix_is_a_batch(place):
    a = place.matrix(SMALL)
    found = jax.jacrev(lambda a: a @ jnp.asarray(SMALL_X))(a)
    assert found.values.tolist() == [[1, 3, 0, 0, 0], [0, 0, 2, 0, 0], [0, 0, 0, 1, 3]]
    assert jax.tree.map(lambda own, members: own + members.sum(0), a, found).values.tolist() == [2, 5, 5, 5, 8]
    assert jax.jit(lambda a: a[2])(a).toarray().tolist() == [4, 0, 5]


def test_a_matrix_keeps_its_source_through_a_function_that_a_result_has_traced(place):
    a, same = plait.SparseMatrix.from_coo([1, 0], [0, 1], None, (2, 2), device=place.device), jax.jit(lambda a: a)
    same(plait.softmax(a))
    assert same(a).with_values(jnp.array([1.0, 2]), order="source").values.tolist() == [2, 1]


def test_a_loop_carries_a_matrix(place):
    a = place.matrix(SMALL)
    after = jax.lax.fori_loop(0, 2, lambda _, b: plait.softmax(0 * b) + b.multiply(a), a)
    assert after.values.tolist() == [2, 9.5, 31, 66.5, 128]


def test_a_leaf_that_does_not_fit_is_refused(place):
    short = jax.tree.map(lambda values: values[1:], place.matrix(SMALL))
    for call in (lambda a: a @ jnp.ones(3), jax.jit(lambda a: a @ jnp.ones(3)), jax.jit(lambda a: a.sum())):
        with refused(ValueError, r"has shape \(4,\), but must have shape \(5,\)"):
            call(short)


def test_a_donated_matrix_keeps_its_own_values(place):
    a, double = place.matrix(SMALL), jax.jit(lambda a: jax.tree.map(lambda v: 2 * v, a), donate_argnums=0)
    assert double(a).values.tolist() == double(a).values.tolist() == [2, 4, 6, 8, 10]


def test_results_of_jaxs_arrays_are_jaxs_outside_jit_too(place):
    a, u = place.matrix(SMALL), jnp.ones((2, 3, 1))
    for result in (plait.sampled_multiply(a, u[0], u[0].T), plait.softmax(plait.sampled_multiply(a, u, u.mT))):
        assert all(isinstance(each, jax.Array) for each in (result.values, result.indices, result.sum(-1)))
    assert result[1].values.tolist() == [0.5, 0.5, 1, 0.5, 0.5]


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_jaxs_sparse_matrices_lose_their_padding(place, kind):
    data, columns = jnp.array([1.0, 2, 3, 4, 5, *[np.nan] * 3]), [0, 2, 1, 0, 2, 3, 3, 3]
    indices = [np.c_[[0, 0, 1, 2, 2, 3, 3, 3], columns]] if kind is sparse.BCOO else [columns, [0, 2, 3, 5]]
    source = kind((data, *map(jnp.asarray, indices)), shape=(3, 3))
    a = plait.matrix(source)
    assert (a.nnz, a.device, a.toarray().tolist()) == (5, place.device, SMALL.tolist())

    def total(data):
        own = jax.tree.map(lambda leaf: data if leaf is source.data else leaf, source)
        return (plait.matrix(own) @ jnp.asarray(SMALL_X)).sum()

    assert jax.jit(jax.grad(total))(source.data).tolist() == [1, 3, 2, 1, 3, 0, 0, 0]
    with refused(TypeError, "indices must be known as JAX traces"):
        jax.jit(plait.matrix)(source)


def test_other_layouts_of_bcoo(place):
    repeated = sparse.BCOO((jnp.array([1.0, 2, 4]), jnp.array([[1, 0], [0, 3], [1, 0]])), shape=(2, 3))
    assert plait.matrix(repeated).toarray().tolist() == [[0, 0, 0], [5, 0, 0]]
    by_rows = sparse.BCOO((jnp.array([[1.0, 2], [3, 4]]), jnp.array([[[2], [3]]])), shape=(2, 3))
    assert plait.matrix(by_rows).toarray().tolist() == [[0, 0, 1], [0, 0, 3]]
    narrow = sparse.BCOO((repeated.data, repeated.indices.astype("uint8")), shape=(256, 256))
    assert plait.matrix(narrow).values.tolist() == [2, 5]


def test_a_compiled_function_follows_new_values(place):
    a, x = place.matrix(SMALL), jnp.asarray(SMALL_X)

    def results(a, x):
        lower = a.triangle("lower")
        return a @ x, plait.triangular_solve(lower, lower @ x), plait.linalg.solve(a, a @ x), a.multiply(x).sum(1)

    closed, passed = jax.jit(lambda x: results(a, x)).lower(x).compile(), jax.jit(results)
    for scale in (1, 2, 3):
        a.set_values(scale * np.arange(1.0, 6))
        for found in (closed(x), passed(a, x)):
            assert np.allclose(found, [scale * np.array(PRODUCT), SMALL_X, SMALL_X, scale * np.array(PRODUCT)])
    a *= 2
    assert closed(x)[0].tolist() == [42, 36, 114]


def test_a_compiled_function_follows_an_array_of_with_values(place):
    b = place.matrix(SMALL).with_values(values := place.array(np.ones(5)))
    closed, passed, x = jax.jit(lambda x: b @ x), jax.jit(lambda b, x: b @ x), jnp.asarray(SMALL_X)
    reading = jax.jit(lambda x: b.diagonal() * x)
    assert closed(x).tolist() == passed(b, x).tolist() == [4, 2, 4] and reading(x).tolist() == [1, 2, 3]
    values *= 2
    assert closed(x).tolist() == passed(b, x).tolist() == [8, 4, 8]
    with pytest.raises(Exception, match="got new values"):
        reading(x).block_until_ready()


def test_values_cannot_change_while_a_function_is_traced(place):
    def function(x):
        b = place.matrix(SMALL)
        b *= 2
        y = b @ x
        with refused(ValueError, "cannot get new values while JAX traces"):
            b *= 2
        return y

    assert jax.jit(function)(SMALL_X).tolist() == [14, 12, 38]


def test_a_callback_may_set_values(place):
    a, x = place.matrix(SMALL), jnp.asarray(SMALL_X)
    product, later = jax.jit(lambda x: a @ x), jax.jit(lambda x: x + 0)
    assert product(x).tolist() == PRODUCT

    def change(y):
        a.set_values(np.ones(5))
        return np.asarray(y)

    assert product(jax.jit(lambda x: jax.pure_callback(change, x, x))(later(x)).block_until_ready()).tolist() == [
        4,
        2,
        4,
    ]


def test_a_call_that_is_queued_sees_the_old_values(place):
    a, product = place.matrix(SMALL), jax.jit(lambda x: a @ x)
    slow = jax.jit(lambda x, m: jax.lax.fori_loop(0, 300, lambda _, m: jnp.sin(m), m).sum() * 0 + x)
    x, large = jnp.asarray(SMALL_X), jnp.ones(20_000)
    product(slow(x, large)).block_until_ready()
    queued = product(slow(x, large))
    a.set_values(np.zeros(5))
    assert queued.tolist() == PRODUCT


READS = {
    "values": lambda a, x: a.with_values(a.values * x[0]).sum(),
    "a method": lambda a, x: x / a.diagonal(),
    "a sum": lambda a, x: (a + a.T) @ x,
    "a preconditioner": lambda a, x: x * (plait.linalg.jacobi(a) @ SMALL_X),
    "an operator": lambda a, x: x * jnp.asarray(plait.linalg.gmres(plait.as_linear_operator(a), SMALL_X)[0]),
    "a generator": lambda a, x: plait.vstack(each for each in (a, a)) @ x,
    "a leaf": lambda a, x: jax.tree.leaves(a)[0][:3] * x,
    "a plan": lambda a, x: x + plait.plan(plait.multiply, a, SMALL_X, tune=False)(SMALL_X),
}


@pytest.mark.parametrize("name", READS)
def test_values_that_were_read_while_tracing_never_go_stale(place, name):
    a, x = place.matrix(SMALL), jnp.asarray(SMALL_X)

    def loss(x):
        return jax.lax.scan(lambda total, _: (total + READS[name](a, x).sum(), None), 0.0, length=2)[0]

    functions = jax.jit(loss), jax.jit(jax.grad(jax.jit(loss)))
    assert all(np.isfinite(each(x)).all() for each in functions)
    a.set_values(np.ones(5))
    for each in functions:
        with pytest.raises(Exception, match=r"got new values.*Pass the matrix as an argument"):
            each(x).block_until_ready()


@pytest.mark.parametrize("use", [lambda b, x: b @ x, lambda b, x: b.diagonal() * x], ids=["a step", "a constant"])
def test_a_scale_that_was_traced_cannot_change(place, use):
    for b in (2 * place.matrix(SMALL), place.matrix(SMALL).with_values(jnp.ones(5))):
        (function := jax.jit(partial(use, b)))(jnp.ones(3))
        with refused(ValueError, "could not follow"):
            b *= 2
        del function


def test_a_pullback_needs_the_old_values(place):
    a, x = place.matrix(SMALL), jnp.asarray(SMALL_X)

    def square(x):
        return (a @ x) ** 2

    def loop(x):
        return jax.lax.scan(lambda y, _: (square(y), None), x, length=1)[0]

    functions = square, jax.jit(square), loop, jax.checkpoint(square)
    derivatives = [transform(each, x)[1] for each in functions[:3] for transform in (jax.vjp, jax.linearize)]
    assert [np.sum(each(x)) for each in derivatives] == [1140, 892] * 3
    a.set_values(np.ones(5))
    for each in derivatives:
        with pytest.raises(Exception, match=r"got new values between jax\.vjp|deleted"):
            each(x)
    assert [np.sum(jax.vjp(each, x)[1](x)) for each in functions] == [72] * 4


@pytest.mark.parametrize("is_compiled", [True, False])
def test_what_a_function_holds_is_freed_with_it(place, is_compiled):
    def run():
        a = place.matrix(SMALL)

        def loss(values, x):
            def step(y, _):
                return plait.linalg.solve(a.with_values(values), a @ y), None

            return (jax.lax.scan(step, x, length=2) if is_compiled else step(x, None))[0][0]

        gradient = (jax.jit if is_compiled else lambda function: function)(jax.grad(loss))
        assert np.isfinite(gradient(jnp.arange(1.0, 6), jnp.ones(3))).all()
        return weakref.ref(a._view.storage), weakref.ref(a._view.storage.pattern)

    held = run()
    for _ in range(3):  # JAX lets go of a finished run's objects at a collection
        gc.collect()
        if place.device != "cpu":  # and plait of a GPU's memory at its next call
            open_gpu().release_pending(wait=True)
    assert [each() for each in held] == [None, None]


def test_a_function_may_be_dropped_before_it_has_run(place):
    slow = jax.jit(lambda m: jax.lax.fori_loop(0, 300, lambda _, m: jnp.sin(m), m).sum() * 0 + SMALL_X)
    compiled = jax.jit(place.matrix(SMALL).matvec).lower(slow(jnp.ones(20_000))).compile()
    queued = compiled(slow(jnp.ones(20_000)))
    del compiled
    gc.collect()
    assert queued.tolist() == PRODUCT


def test_threads_share_a_compiled_function(place):
    a, b = place.matrix(SMALL), np.float64(PRODUCT)
    values = [jnp.arange(1.0, 6) * scale for scale in range(1, 41)]
    compiled = jax.jit(lambda own: a.with_values(own) @ plait.linalg.solve(a, b)).lower(values[0]).compile()
    with ThreadPoolExecutor(4) as pool:
        assert np.allclose([*pool.map(compiled, values)], np.outer(range(1, 41), PRODUCT))
