"""Each operation under JAX's transforms, against the same function of a dense array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import plait
from plait import linalg
from tests.jax.helpers import COLUMNS, MASK, ROWS, assert_close, dense_of, matrix_on, random, values_for

N = len(MASK)
UNOPTIMIZED = {"compiler_options": {"xla_backend_optimization_level": 0}}  # which compiles faster


class Case(NamedTuple):
    own: Any  # of a matrix and dense operands
    dense: Any  # of its dense array and the same operands
    shapes: tuple = ()
    dtype: str = "complex128"
    batch: tuple = ()


def stored(dense):
    return dense[..., ROWS, COLUMNS]


def softmax(dense):
    return jax.nn.softmax(jnp.where(MASK, dense, -jnp.inf), -1)


def extreme(reduce, start):
    return lambda d, x: reduce(jnp.where(MASK[..., None], d[..., None] * x, start), -2)


def hermitian(d):
    return jnp.triu(d, 1) + jnp.triu(d, 1).conj().T + jnp.diag(jnp.diag(d).real)


def attention(a, u, v, x):
    scores = plait.sampled_add(a, u, v)
    return plait.softmax(scores.with_values(jax.nn.leaky_relu(scores.values) * a.values)) @ x


def solve(a, b, **options):
    return linalg.solve(a, b, rtol=1e-13, **options)


def same(function, *shapes):
    return Case(function, function, shapes)


VECTOR, BLOCK = (N,), (N, 3)
CASES = {
    "A @ x": same(lambda a, x: a @ x, VECTOR),
    "A.H @ X, scaled": Case(
        lambda a, x: plait.multiply(2j * a.H, x, alpha=x[0, 0]), lambda d, x: 2j * x[0, 0] * d.conj().T @ x, (BLOCK,)
    ),
    "X @ A": same(lambda a, x: x @ a, (3, N)),
    "hermitian": Case(lambda a, x: a.hermitian("upper") @ x, lambda d, x: hermitian(d) @ x, (VECTOR,)),
    "a batch": Case(lambda a, x: a @ x, lambda d, x: d @ x, (VECTOR,), batch=(2,)),
    "mean": Case(
        lambda a, x: plait.multiply(a, x, reduce="mean"), lambda d, x: d @ x / MASK.sum(1)[:, None], (BLOCK,), "float64"
    ),
    "max": Case(lambda a, x: plait.multiply(a, x, reduce="max"), extreme(jnp.max, -jnp.inf), (BLOCK,), "float64"),
    "sampled": Case(
        lambda a, u, v: plait.sampled_multiply(a, u, v).values, lambda d, u, v: stored(u @ v), (BLOCK, (3, N))
    ),
    "attention": Case(
        attention,
        lambda d, u, v, x: softmax(jax.nn.leaky_relu(u[..., None] + v[..., None, :]) * d) @ x,
        ((2, N), (2, N), (2, N, 3)),
        "float64",
    ),
    "softmax of a view": Case(
        lambda a: plait.softmax(-a.T).toarray(),
        lambda d: jax.nn.softmax(jnp.where(MASK.T, -d.T, -jnp.inf), -1),
        (),
        "float64",
    ),
    "triangular_solve": Case(
        lambda a, b: (
            plait.triangular_solve(a.triangle("upper").T, b)
            + plait.triangular_solve(a.triangle("lower", unit_diagonal=True), b)
        ),
        lambda d, b: jnp.linalg.solve(jnp.triu(d).T, b) + jnp.linalg.solve(jnp.tril(d, -1) + jnp.eye(N), b),
        (VECTOR,),
    ),
    "solve": Case(solve, jnp.linalg.solve, (VECTOR,)),
    "solve from a guess": Case(
        lambda a, b: solve(a.T, b, x0=b / 8), lambda d, b: jnp.linalg.solve(d.T, b), ((N, 2),), "float64"
    ),
    "A + B": Case(lambda a, x: (a - 2 * a.T) @ x, lambda d, x: (d - 2 * d.T) @ x, (VECTOR,), "float64"),
    "A @ B": Case(lambda a, x: a @ a.T @ x, lambda d, x: d @ d.T @ x, (VECTOR,), "float64"),
    "dense einsum": Case(
        lambda a, t, u: plait.einsum("iij,jk,kl,lm->mi", t, u, u, u),
        lambda d, t, u: jnp.einsum("iij,jk,kl,lm->mi", t, u, u, u),
        ((2, 2, 3), (3, 3)),
    ),
    "sparse einsum": Case(
        lambda a, u: plait.einsum("ij,ik,jk->ij", a, u, u).values,
        lambda d, u: stored(d * (u @ u.T)),
        (BLOCK,),
        "float64",
    ),
}


def everything(function, arguments, rng):
    """Gives the result, both first derivatives and a second, and vmap over all arguments and over the last."""
    tangents = [random(rng, each.shape, each.dtype) for each in arguments]
    result, forward = jax.jvp(function, arguments, tangents)

    def loss(*own):
        return (abs(function(*own)) ** 2).sum()

    gradient, second = jax.jvp(jax.grad(loss, range(len(arguments))), arguments, tangents)
    stacked = [jnp.stack([each, 1.25 * each], -1) for each in arguments]
    last = jax.vmap(lambda own: function(*arguments[:-1], own), -1)(stacked[-1])
    return result, forward, gradient, second, jax.vmap(function, -1)(*stacked), last


def arguments_for(case, rng):
    return [values_for(rng, case.dtype, case.batch), *(random(rng, shape, case.dtype) for shape in case.shapes)]


@pytest.mark.parametrize("name", CASES)
def test_under_jit(place, rng, name):
    case, pattern = CASES[name], matrix_on(place, values_for(rng))
    arguments = arguments_for(case, rng)

    def results(function):
        whole = jax.jit(lambda *own: everything(function, list(own), np.random.default_rng(1)), **UNOPTIMIZED)
        return whole(*arguments)

    found = results(lambda values, *rest: case.own(pattern.with_values(values), *rest))
    assert_close(found, results(lambda values, *rest: case.dense(dense_of(values), *rest)))


@pytest.mark.parametrize("name", ["A @ x", "X @ A", "max", "triangular_solve", "solve"])
def test_a_matrix_that_is_closed_over(place, rng, name):
    values, x = arguments_for(case := CASES[name], rng)
    a, dense = matrix_on(place, values), np.asarray(dense_of(values))

    def results(function):
        return jax.jit(lambda own: everything(function, [own], np.random.default_rng(1)), **UNOPTIMIZED)(x)

    assert_close(results(lambda x: case.own(a, x)), results(lambda x: case.dense(dense, x)))


@pytest.mark.parametrize("home", ["cpu", None], ids=["made on the host", "made here"])
def test_with_and_without_jit(place, rng, home):
    """A matrix goes to the device where JAX runs the function."""
    values, b = values_for(rng), random(rng, N)
    a = matrix_on(place, values).to(home or place.device)

    def loss(values, b):
        own = a.with_values(values)
        return solve(own, a @ b) @ (plait.softmax(own).symmetric("lower") @ b)

    def dense_loss(own, b):
        weights = softmax(dense_of(own))
        return jnp.linalg.solve(dense_of(own), dense_of(values) @ b) @ (jnp.tril(weights) + jnp.tril(weights, -1).T) @ b

    expected = jax.jit(jax.value_and_grad(dense_loss, (0, 1)), **UNOPTIMIZED)(values, b)
    assert_close((gradient := jax.value_and_grad(loss, (0, 1)))(values, b), expected)
    assert_close(jax.jit(gradient, **UNOPTIMIZED)(values, b), expected)


def test_loops(place, rng):
    values, x = values_for(rng) / 8, random(rng, N)
    pattern = matrix_on(place, values)

    def run(matrix_of, values):
        def step(x, scale):
            return jax.lax.cond(scale > 1, jax.checkpoint(lambda: matrix_of(scale * values) @ x), lambda: x), x.sum()

        last, sums = jax.lax.scan(step, x, jnp.array([2.0, 0.5, 3]))
        return last @ last + sums.sum()

    def grow(a):
        return jax.lax.while_loop(lambda y: y @ y < 1e6, lambda y: a @ y + y, x)

    def results(matrix_of):
        gradient = jax.grad(lambda own: run(matrix_of, own))(values)
        return gradient, jax.jvp(lambda own: grow(matrix_of(own)), [values], [values])

    assert_close(*(jax.jit(results, static_argnums=0, **UNOPTIMIZED)(each) for each in (pattern.with_values, dense_of)))


@pytest.mark.parametrize("columns", [(), (8,)])
def test_a_long_loop_moves_on_to_a_plan(place, rng, columns):
    source = scipy.sparse.random_array((3000, 3000), density=0.002, rng=rng, format="csr") / 20
    a, x = plait.matrix(source, device=place.device), random(rng, (3000, *columns))
    steps = 1 if place.device == "cpu" else 1500
    expected = x
    for _ in range(steps):
        expected = source @ expected + source.T @ expected + x

    def loop(a):
        return jax.lax.fori_loop(0, steps, lambda _, y: a @ y + (y.T @ a).T + x, x)

    assert_close([jax.jit(lambda: loop(a))(), jax.jit(loop)(a)], [expected] * 2)


def test_jaxs_own_solver_takes_the_product(place, rng):
    values, b = values_for(rng), random(rng, N)
    a, dense = matrix_on(place, values).symmetric("upper"), np.triu(dense_of(values))
    gradient = jax.jit(jax.grad(lambda b: jax.scipy.sparse.linalg.cg(a.matvec, b, tol=1e-13)[0].sum()))(b)
    assert_close(gradient, np.linalg.solve(dense + np.triu(dense, 1).T, np.ones(N)))


METHODS = {
    "indexing": (lambda a, x: a[np.array([2, 0]), 1:].toarray(), lambda d, x: d[np.array([2, 0]), 1:]),
    "sums": (lambda a, x: a.sum(1) + a.T.mean(1) + a.sum(), lambda d, x: d.sum(1) + d.mean(0) + d.sum()),
    "extremes": (lambda a, x: a.max(0) + a.min(), lambda d, x: d.max(0) + d.min()),
    "diagonals": (lambda a, x: (a + plait.diags(x)).diagonal(), lambda d, x: jnp.diag(d) + x),
    "scalars": (lambda a, x: (x[0] * a / x[1]) @ x, lambda d, x: x[0] * d / x[1] @ x),
    "element-wise": (lambda a, x: abs(a).multiply(x[:, None]).power(2) @ x, lambda d, x: (d * x[:, None]) ** 2 @ x),
    "boundaries": (lambda a, x: a.with_identity_rows([2]) @ x, lambda d, x: (d @ x).at[2].set(x[2])),
    "stacking": (lambda a, x: plait.vstack([a, a.T.astype("float64")]) @ x, lambda d, x: jnp.vstack([d, d.T]) @ x),
}


def test_the_methods_of_a_matrix(place, rng):
    values, x = values_for(rng), random(rng, N)
    pattern = matrix_on(place, values)

    def results(side, matrix_of):
        def function(values, x):
            return {name: pair[side](matrix_of(values), x) for name, pair in METHODS.items()}

        found, pullback = jax.vjp(function, values, x)
        return found, pullback(found)

    both = jax.jit(results, static_argnums=(0, 1), **UNOPTIMIZED)
    assert_close(both(0, pattern.with_values), both(1, dense_of))


def test_a_matrix_is_built_from_traced_data(place):
    def product(data):
        return plait.SparseMatrix.from_coo([1, 0, 1], [0, 1, 0], data, (2, 2)) @ jnp.array([2.0, 3])

    data = jnp.array([1.0, 10, 100])
    assert jax.jit(product)(data).tolist() == [30, 202]
    assert jax.jit(jax.jacrev(product))(data).tolist() == [[0, 3, 0], [2, 0, 2]]


def test_without_64_bits_results_have_jaxs_precision(place, in_32_bits, rng):
    values, x = values_for(rng), random(rng, N, "float32")
    dense = (a := matrix_on(place, values)).to_scipy().toarray()
    expected = [np.float32(dense @ x), np.float32(np.linalg.solve(dense, x)), np.float32(dense.sum(0))]

    def results(a):
        return [a @ x, linalg.solve(a, x, rtol=1e-6), jax.grad(lambda x: (a @ x).sum())(x)]

    x = jnp.asarray(x)
    assert_close(jax.jit(lambda: results(a))(), expected, 1e-5)
    assert_close(jax.jit(results)(a), expected, 1e-5)
    assert_close(jax.grad(lambda x: (a @ x).sum())(x), expected[2], 1e-5)


@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
def test_halves_are_scaled_before_they_are_rounded(place, half):
    a, x = plait.matrix([[256.0, 256]], device=place.device, dtype=half), jnp.full(2, 256, half)
    y, gradient = jax.jit(jax.value_and_grad(lambda a: plait.multiply(a, x, alpha=2**-8).sum()))(a)
    assert (y.dtype, float(y), gradient.dtype, gradient.values.tolist()) == (half, 512, half, [1, 1])


def test_the_gradient_of_kron_is_not_summed_in_halves(place):
    one, eye = (plait.eye(length, dtype=jnp.bfloat16, device=place.device) for length in (1, 1000))
    assert jax.jit(jax.grad(lambda a: plait.kron(a, eye).sum()))(one).values.tolist() == [1000]


def test_nothing_to_multiply(place):
    empty = plait.matrix(np.zeros((2, 3)), device=place.device)
    function = jax.jit(jax.value_and_grad(lambda a, x: (a @ x).sum() + (empty @ x).sum(), (0, 1)))
    for columns in (0, 2):
        value, (of_matrix, of_x) = function(empty, jnp.ones((3, columns)))
        assert (value, of_matrix.nnz, of_x.tolist()) == (0, 0, [[0] * columns] * 3)
