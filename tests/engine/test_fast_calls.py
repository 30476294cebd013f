"""A repeated call skips the general way, and still notices all that the general way would."""

import numpy as np
import pytest

import plait
from plait._execution.call import Call
from tests.emulator import not_emulated
from tests.engine.cases import CASES, SIZE, assert_result
from tests.helpers import (
    LAYOUTS,
    SMALL,
    assert_product,
    both_ways,
    capturing,
    counted_calls,
    host,
    listed,
    random_values,
    refused,
    solvable,
)

FAST = ["vector", "transpose", "from the left", "rows from the left", "columns", "solve", "einsum of one product"]


@pytest.fixture
def general_calls(monkeypatch):
    return counted_calls(monkeypatch, Call, "__init__")


@pytest.fixture
def source(rng):
    return solvable(rng, SIZE, density=0.4)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("values", ["own", "external"])
def test_only_two_calls_take_the_general_way(place, rng, source, general_calls, name, values):
    case, a, data = CASES[name], place.matrix(source), place.array(source.data)
    a = a.with_values(data) if values == "external" else a
    for scale in (1, 2, 3, 4):
        data[...] = place.array(scale * source.data)
        if values == "own":
            a.set_values(data)
        operands = [*map(place.array, case.operands(rng))]
        arguments = case.arguments(a, *operands)
        assert_result(case.operation(*arguments), case, scale * source, operands)
    is_unprepared = name == "columns" and place.device != "cpu"
    assert len(general_calls) == (0 if is_unprepared else 2)


@pytest.mark.parametrize("shape", [(SIZE,), (SIZE, 4)])
def test_out_and_scalars(place, rng, source, general_calls, shape):
    a, (x, y) = place.matrix(source), (place.array(random_values(rng, shape)) for _ in range(2))
    for alpha, beta in [(1, 0), (1, 0), (2, 1), (-0.5, 0.25), (0, 3)]:
        old = host(y).copy()
        assert plait.multiply(a, x, out=y, alpha=alpha, beta=beta) is y
        assert_product(y, source, x, alpha, beta, old)
    assert len(general_calls) == 2


@pytest.mark.parametrize("order", "CF")
def test_a_plan_made_without_out_takes_one_of_any_layout(place, rng, source, monkeypatch, order):
    x = place.array(random_values(rng, (SIZE, 4)))
    with place.plan(place.matrix(source), x, tune=False) as plan:
        if order == "C":  # as the plan's own results are
            monkeypatch.delattr("plait._execution.dense_results.prepared.as_planned")
        for _ in range(2):
            y = place.xp.zeros((SIZE, 4), order=order)
            assert plan(x, out=y) is y
            assert_product(y, source, x)


@both_ways
@pytest.mark.parametrize("shape", [(SIZE,), (SIZE, 4)])
def test_an_out_that_overlaps_x(place, rng, source, planned, shape):
    a, both = place.matrix(source), place.array(random_values(rng, (2 * SIZE + 4, *shape[1:])))
    x = both[SIZE // 2 :][:SIZE]
    call = place.plan(a, x, out=both[:SIZE], tune=False) if planned else lambda x, out: plait.multiply(a, x, out=out)
    for start in (SIZE // 2, SIZE // 2, 0, SIZE // 2, SIZE, SIZE + 4, SIZE // 2 + 1):
        before = host(x).copy()
        assert_product(call(x, out=both[start:][:SIZE]), source, before)


@both_ways
def test_layouts_in_turn(place, rng, source, planned):
    a, x = place.matrix(source), place.array(random_values(rng, (SIZE, 4)))
    call = place.plan(a, x, tune=False) if planned else a.__matmul__
    for name in ["row-major", "column-major", "offset", "reversed"] * 3:
        assert_product(call(LAYOUTS[name](x)), source, x)


def test_calls_that_only_look_alike(place, rng, source):
    a, x, square = place.matrix(source), *(place.array(random_values(rng, shape)) for shape in (SIZE, (SIZE, SIZE)))
    dense, lower = source.toarray(), a.triangle("lower")
    for _ in range(3):
        assert_product(lower @ x, np.tril(dense), x)
        np.testing.assert_allclose(np.tril(dense) @ host(plait.triangular_solve(lower, x)), host(x))
        np.testing.assert_allclose(np.tril(dense) @ host(plait.triangular_solve(4 * lower, x, alpha=2)), host(x) / 2)
        assert_product(a @ x, dense, x)
        assert_product(x @ a, dense.T, x)
        assert_product(a @ square, dense, square)
        assert_product((square @ a).T, dense.T, square.T)


def test_mistakes_after_a_fast_call(place):
    a, x, y = place.matrix(SMALL), place.array([1.0, 2, 5]), place.array([0.0, 0, 0])
    lower = a.triangle("lower")
    for _ in range(3):
        plait.triangular_solve(lower, x), plait.multiply(a, x), plait.multiply(a, x, out=y)
    for match, attempt in {
        "must be 3": lambda: plait.multiply(a, x[:2]),
        "out has shape": lambda: plait.multiply(a, x, out=y[:2]),
        "there is no out": lambda: plait.multiply(a, x, beta=1),
        "broadcast|read-only": lambda: plait.multiply(a, x, out=place.xp.broadcast_to(y[:1], (3,))),
        "scaled by 0": lambda: plait.triangular_solve(0 * lower, x),
        "too large": lambda: plait.multiply(a, x, alpha=10**400),
    }.items():
        with refused(ValueError, match):
            attempt()
    a.set_values([1.0, 2, 0, 4, 5])
    with refused(ValueError, "row 1"):
        plait.triangular_solve(lower, x)


def test_an_external_array_that_changes_its_shape(place):
    data, x = place.array([1.0, 2, 3, 4, 5]), place.array([1.0, 2, 3])
    a = place.matrix(SMALL).with_values(data)
    assert [listed(a @ x) for _ in range(3)] == [[7, 6, 19]] * 3
    data.shape = (5, 1)
    with refused(ValueError, "changed its shape"):
        a @ x


def test_scalars_that_change_the_type(source):
    a, x = plait.matrix(source, dtype="float32"), np.ones(SIZE, "float32")
    scalars = {1j: "complex64", 2: "float32", np.float64(3): "float64", 4.0: "float32"}
    for alpha, dtype in [*scalars.items()] * 3:
        found = plait.multiply(a, x, alpha=alpha)
        assert found.dtype == dtype
        assert_product(found, a.to_scipy(), x, alpha)


@pytest.mark.parametrize(
    "subscripts", ["ij,j", "ij,i->j", "ij,jk", "ji,jk->ik", "ij,jk->ki", "ij,j->", "ii,i->i", "ij,j->j"]
)
@pytest.mark.parametrize("is_swapped", [False, True])
def test_contractions_that_are_and_are_not_one_product(rng, source, subscripts, is_swapped):
    terms, arrow, output = subscripts.partition("->")
    x, order = random_values(rng, (SIZE,) * len(terms.split(",")[1])), slice(None, None, -1 if is_swapped else 1)
    spelled, a = ",".join(terms.split(",")[order]) + arrow + output, plait.matrix(source)
    for _ in range(3):
        found = plait.einsum(spelled, *(a, x)[order])
        np.testing.assert_allclose(found, np.einsum(subscripts, source.toarray(), x), atol=1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, not_emulated])])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
@pytest.mark.parametrize("trained", ["x", "values"])
def test_a_fast_call_drops_no_gradient(device, shape, trained):
    torch = pytest.importorskip("torch")
    x, values = torch.ones(shape, device=device), torch.arange(1.0, 6, device=device)
    a = plait.matrix(SMALL, device=device).with_values(values)
    for call in (a.__matmul__, lambda x: plait.multiply(a, x), lambda x: plait.einsum("ij,j...->i...", a, x)):
        leaf = (x if trained == "x" else values).requires_grad_(False)
        assert [listed(call(x).reshape(3, -1)[:, 0]) for _ in range(3)] == [[3, 3, 9]] * 3
        (gradient,) = torch.autograd.grad((leaf.requires_grad_(), call(x))[1].sum(), leaf)
        expected = [5, 3, 7] if trained == "x" else [x[0].numel()] * 5
        assert listed(gradient.reshape(len(expected), -1)[:, 0]) == expected


def test_options_have_fast_calls_of_their_own(target, source, general_calls):
    a, x = target.matrix(source), target.array(np.ones(SIZE))
    for options in [{}, {"deterministic": True}, {"backend": target.backend}] * 4:
        assert_product(plait.multiply(a, x, **options), source, x)
    assert len(general_calls) == 6
    with refused(ValueError, "declined"):
        plait.multiply(a, x, backend="native" if target.device == "cpu" else "scipy")


@pytest.mark.gpu
def test_a_graph_takes_the_first_product_of_a_loop_that_has_moved_on(cupy, source):
    a, x, y = plait.matrix(source, device="cuda"), cupy.ones(SIZE), cupy.zeros(SIZE)
    a.T @ x
    (history,) = a._plans.histories.values()
    history.review_at = 0
    for _ in range(3):
        plait.multiply(a.T, x, out=y)
    with capturing(cupy) as graphs:
        plait.multiply(a.T, x, out=y)
    assert history.first.captured and not history.current.captured
    a.set_values(2 * source.data)
    graphs[0].launch()
    assert_product(y, 2 * source.T, x)


@pytest.mark.parametrize("shape", [(SIZE,), (SIZE, 4)])
def test_a_plan_refuses_a_broadcast_out_that_was_its_example(place, source, shape):
    x = place.array(np.ones(shape))
    out = place.xp.broadcast_to(place.array(np.zeros(shape[1:])), shape)
    with place.plan(place.matrix(source), x, out=out, tune=False) as plan, refused(ValueError, "broadcast|read-only"):
        plan(x, out=out)


def test_external_values_that_become_a_lazy_conjugate_and_change_back():
    torch = pytest.importorskip("torch")
    values = torch.arange(1.0, 6) * 1j
    a, own = plait.matrix(SMALL).with_values(values), values.data
    for data, sign in [(own, 1), (own, 1), (own.conj(), -1), (own, 1)]:
        values.data = data
        assert listed(a @ np.ones(3)) == [3j * sign, 3j * sign, 9j * sign]


@pytest.mark.parametrize("shape", [(SIZE,), (SIZE, 4)])
def test_tensors_on_the_cpu(rng, source, general_calls, shape):
    torch = pytest.importorskip("torch")
    a, (x, y) = plait.matrix(source), (torch.tensor(random_values(rng, shape)) for _ in range(2))
    for _ in range(4):
        old, version = host(y).copy(), y._version
        assert plait.multiply(a, x, out=y, alpha=2, beta=1) is y and y._version > version
        assert_product(y, source, x, 2, 1, old)
    assert len(general_calls) == 2
    for match, operand, out in [("does not fit", x[1:], y), ("out has shape", x, y[1:])]:
        with refused(ValueError, match):
            plait.multiply(a, operand, out=out)


def test_an_unknown_keyword_beside_a_gradient(source):
    x = pytest.importorskip("torch").ones(SIZE, requires_grad=True)
    with refused(TypeError, "unexpected keyword argument 'scale'"):
        plait.multiply(plait.matrix(source), x, scale=2)
