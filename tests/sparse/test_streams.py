"""Streams, threads and CUDA graphs. A spinning kernel holds a stream back, so that a missing wait shows."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait._bench.matrices import poisson7
from tests.helpers import (
    SMALL,
    SMALL_X,
    assert_product,
    both_ways,
    capturing,
    keep_busy,
    listed,
    random_values,
    refused,
    with_row_lengths,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def streams(cupy):
    return [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]


@pytest.fixture
def long_rows(rng):
    """Rows that are summed in pieces, through scratch memory that runs must not share."""
    return with_row_lengths(rng, [30_000] * 8 + [3] * 500, 40_000)


@both_ways
@pytest.mark.parametrize("given", ["current", "object", "handle"])
def test_work_is_queued_on_the_stream(cupy, gpu_target, streams, planned, given):
    stream, a = streams[0], gpu_target.matrix(SMALL)
    x, late = cupy.zeros(3), cupy.asarray(SMALL_X)
    call = gpu_target.plan(a, x) if planned else lambda x, **options: gpu_target.multiply(a, x, **options)
    call(x)
    x[...] = late - late
    cupy.cuda.Device().synchronize()
    keep_busy(cupy, stream, 200)
    with stream:
        x[...] = late
        y = call(x) if given == "current" else None
    if given != "current":
        y = call(x, stream=stream if given == "object" else stream.ptr)
    assert not stream.done
    stream.synchronize()
    assert listed(y) == [7, 6, 19]


def test_a_plan_keeps_its_stream(cupy, gpu_target, streams):
    x, y = cupy.asarray(SMALL_X), cupy.zeros(3)
    plan = gpu_target.plan(gpu_target.matrix(SMALL), x, stream=streams[0])
    cupy.cuda.Device().synchronize()
    keep_busy(cupy, streams[0], 200)
    plan(x, out=y)
    assert listed(y) == [0, 0, 0]
    streams[0].synchronize()
    assert listed(y) == [7, 6, 19]


def test_the_users_current_stream_is_left_as_it_was(cupy, gpu_target, streams):
    a = gpu_target.matrix(SMALL)
    streams[0].use()
    try:
        gpu_target.multiply(a, SMALL_X, stream=streams[1])
        assert cupy.cuda.get_current_stream() is streams[0]
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("reader", [0, 1, "default"])
@pytest.mark.parametrize("writer", [0, "default"])
@pytest.mark.parametrize("held_back", ["reader", "writer"])
def test_new_values_are_ordered_between_products(cupy, gpu_target, streams, reader, writer, held_back):
    reader, writer = (cupy.cuda.Stream.null if which == "default" else streams[which] for which in (reader, writer))
    a, x, ones = gpu_target.matrix(SMALL), cupy.asarray(SMALL_X), cupy.ones(5)
    plan, (before, after) = gpu_target.plan(a.T, x, mutable=True), cupy.zeros((2, 4))[:, :3]
    cupy.cuda.Device().synchronize()
    if held_back == "reader":
        keep_busy(cupy, reader)
    plan(x, out=before, stream=reader)
    if held_back == "writer":
        keep_busy(cupy, writer)
    a.set_values(ones, stream=writer)
    plan(x, out=after, stream=reader)
    cupy.cuda.Device().synchronize()
    assert (listed(before), listed(after)) == ([13, 6, 17], [4, 2, 4])


@both_ways
def test_threads_on_their_own_streams_share_one_product(cupy, gpu_target, long_rows, planned):
    a = gpu_target.matrix(long_rows)
    call = gpu_target.plan(a, cupy.ones(a.shape[1])) if planned else lambda x: gpu_target.multiply(a, x)

    def work(seed):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.asarray(random_values(np.random.default_rng(seed), a.shape[1]))
            keep_busy(cupy, stream, 10)
            for y in [call(x) for _ in range(30)]:
                assert_product(y, long_rows, x)

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(work, range(8))]


def test_a_new_thread_has_no_cuda_context_yet(cupy, gpu_target):
    x, y = cupy.asarray(SMALL_X), cupy.zeros(3)
    plan = gpu_target.plan(gpu_target.matrix(SMALL), x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan, x, out=y).result()
    assert listed(y) == [7, 6, 19]


@pytest.mark.parametrize("how", ["close", "drop"])
def test_letting_go_while_work_is_queued(cupy, gpu_target, streams, long_rows, how):
    a, x = gpu_target.matrix(long_rows), cupy.ones(long_rows.shape[0])
    plan = gpu_target.plan(a.T, x)
    cupy.cuda.Device().synchronize()
    keep_busy(cupy, streams[0], 200)
    y = plan(x, stream=streams[0])
    if how == "close":
        plan.close()
    del plan, a
    trampling = [cupy.zeros(size, "uint8") for size in (512, 4096, 160_000, 966_000, 1_932_000) * 6]
    streams[0].synchronize()
    assert_product(y, long_rows.T, x)
    del trampling


def test_a_stream_may_be_destroyed_after_use(cupy, gpu_target):
    a, x, y = gpu_target.matrix(SMALL), cupy.asarray(SMALL_X), cupy.zeros(3)
    plan = gpu_target.plan(a, x)
    for _ in range(100):
        plan(x, out=y, beta=1, stream=cupy.cuda.Stream())
        cupy.cuda.Device().synchronize()
    a.set_values(cupy.ones(5))
    plan.close()
    assert listed(y) == [700, 600, 1900]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_captured_plan_replays_and_follows_new_values(cupy, gpu_target, rng, long_rows, transposed, step):
    a = gpu_target.matrix(long_rows)
    view = a.T if transposed else a
    y, x = (cupy.zeros(length * step)[::step] for length in view.shape)
    with gpu_target.plan(view, x, out=y) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=y)
            plan(x, out=y, alpha=2, beta=1)
        for _ in range(3):
            x[...] = cupy.asarray(random_values(rng, len(x)))
            graphs[0].launch()
            assert_product(y, view.to_scipy(), x, alpha=3)
            assert_product(plan(x), view.to_scipy(), x)
            a.set_values(random_values(rng, a.nnz))


def test_a_replay_and_a_call_on_another_stream_share_the_scratch_safely(cupy, gpu_target, streams, long_rows):
    a, x, other = gpu_target.matrix(long_rows), cupy.ones(long_rows.shape[1]), cupy.arange(40_000.0)
    y, z = cupy.zeros(a.shape[0]), cupy.zeros(a.shape[0])
    with gpu_target.plan(a, x) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=y, beta=1)
        for stream in streams:
            keep_busy(cupy, stream)
        for _ in range(16):
            graphs[0].launch(streams[0])
            plan(other, out=z, beta=1, stream=streams[1])
    assert_product(y, long_rows, x, alpha=16)
    assert_product(z, long_rows, other, alpha=16)


def test_what_allocates_or_waits_is_refused_and_the_capture_goes_on(cupy, gpu_target):
    a, x, y = gpu_target.matrix(SMALL), cupy.asarray(SMALL_X), cupy.zeros(3)
    plan, host_plan, dropped = gpu_target.plan(a, x), gpu_target.plan(a, SMALL_X), gpu_target.plan(a.T, x)
    dropped(x, stream=cupy.cuda.Stream())
    with capturing(cupy) as graphs:
        for attempt in (
            lambda: plan(x),
            lambda: plan(x, out=x),
            lambda: host_plan(SMALL_X, out=np.zeros(3)),
            lambda: a @ x,
            lambda: gpu_target.plan(a, x),
            lambda: a.set_values(np.ones(5)),
            lambda: plait.matrix(SMALL, device="cuda"),
        ):
            with refused(ValueError, "cannot be captured"):
                attempt()
        del dropped
        gc.collect()
        plan(x, out=y)
    graphs[0].launch()
    assert listed(y) == [7, 6, 19]
    plan.close()


@pytest.mark.parametrize("mutable", [False, True])
def test_values_that_need_another_encoding(cupy, rng, mutable):
    a = poisson7(cupy, 0.1)
    x, y, new = cupy.ones(a.shape[1]), cupy.zeros(a.shape[0]), random_values(rng, a.nnz)
    with plait.plan(plait.multiply, a, x, tune=False, mutable=mutable) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=y)
        a.set_values(2 * a.values)
        if mutable:
            a.set_values(new)
        else:
            with refused(ValueError, "mutable=True"):
                a.set_values(new)
            assert set(listed(cupy.unique(a.values))) == {-2, 12}
        graphs[0].launch()
        assert_product(y, a.to_scipy(), x)
    a.set_values(new)
    assert listed(a.values) == new.tolist()


def test_new_encodings_in_quick_succession_on_two_streams(cupy, rng):
    a = poisson7(cupy, 0.1)
    x, new = cupy.ones(a.shape[1]), cupy.asarray(random_values(rng, a.nnz, "float32"), float)
    slow, urgent, doubled = (
        cupy.cuda.Stream(non_blocking=True),
        cupy.cuda.Stream(non_blocking=True, priority=-1),
        2 * new,
    )
    with plait.plan(plait.multiply, a, x, tune=False) as plan:
        a.set_values(new, stream=slow)
        a.set_values(doubled, stream=urgent)
        assert_product(plan(x), a.to_scipy(), x)


def test_a_captured_plan_outlives_its_last_reference(cupy, gpu_target):
    x, y = cupy.asarray(SMALL_X), cupy.zeros(3)
    plan = gpu_target.plan(gpu_target.matrix(SMALL).T, x)
    with capturing(cupy) as graphs:
        plan(x, out=y)
    del plan
    gc.collect()
    trampling = [cupy.zeros(64) for _ in range(50)]
    graphs[0].launch()
    assert listed(y) == [13, 6, 17]
    del trampling
