"""`A @ x` in a loop builds a plan by itself."""

import numpy as np
import pytest

import plait
from plait._bench.matrices import elasticity, poisson7, social
from plait._runtime.devices import open_gpu
from tests.helpers import assert_product, capturing, random_values

pytestmark = pytest.mark.gpu
MANY_CALLS = 1500


def kernels_in_use(a):
    return [loop.current.choice.name for loop in a._plans.histories.values()]


@pytest.fixture
def problem(cupy, rng):
    a = poisson7(cupy, 0.2)
    return a, cupy.asarray(random_values(rng, a.shape[1]))


def loop(call):
    for _ in range(MANY_CALLS):
        y = call()
    return y


@pytest.mark.parametrize(("transposed", "first"), [(False, "csr"), (True, "scatter")])
def test_first_no_analysis_then_a_plan(problem, transposed, first):
    a, x = problem
    assert_product((a.T if transposed else a) @ x, a.to_scipy(), x)
    assert kernels_in_use(a) == [first]
    assert_product(loop(lambda: (a.T if transposed else a) @ x), a.to_scipy(), x)
    assert kernels_in_use(a) == ["sliced"]


def test_the_plan_follows_rare_changes_and_gives_way_to_frequent_ones(problem, rng):
    a, x = problem
    loop(lambda: a @ x)
    for expected in ("sliced", "csr"):
        a.set_values(random_values(rng, a.nnz))
        assert_product(a @ x, a.to_scipy(), x)
        assert kernels_in_use(a) == [expected]


def test_a_power_law_graph_goes_into_panels(cupy, rng):
    a = social(cupy, 1 / 8)
    x = cupy.asarray(random_values(rng, a.shape[1]))
    assert_product(loop(lambda: a @ x), a.to_scipy(), x)
    assert kernels_in_use(a) == ["panels"]


def test_a_loop_over_several_columns_gets_a_plan_too(cupy, rng):
    a = elasticity(cupy, 1 / 16)
    x = cupy.asarray(random_values(rng, (a.shape[1], 4)))
    assert_product(loop(lambda: a @ x), a.to_scipy(), x)
    assert kernels_in_use(a) == ["clusters"]


def test_no_plan_when_deterministic(problem):
    a, x = problem
    loop(lambda: plait.multiply(a, x, deterministic=True))
    assert kernels_in_use(a) == ["csr"]


def test_no_plan_when_memory_is_short(problem, monkeypatch):
    a, x = problem
    monkeypatch.setattr(open_gpu(0), "free_bytes", lambda: 1000)
    loop(lambda: a @ x)
    assert kernels_in_use(a) == ["csr"]


def test_no_plan_during_a_capture(cupy, problem):
    a, x = problem
    y = cupy.empty_like(x)
    with capturing(cupy):
        loop(lambda: plait.multiply(a, x, out=y))
    assert kernels_in_use(a) == ["csr"]


def test_a_capture_does_not_pin_the_plan(cupy, problem, rng):
    a, x = problem
    y = loop(lambda: a @ x)
    with capturing(cupy) as graphs:
        plait.multiply(a, x, out=y)
    a.set_values(random_values(rng, a.nnz))
    y.fill(np.nan)
    graphs[0].launch()
    assert_product(y, a.to_scipy(), x)
