"""When `auto` takes the threads."""

from collections import defaultdict

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._backends.threads import code, payoff
from plait._backends.threads.sparse_product import SparseProduct
from plait._backends.threads.sum import Sum
from plait._bench.matrices import stencil27
from tests.helpers import SMALL, SMALL_X, assert_product, assert_solution, random_values, refused, run_python

pytest.importorskip("numba")


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    """With four cores, an empty cache, and a compilation that is repaid by 20 ms."""
    monkeypatch.setattr(payoff, "thread_count", lambda: 4)
    monkeypatch.setattr(payoff, "is_loaded", lambda instance: False)
    monkeypatch.setattr(payoff, "was_compiled", lambda instance: False)
    monkeypatch.setattr(payoff, "_missed_seconds", defaultdict(float))
    monkeypatch.setattr(payoff, "_COMPILING_SECONDS", 0.02)


@pytest.fixture
def a():
    return stencil27(np, 0.004)  # 200,000 entries


def in_use(a):
    return [loop.current.choice.backend for loop in a._plans.histories.values()]


def loop(a, x, calls=200, **options):
    for _ in range(calls):
        y = plait.multiply(a, x, **options) if options else a @ x
    assert_product(y, a.to_scipy(), x)
    return in_use(a)


def test_a_short_program_loads_nothing():
    program = """
import sys, numpy, plait
a = plait.matrix(numpy.ones((1000, 1000)))
for _ in range(20):
    a @ numpy.ones(1000)
plait.sampled_multiply(a, numpy.ones((1000, 2)), numpy.ones((2, 1000)))
plait.plan(plait.multiply, plait.matrix(numpy.eye(50)), numpy.ones(50))
b, small = plait.matrix(numpy.ones((100, 100))), plait.matrix(numpy.eye(50))
a + a, b @ b, plait.einsum("ij,jk,kl->il", b, b, b)
for _ in range(20):
    plait.triangular_solve(a.triangle("lower"), numpy.ones(1000))
plait.plan(plait.add, small, small), plait.plan(plait.multiply, small, small)
plait.plan(plait.triangular_solve, small.triangle("lower"), numpy.ones(50))
print({"numba", "llvmlite"} & {*sys.modules})
"""
    assert run_python(program).strip() == "set()"


@pytest.mark.parametrize("show", [lambda a: a, lambda a: -a.T, lambda a: a.symmetric("lower")])
@pytest.mark.parametrize("width", [(), (3,)])
def test_a_long_loop_moves_to_them(a, rng, show, width):
    x = random_values(rng, (a.shape[1], *width))
    assert loop(show(a), x, 10) == ["scipy"]
    assert loop(show(a), x) == ["threads"]


@pytest.mark.parametrize("options", [{"deterministic": True}, {"backend": "scipy"}])
def test_other_loops_stay(a, options):
    assert loop(a, np.ones(a.shape[1]), **options) == ["scipy"]


def test_one_core_gains_only_with_several_columns(a, monkeypatch):
    monkeypatch.setattr(payoff, "thread_count", lambda: 1)
    assert loop(a, np.ones(a.shape[1])) == ["scipy"]
    assert loop(a, np.ones((a.shape[1], 16)), 60) == ["threads"]


def test_only_a_copy_gives_way_to_frequent_new_values(a, rng):
    x = random_values(rng, a.shape[1])
    loop(a, x), loop(a.T, x)
    for expected in (["threads", "threads"], ["threads", "scipy"]):
        a.set_values(random_values(rng, a.nnz))
        loop(a, x, 1)
        assert loop(a.T, x, 1) == expected


def test_training_steps_that_each_make_a_matrix(a, rng):
    values, x = random_values(rng, a.nnz), random_values(rng, (a.shape[1], 32))
    used = [loop(a.with_values(values).T, x, 1) for _ in range(25)]
    assert (used[0], used[-1]) == (["scipy"], ["threads"])


def test_what_the_threads_would_slow_down_stays(a, rng, monkeypatch):
    monkeypatch.setattr(payoff, "is_loaded", lambda instance: True)
    values, x = random_values(rng, a.nnz), random_values(rng, a.shape[1])
    assert [loop(a.with_values(values), x, 1) for _ in range(20)] == [["scipy"]] * 20
    assert loop(a.with_values(values).T, x) == ["scipy"]
    assert "too few cores" in plait.plan(plait.multiply, a.with_values(values).T, x).explain()


def test_repeated_sampling_moves_to_them(a, monkeypatch):
    from plait._backends.threads.sampled import Sampled

    runs, compute, u = [], Sampled.run, np.ones((a.shape[0], 4))
    monkeypatch.setattr(Sampled, "run", lambda *given: runs.append(call) or compute(*given))
    for call in range(15):  # noqa: B007
        assert (plait.sampled_multiply(a, u, u.T).values == 4).all()
    assert 0 not in runs and 14 in runs


@pytest.mark.parametrize(("operation", "kernel"), [(plait.add, Sum), (plait.multiply, SparseProduct)])
def test_repeated_sums_and_sparse_products_move_to_them(monkeypatch, operation, kernel):
    a, runs, compute = stencil27(np, 0.001), [], kernel.run
    monkeypatch.setattr(kernel, "run", lambda *given: runs.append(call) or compute(*given))
    for call in range(150 if operation is plait.add else 10):  # noqa: B007
        operation(a, a)
    assert 0 not in runs and call in runs
    monkeypatch.setattr(payoff, "is_loaded", lambda instance: True)
    runs.clear()
    operation(a, a, deterministic=True)
    assert not runs and plait.plan(operation, *[plait.matrix(SMALL)] * 2).backend == "threads"


def test_a_loop_of_solves_moves_to_them_and_follows_new_values(a, rng):
    source = scipy.sparse.tril(a.to_scipy(), format="csr") + 30 * scipy.sparse.eye_array(a.shape[0])
    lower, b, used = plait.matrix(source), random_values(rng, a.shape[0]), []
    for _ in range(400):
        plait.triangular_solve(lower.triangle("lower"), b)
        used += in_use(lower)
    assert (used[20], used[-1]) == ("scipy", "threads")
    lower.set_values(2 * source.data)
    assert_solution(plait.triangular_solve(lower.triangle("lower"), b), 2 * source, b)
    lower.set_values(0 * source.data)
    with refused(ValueError, "row 0.*is zero"):
        plait.triangular_solve(lower.triangle("lower"), b)


def test_a_plan_compiles_only_for_large_work(a, monkeypatch):
    def chosen(width, **options):
        return plait.plan(plait.multiply, a, np.ones((a.shape[1], width)), **options)

    assert "threads csr: passed over: so little work would not repay its start" in chosen(1).explain()
    assert (chosen(1).backend, chosen(16).backend) == ("scipy", "threads")
    monkeypatch.setattr(payoff, "was_compiled", lambda instance: True)
    assert chosen(1).backend == "threads"
    assert plait.plan(plait.multiply, plait.matrix(SMALL), SMALL_X).backend == "scipy"
    for count in (1, 4):
        monkeypatch.setattr(payoff, "thread_count", lambda count=count: count)
        assert [chosen(width, deterministic=True).backend for width in (1, 16)] == ["scipy", "threads"]


def test_without_numba(a, monkeypatch):
    monkeypatch.setattr(code, "find_spec", lambda name: None)
    monkeypatch.setattr(code, "_why_absent", code._why_absent.__wrapped__)
    x = np.ones((a.shape[1], 16))
    with refused(ValueError, "pip install numba"):
        plait.multiply(a, x, backend="threads")
    assert [plait.plan(plait.multiply, a, x).backend, *loop(a, x, 30)] == ["scipy", "scipy"]


def test_a_broken_numba_is_tried_once(a, monkeypatch):
    def fail(instance):
        tries.append(instance)
        raise ImportError("Numba needs NumPy 2.2 or less")

    tries, x = [], np.ones((a.shape[1], 16))
    for name, value in {"_load": fail, "_addresses": {}, "_failures": []}.items():
        monkeypatch.setattr(code, name, value)
    assert loop(a, x, 40) == ["scipy"]
    assert "needs NumPy 2.2 or less" in plait.plan(plait.multiply, a, x).explain()
    assert len(tries) == 1
