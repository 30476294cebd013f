"""Every operation in graphs, on many streams under load, with an allocator, and over many plans."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.held_memory import can_measure_malloc, growth_a_turn
from tests.helpers import (
    SMALL,
    Target,
    Tracking,
    both_ways,
    capturing,
    host,
    keep_busy,
    listed,
    pool_forbidden,
    random_values,
    refused,
    solvable,
    with_row_lengths,
)

# Each gives an operation's operands for a matrix and a dense x of four columns, and the same on dense arrays.
OPERATIONS = {
    "spmv": (
        plait.multiply,
        lambda a, x: (a.symmetric("lower"), x[:, 0]),
        lambda a, x: (np.tril(a) + np.tril(a, -1).T) @ x[:, 0],
    ),
    "spmm": (plait.multiply, lambda a, x: (a.T, x), lambda a, x: a.T @ x),
    "spsv": (
        plait.triangular_solve,
        lambda a, x: (a.triangle("lower"), x[:, 0]),
        lambda a, x: np.linalg.solve(np.tril(a), x[:, 0]),
    ),
    "spsm": (
        plait.triangular_solve,
        lambda a, x: (a.triangle("lower").T, x),
        lambda a, x: np.linalg.solve(np.tril(a).T, x),
    ),
    "sddmm": (plait.sampled_multiply, lambda a, x: (a, x, x.T.copy()), lambda a, x: (a != 0) * (x @ x.T)),
    "add": (plait.add, lambda a, x: (a, a.T), lambda a, x: a + a.T),
    "spgemm": (plait.multiply, lambda a, x: (a.T, a), lambda a, x: a.T @ a),
}
every_operation = pytest.mark.parametrize("name", OPERATIONS)


def as_dense(result):
    return result.to_scipy().toarray() if hasattr(result, "nnz") else host(result)


def dense_ones(operands):
    return [each for each in operands if not hasattr(type(each), "nnz")]


@pytest.fixture
def source(rng):
    return solvable(rng, 300, density=0.03)


@pytest.mark.gpu
@every_operation
def test_a_captured_plan_replays_with_new_values_and_scalars(cupy, gpu_target, rng, source, name):
    operation, operands_for, reference = OPERATIONS[name]
    a, x, alpha = gpu_target.matrix(source), random_values(rng, (300, 4)), cupy.ones(())
    operands = operands_for(a, cupy.array(x))
    scalars = {"alpha": alpha, "beta": alpha} if operation is plait.add else {"alpha": alpha}
    with plait.plan(operation, *operands, backend=gpu_target.backend, **scalars) as plan:
        out = plan(*dense_ones(operands))
        with capturing(cupy) as graphs:
            plan(*dense_ones(operands), out=out)
        for factor in (2, 3):
            alpha[...] = factor
            source.data *= 1.5
            a.set_values(source.data)
            graphs[0].launch()
            np.testing.assert_allclose(as_dense(out), factor * reference(source.toarray(), x), atol=1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize("reader_first", [False, True])
def test_what_reads_a_matrix_that_a_graph_writes_is_never_stale(cupy, gpu_target, reader_first):
    a, x, y, alpha = gpu_target.matrix(SMALL), cupy.ones(3), cupy.zeros(3), cupy.ones(())
    with plait.plan(plait.add, a, a, alpha=alpha, backend=gpu_target.backend) as total:
        c = total()
        with gpu_target.plan(c.T, x, mutable=True) as reader:
            gpu_target.multiply(c.triangle("lower"), x)
            steps = [lambda: total(out=c), lambda: reader(x, out=y)]
            graphs = {}
            for step in steps[::-1] if reader_first else steps:
                with capturing(cupy) as captured:
                    step()
                graphs[step] = captured[0]
            alpha[...] = 9
            for step in steps:
                graphs[step].launch()
            assert listed(y) == listed(reader(x)) == [50, 30, 70]
            assert listed(gpu_target.multiply(c.triangle("lower"), x)) == [10, 30, 90]


@pytest.mark.gpu
def test_a_replay_does_not_write_to_a_closed_plans_memory(cupy, gpu_target):
    a, x, y, allocator = gpu_target.matrix(SMALL), cupy.ones(3), cupy.zeros(3), Tracking(cupy)
    with plait.plan(plait.add, a, a) as total:
        c = total()
        with gpu_target.plan(c.T, x, mutable=True, allocator=allocator) as reader, capturing(cupy):
            reader(x, out=y)
            total(out=c)
        assert allocator.live
    assert not allocator.live


@pytest.mark.gpu
def test_an_spmm_plan_captures_scalars_of_another_kind(cupy, gpu_target):
    x, y, alpha = cupy.ones((3, 2)), cupy.zeros((3, 2)), cupy.array(2.0)
    with gpu_target.plan(gpu_target.matrix(SMALL), x) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=y, alpha=alpha)
        graphs[0].launch()
        assert listed(y[:, 1]) == [6, 6, 18]


@pytest.mark.gpu
def test_a_solve_notices_a_zero_that_a_kernel_wrote(cupy, gpu_target):
    a, b = gpu_target.matrix(SMALL), cupy.ones(3)
    c = a + a
    plan = plait.plan(plait.triangular_solve, c.triangle("lower"), b, backend=gpu_target.backend)
    plait.add(a, a, beta=-1, out=c)
    with refused(ValueError, "row 0.*is zero"):
        plan(b)
    plait.add(a, a, beta=0, out=c)
    assert listed(plan(b)) == pytest.approx([1, 1 / 3, -3 / 5])


@pytest.mark.gpu
def test_what_a_graph_could_not_report_or_follow_is_refused(cupy):
    a, b, x = plait.matrix(SMALL, device="cuda"), cupy.ones(3), cupy.ones(3)
    with (
        plait.plan(plait.triangular_solve, a.triangle("lower"), b, backend="native") as plan,
        plait.plan(plait.add, a, a) as total,
    ):
        with capturing(cupy):
            plan(b, out=x)
            for attempt in (total, lambda: total(out=a), lambda: a + a, lambda: a.triangle("upper") @ b, a.diagonal):
                with refused(ValueError, "cannot be captured"):
                    attempt()
        with refused(ValueError, "row 1 zero"):
            a.set_values([1, 1, 0, 1, 1])
    assert listed(a.values) == [1, 2, 3, 4, 5]


@pytest.mark.gpu
@every_operation
def test_a_plan_neither_allocates_nor_waits(cupy, gpu_target, rng, source, name):
    operation, operands_for, reference = OPERATIONS[name]
    x, allocator, stream = random_values(rng, (300, 4)), Tracking(cupy), cupy.cuda.Stream(non_blocking=True)
    operands = operands_for(gpu_target.matrix(source), cupy.array(x))
    with plait.plan(operation, *operands, backend=gpu_target.backend, allocator=allocator) as plan:
        out = plan(*dense_ones(operands), alpha=5)
        cupy.cuda.Device().synchronize()
        calls = allocator.calls

        def returns_within(milliseconds):
            keep_busy(cupy, stream, milliseconds)
            with pool_forbidden(cupy):
                plan(*dense_ones(operands), out=out, stream=stream)
            return not stream.done

        assert returns_within(300) or returns_within(5000)  # busy cores may hold up the first try
        assert allocator.calls == calls
    assert calls and not allocator.live
    np.testing.assert_allclose(as_dense(out), reference(source.toarray(), x), atol=1e-12)


@pytest.mark.gpu
def test_a_sparse_result_is_ordered_after_its_stream(cupy, gpu_target):
    a, stream = gpu_target.matrix(SMALL), cupy.cuda.Stream(non_blocking=True)
    plan = plait.plan(plait.add, a, a, backend=gpu_target.backend)
    keep_busy(cupy, stream, 100)
    c = plan(stream=stream)
    a.set_values(cupy.zeros(5))
    assert listed(c @ cupy.ones(3)) == [6, 6, 18]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Sparse")
def test_pytorch_may_change_its_matrix_once_the_call_returns(cupy, gpu_target):
    torch = pytest.importorskip("torch")
    tensor, own = gpu_target.matrix(SMALL).to_torch(), gpu_target.matrix(SMALL)
    with torch.cuda.stream(torch.cuda.Stream()):
        product = gpu_target.multiply(tensor, own)
        tensor.values().zero_()
    assert as_dense(product).tolist() == (SMALL @ SMALL).tolist()


@pytest.mark.gpu
def test_a_products_workspace_keeps_within_its_limit(cupy, gpu_target, rng):
    a = gpu_target.matrix(with_row_lengths(rng, [40] * 4000, 4000))
    whole, limit, allocator = gpu_target.multiply(a, a), 20_000_000, Tracking(cupy)
    assert whole.nnz * 4 > limit
    limited = gpu_target.multiply(a, a, memory_limit=limit, allocator=allocator)
    assert allocator.peak <= limit
    assert bool((limited.indices == whole.indices).all() and (limited.values == whole.values).all())


BUSY = """
import cupy
a = cupy.ones((4096, 4096), "float32")
print(float((a * a + a).sum()), flush=True)
while True:
    float((a * a + a).sum())
"""


@pytest.fixture
def busy_gpu():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            yield
            assert other.poll() is None
        finally:
            other.kill()


@pytest.mark.gpu
@both_ways
def test_eight_threads_on_eight_streams_under_load(cupy, gpu_target, source, busy_gpu, planned):
    a, dense = gpu_target.matrix(source), source.toarray()
    plans = {
        name: plait.plan(operation, *operands_for(a, cupy.ones((300, 4))), backend=gpu_target.backend, tune=False)
        for name, (operation, operands_for, _) in OPERATIONS.items()
        if planned
    }

    def work(seed):
        rng = np.random.default_rng(seed)
        with cupy.cuda.Stream(non_blocking=True):
            x = random_values(rng, (300, 4))
            on_gpu, results = cupy.array(x), []
            for name in rng.permutation([*OPERATIONS] * 4):
                operands = OPERATIONS[name][1](a, on_gpu)
                results.append(
                    (
                        name,
                        plans[name](*dense_ones(operands))
                        if planned
                        else gpu_target.run(False, OPERATIONS[name][0], *operands),
                    )
                )
                if name == "add":
                    a.set_values(source.data)
            expected = {name: reference(dense, x) for name, (_, _, reference) in OPERATIONS.items()}
            for name, result in results:
                np.testing.assert_allclose(as_dense(result), expected[name], atol=1e-12, err_msg=name)

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(work, range(8))]


def test_sums_in_opposite_orders_do_not_wait_for_each_other(place):
    a, b = place.matrix(SMALL), place.matrix(scipy.sparse.eye_array(3))
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda turn: listed((a + b if turn % 2 else b + a).values), range(200), timeout=60)
        assert all(values == [2, 2, 4, 4, 6] for values in sums)


def leaks_of_plans(target, rng, plans_a_round):
    """Names what grows as plans are made, run, and closed or dropped, with its growth for each plan."""
    a, x = target.matrix(solvable(rng, 30)), target.array(random_values(rng, (30, 4)))
    cases = [(operation, operands_for(a, x)) for operation, operands_for, _ in OPERATIONS.values()]

    def use_a_plan(turn):
        operation, operands = cases[turn % len(cases)]
        plan = plait.plan(operation, *operands, backend=target.backend, tune=False)
        plan(*dense_ones(operands))
        if turn % 2:
            plan.close()

    def gpu_bytes():
        if target.device == "cpu":
            return 0
        target.xp.cuda.Device().synchronize()
        a.diagonal()  # a later call lets go of what was dropped while its work was queued
        return target.xp.get_default_memory_pool().used_bytes()

    # On the CPU, the least leak in one of the seven operations is over these. NVIDIA's libraries have caches too.
    allowed = {"objects": 0.1, "host bytes": 4 if target.device == "cpu" else 200, "GPU bytes": 1}
    growth = growth_a_turn(use_a_plan, plans_a_round, gpu_bytes)
    return {name: each for name, each in growth.items() if each > allowed[name]}


@pytest.mark.slow
def test_thousands_of_plans_leave_nothing_behind(target, rng):
    # The bounds are for each plan, so more plans only thin out the caches of NVIDIA's libraries.
    assert leaks_of_plans(target, rng, plans_a_round=420 if target.device == "cpu" else 2002) == {}


@pytest.mark.parametrize("kind", ["objects", "host bytes"])
def test_a_planted_leak_is_caught(monkeypatch, rng, kind):
    if kind == "host bytes" and not can_measure_malloc():
        pytest.skip("it needs glibc 2.33")
    plan, last = plait.plan, [None]

    def leaking_plan(operation, *operands, **options):
        if operation is plait.triangular_solve and kind == "objects":
            last[0] = (last[0],)
        elif operation is plait.triangular_solve:
            ctypes.CDLL(None).malloc(100)
        return plan(operation, *operands, **options)

    monkeypatch.setattr(plait, "plan", leaking_plan)
    assert [*leaks_of_plans(Target("scipy"), rng, plans_a_round=140)] == [kind]
