"""What the shared suite's small matrices do not reach: several threads, long rows, and the life of the workers."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait._backends.threads import code, pool, tasks
from plait._matrix.pattern import Pattern
from plait._runtime.numbers import sparse_types as dtypes
from tests.helpers import (
    LAYOUTS,
    SMALL,
    SMALL_X,
    VIEWS,
    Target,
    assert_product,
    random_values,
    run_python,
    with_row_lengths,
)

pytest.importorskip("numba")
THREADS = Target("threads")
SKEWED = [0, 0, 3000, 1, 0, 513, 512, 2999, *[0] * 700, *[7, 0, 17, 40] * 300, 3000]


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("plait-")]


@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 30, 255, 256, 512, 513, 5000]), max_size=30), times=st.integers(1, 40)
)
def test_tasks_cover_all_once_and_none_is_large(lengths, times):
    indptr = np.cumsum([0, *np.repeat(np.array(lengths, int), times)])
    cut = tasks.tasks_of(Pattern.of((len(indptr) - 1, 5000), indptr, np.empty(indptr[-1], np.int8)))
    first, last, low, high, piece = cut.table.T
    assert [0, *high] == [*low, indptr[-1]]
    assert (high - low <= 3 * max(indptr[-1] // 2048, 256)).all()
    whole = [row for task in cut.table[piece < 0] for row in range(*task[:2])]
    assert sorted([*whole, *cut.long_rows]) == [*range(len(indptr) - 1)]
    assert (indptr[first] == low)[piece < 0].all() and (indptr[last] == high)[piece < 0].all()
    assert first[piece >= 0].tolist() == np.repeat(cut.long_rows, np.diff([*cut.first_pieces, cut.pieces])).tolist()


@pytest.mark.parametrize(
    ("dtype", "x_dtype", "view"),
    [
        ("float32", "float32", "plain"),
        ("float64", "float64", "T"),
        ("float64", "complex128", "plain"),
        ("complex64", "complex64", "H"),
        ("complex128", "float64", "conj"),
    ],
)
@pytest.mark.parametrize("width", [(), (1,), (2,), (7,), (63,), (64,)])
def test_skewed_rows(cores, rng, dtype, x_dtype, view, width):
    source = with_row_lengths(rng, SKEWED, 3000, dtype)
    source = source.T.tocsr() if view in "TH" else source
    a, expected = (show(each) for show, each in zip(VIEWS[view], (plait.matrix(source), source), strict=True))
    x = random_values(rng, (a.shape[1], *width), x_dtype)
    y = THREADS.multiply(a, x, out=np.full((a.shape[0], *width), np.nan, np.result_type(dtype, x_dtype)))
    assert_product(y, expected, x)
    old, (alpha, beta) = y.copy(), (2 - 1j, 0.5 + 1j) if y.dtype.kind == "c" else (-2, 0.5)
    assert_product(THREADS.multiply(a, x, out=y, alpha=alpha, beta=beta), expected, x, alpha, beta, old)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_that_span_many_tiles(cores, rng, dtype, layout):
    source = with_row_lengths(rng, [600, *[3] * 299], 700, dtype)
    x, old = (random_values(rng, (rows, 37), dtype) for rows in (700, 300))
    y = THREADS.multiply(source, LAYOUTS[layout](x), out=LAYOUTS[layout](old), beta=2)
    assert_product(y, source, x, 1, 2, old)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("depth", [0, 1, 6, 16, 43])
def test_sampling_skewed_rows(cores, rng, dtype, depth):
    a = plait.matrix(with_row_lengths(rng, SKEWED, 3000, dtype))
    u, v = random_values(rng, (a.shape[0], depth), dtype), random_values(rng, (depth, 3000), dtype)
    alpha = 2 - 1j if dtype == "complex128" else -2
    terms = alpha * u[a.row_indices].astype(complex) * v.T[a.indices]
    found = plait.sampled_multiply(a, u, v, alpha=alpha, backend="threads").values
    assert (abs(found - terms.sum(1)) <= 32 * np.finfo(dtype).eps * abs(terms).sum(1)).all()


def test_wide_indices_and_live_values(cores, rng, monkeypatch):
    monkeypatch.setattr(dtypes, "_MOST_IN_INT32", 0)
    source = with_row_lengths(rng, SKEWED, 3000).T.tocsr()
    a, x = plait.matrix(source).with_values(source.data), random_values(rng, 3000)
    assert a.indices.dtype == np.int64
    plan = THREADS.plan(a.T, x)
    source.data *= 3
    assert_product(plan(x), source.T, x)
    found = plait.sampled_multiply(a, x[:, None], np.ones((1, a.shape[1])), backend="threads")
    assert (found.values == x[a.row_indices]).all()


@pytest.mark.parametrize("width", [(), (5,)])
def test_the_bits_do_not_depend_on_the_threads(cores, rng, width):
    source, x = with_row_lengths(rng, SKEWED, 3000, "float32"), random_values(rng, (3000, *width), "float32")
    results = set()
    for count in (1, 2, 3, 16, 2):
        cores(count)
        results.add(THREADS.multiply(source, x, deterministic=True).tobytes())
    assert len(results) == 1


def test_callers_share_the_workers_awake_or_asleep(cores, rng):
    source = with_row_lengths(rng, SKEWED, 3000)
    plan = THREADS.plan(source, np.ones(3000))
    once = plan(np.ones(3000))

    def is_right(number):
        time.sleep(0.002 * (number % 16 < 4))
        return (plan(np.full(3000, 2.0 ** (number % 50))) == once * 2.0 ** (number % 50)).all()

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(is_right, range(400)))


def test_it_works_when_no_thread_can_start(cores, rng, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool._dismiss()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    source, x = with_row_lengths(rng, SKEWED, 3000), random_values(rng, 3000)
    assert_product(THREADS.multiply(source, x), source, x)
    assert not workers()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_both_sides_of_a_fork_have_workers(cores, rng):
    x = random_values(rng, 3000)
    plan = THREADS.plan(with_row_lengths(rng, SKEWED, 3000), x)
    before = plan(x)
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            os._exit(0 if (plan(x) == before).all() and len(workers()) == 4 else 1)
        finally:
            os._exit(2)
    assert (plan(x) == before).all() and len(workers()) == 4
    assert os.waitpid(child, 0)[1] == 0


def test_threads_that_are_only_greenlets_leave_the_work_to_the_caller(cores, rng, monkeypatch):
    pool._dismiss()
    monkeypatch.setattr(threading, "get_native_id", lambda: 1)  # as under gevent
    source, x = with_row_lengths(rng, SKEWED, 3000), random_values(rng, 3000)
    assert_product(THREADS.multiply(source, x), source, x)
    for worker in workers():
        worker.join(10)
    assert not workers()
    pool._dismiss()


def test_a_later_process_needs_no_numba_and_ends_cleanly():
    THREADS.multiply(plait.matrix(SMALL), SMALL_X)
    program = """
import sys, numpy, plait
print(plait.multiply(plait.matrix(numpy.ones((300, 300))), numpy.ones(300), backend="threads").sum())
print("numba" in sys.modules)
"""
    assert run_python(program).split() == ["90000.0", "False"]


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_bad_cache_only_costs_time(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    if fault == "damaged":
        code._load(pool.SERVE)
        (file,) = (tmp_path / "cache").iterdir()
        file.write_bytes((whole := file.read_bytes())[:-9])
    else:
        (tmp_path / "cache").touch()
    assert code._load(pool.SERVE)
    assert fault == "unwritable" or file.stat().st_size > len(whole) - 9
