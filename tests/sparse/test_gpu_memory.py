import gc
from contextlib import contextmanager

import numpy as np
import pytest

import plait
from tests.helpers import (
    SMALL,
    SMALL_X,
    Tracking,
    assert_product,
    both_ways,
    keep_busy,
    listed,
    pool_forbidden,
    refused,
    with_row_lengths,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def source(rng):
    return with_row_lengths(rng, [9000] * 3 + [20] * 3000, 10_000)


@both_ways
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "misaligned"])
def test_every_workspace_comes_from_the_allocator(cupy, gpu_target, source, planned, transposed, offset):
    a, allocator = gpu_target.matrix(source), Tracking(cupy, offset)
    a, source = (a.T, source.T) if transposed else (a, source)
    x, y = cupy.ones(2 * a.shape[1])[::2], cupy.zeros(a.shape[0])
    with pool_forbidden(cupy):
        gpu_target.call(planned, a, x, out=y, allocator=allocator, deterministic=not planned)
    assert allocator.calls
    assert_product(y, source, x)


def test_a_plan_holds_its_memory_until_closed_and_asks_for_no_more(cupy, gpu_target, source):
    allocator, x, y = Tracking(cupy), cupy.ones(source.shape[0]), cupy.zeros(source.shape[1])
    plan = gpu_target.plan(gpu_target.matrix(source).T, x, allocator=allocator)
    calls = allocator.calls
    with pool_forbidden(cupy):
        plan(x, out=y)
        plan(x, out=y, stream=cupy.cuda.Stream())
    assert allocator.calls == calls
    assert plan.workspace_bytes <= sum(block.memory.mem.size for block in allocator.live) < 1.2 * plan.workspace_bytes
    plan.close()
    assert not allocator.live


def test_what_belongs_to_the_matrix_does_not_come_from_the_allocator(cupy, gpu_target):
    allocator, x = Tracking(cupy), cupy.asarray(SMALL_X)
    lent, on_host = plait.matrix(plait.matrix(SMALL).to_cupy(), copy=False), plait.matrix(SMALL)
    for a in (lent, on_host):
        with gpu_target.plan(a, x, allocator=allocator, device="cuda"):
            other = gpu_target.plan(a, x, device="cuda")
        assert not allocator.live
        assert listed(other(x)) == [7, 6, 19]


def test_a_workspace_is_held_while_its_work_is_queued(cupy, source):
    a, allocator, x = plait.matrix(source, device="cuda"), Tracking(cupy), cupy.ones(source.shape[1])
    plait.multiply(a, x, allocator=allocator).get()
    keep_busy(cupy, cupy.cuda.Stream.null, 200)
    y = plait.multiply(a, x, allocator=allocator)
    assert allocator.live
    assert_product(y, source, x)
    a @ x
    assert not allocator.live


def test_a_plan_in_a_reference_cycle_outlasts_its_queued_work(cupy, gpu_target, source):
    allocator, stream, x = Tracking(cupy), cupy.cuda.Stream(non_blocking=True), cupy.ones(source.shape[0])
    cycle = [gpu_target.plan(gpu_target.matrix(source).T, x, allocator=allocator)]
    cycle.append(cycle)
    y = cycle[0](x)
    held = len(allocator.live)
    cupy.cuda.Device().synchronize()
    gc.collect()
    keep_busy(cupy, stream, 1000)
    cycle[0](x, out=y, beta=1, stream=stream)
    del cycle
    gc.collect()
    assert stream.done or len(allocator.live) == held
    stream.synchronize()
    assert_product(y, source.T, x, alpha=2)
    gpu_target.matrix(SMALL)
    assert not allocator.live


def test_an_allocator_that_fails(cupy, gpu_target):
    def exhausted(size):
        raise MemoryError("the arena is full")

    a, x = gpu_target.matrix(SMALL), cupy.asarray(SMALL_X)
    with refused(MemoryError, "the arena is full"):
        gpu_target.plan(a.T, x, allocator=exhausted)
    with refused(TypeError, "`ptr`"):
        gpu_target.plan(a.T, x, allocator=bytearray)
    assert listed(gpu_target.multiply(a.T, x)) == [13, 6, 17]


@contextmanager
def room_for(cupy, size):
    pool = cupy.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + size)
    try:
        yield
    finally:
        pool.set_limit(0)


def test_running_out_is_an_error_and_the_process_goes_on(cupy, rng):
    rows = 3_000_000
    arrays = np.arange(rows + 1), np.zeros(rows, int), rng.random(rows)
    a, x = plait.SparseMatrix.from_csr(*arrays, (rows, 1), device="cuda"), cupy.ones(1)
    y = cupy.zeros(rows)
    with cupy.cuda.Stream(), room_for(cupy, 1 << 20):  # a new stream has no free blocks of its own
        for attempt in (
            lambda: plait.SparseMatrix.from_csr(*arrays, (rows, 1), device="cuda"),
            lambda: a @ x,
            lambda: plait.plan(plait.multiply, a.T, y, backend="native"),
            lambda: a.set_values(arrays[1]),
        ):
            with refused(MemoryError, "ran out of memory on cuda:0"):
                attempt()
        plan = plait.plan(plait.multiply, a, x)
    assert "Chosen: native csr" in plan.explain()
    assert listed(plan(x, out=y)) == arrays[2].tolist()


def test_plans_leave_nothing_behind(cupy, gpu_target, source):
    a, x, pool = gpu_target.matrix(source), cupy.ones(source.shape[0]), cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    for _ in range(20):
        gpu_target.plan(a.T, x, tune=False)(x)
    assert pool.used_bytes() <= before
