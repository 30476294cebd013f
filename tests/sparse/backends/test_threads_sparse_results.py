"""The threads' sums and sparse products, where the shared suite's small matrices do not reach."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._backends.threads import board, pool, sparse_product
from plait._runtime.numbers import sparse_types
from tests.helpers import Target, both_ways, random_values, refused, with_row_lengths

pytest.importorskip("numba")
THREADS = Target("threads")


def banded(rng):
    """Gives a grid whose rows mostly repeat the one above, but for some entries that are moved or left out."""
    line = scipy.sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(40, 40))
    grid = scipy.sparse.kronsum(line, line, format="coo")
    grid.col[rng.choice(grid.nnz, 30)] //= 2
    kept = rng.random(grid.nnz) > 0.005
    return scipy.sparse.csr_array((grid.data[kept], (grid.row[kept], grid.col[kept])), grid.shape)


MATRICES = {
    "banded": banded,
    "blocks": lambda rng: scipy.sparse.kron(with_row_lengths(rng, [3, 0, 5] * 40, 120), np.ones((3, 3)), format="csr"),
    "wide band": lambda rng: scipy.sparse.diags_array([1.0] * 81, offsets=range(-40, 41), shape=(300, 300)).tocsr(),
    "skewed": lambda rng: with_row_lengths(
        rng, [0, 0, 9000, 1, 513, *[0] * 995, *[7, 0, 17, 2] * 1999, 0, 0, 0, 0], 9000
    ),
}


def with_values(rng, source):
    """Gives it values of which some cancel, and some show the order of a sum."""
    source.data = np.where(rng.random(source.nnz) < 0.5, rng.integers(-1, 2, source.nnz), rng.random(source.nnz))
    return source


def assert_exactly(found, operation, a, b):
    """SciPy adds the terms in the same order, but drops the zeros, which ones in place of the values bring back."""
    ones = (scipy.sparse.csr_array((np.ones(each.nnz), each.indices, each.indptr), each.shape) for each in (a, b))
    apply = (lambda x, y: x + y) if operation is plait.add else (lambda x, y: x @ y)
    pattern = apply(*ones).sorted_indices()
    np.testing.assert_array_equal(found.indptr, pattern.indptr)
    np.testing.assert_array_equal(found.indices, pattern.indices)
    assert found._view.storage.pattern.longest_row == np.diff(pattern.indptr).max()
    assert abs(found.to_scipy() - apply(a, b)).max() < 1e-13


@pytest.fixture
def stages(monkeypatch):
    """Lists the stage of each run of a kernel."""
    seen, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda function, job, *rest: seen.append(job.stage) or run(function, job, *rest))
    return seen


@pytest.mark.parametrize("operation", [plait.add, plait.multiply])
@pytest.mark.parametrize("name", MATRICES)
def test_any_number_of_threads_gives_the_same_right_result(cores, rng, monkeypatch, operation, name):
    monkeypatch.setattr(sparse_product, "_TERMS_A_TASK", 500)
    monkeypatch.setattr(sparse_product, "_TERMS_A_RUN", 5000)
    a, b = (with_values(rng, MATRICES[name](rng)) for _ in range(2))
    results = set()
    for count in (1, 2, 7):
        cores(count)
        for planned in (False, True):
            found = THREADS.run(planned, operation, plait.matrix(a), plait.matrix(b))
            results.add((found.indptr.tobytes(), found.indices.tobytes(), (found.values + 0).tobytes()))
    assert len(results) == 1
    assert_exactly(found, operation, a, b)


@both_ways
@pytest.mark.parametrize("columns", [400, 100_000, 12_000_000], ids=["dense", "scattered", "far apart"])
def test_rows_of_every_length_are_sorted(rng, planned, columns):
    lengths = [*range(20), *range(30, 35), *range(62, 67), *range(126, 131), 200, 399]
    chosen = np.concatenate([rng.choice(columns, length, replace=False) for length in lengths])
    ends = np.cumsum([0, *lengths])
    a = scipy.sparse.csr_array((random_values(rng, len(chosen)), np.arange(len(chosen)), ends))
    b = scipy.sparse.csr_array((np.ones(len(chosen)), chosen, np.arange(len(chosen) + 1)), (len(chosen), columns))
    # An unused row keeps the empty columns from being left out.
    filler = scipy.sparse.csr_array(
        (np.ones(columns // 16), np.arange(columns // 16), [0, columns // 16]), (1, columns)
    )
    a.resize(a.shape[0], a.shape[1] + 1)
    found = THREADS.run(planned, plait.multiply, a, scipy.sparse.vstack([b, filler], format="csr"))
    order = np.lexsort((chosen, np.repeat(np.arange(len(lengths)), lengths)))
    assert (found.indices == chosen[order]).all() and (found.values == a.data[order]).all()


@pytest.mark.parametrize("sampled_rows", [0, 1, 40], ids=["far too low", "too low", "far too high"])
def test_a_wrong_guess_of_the_size_changes_nothing(cores, rng, stages, sampled_rows):
    cores(1)
    lengths = np.full(1000, 8)
    lengths[:: sparse_product._row_step(1000)] = sampled_rows
    a, b = with_row_lengths(rng, lengths, 1000), with_row_lengths(rng, [10] * 1000, 1000)
    found = THREADS.run(False, plait.multiply, a, b)
    assert_exactly(found, plait.multiply, a, b)
    assert stages == [board.SAMPLE, board.BOTH, *[board.COUNT, board.BOTH] * (sampled_rows < 8)]
    values = found._view.storage.values
    assert len(values if values.base is None else values.base) < 2 * found.nnz


def test_python_can_interrupt_a_long_product(cores, rng, monkeypatch, stages):
    def interrupt(function, job, *rest):
        if stages.count(board.BOTH) == 3:
            raise KeyboardInterrupt
        run(function, job, *rest)

    cores(2)
    source, run = with_row_lengths(rng, [30] * 1000, 1000), pool.run
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sparse_product, "_TERMS_A_RUN", 20_000)
        patch.setattr(pool, "run", interrupt)
        THREADS.run(False, plait.multiply, source, source)
    assert stages.count(board.COUNT) > 5
    assert_exactly(THREADS.run(False, plait.multiply, source, source), plait.multiply, source, source)


@both_ways
@pytest.mark.parametrize("operation", [plait.add, plait.multiply])
def test_a_result_that_outgrows_its_operands_indices(cores, rng, monkeypatch, planned, operation):
    a, b = (with_row_lengths(rng, [10] * 200, 200) for _ in range(2))
    operands = plait.matrix(a), plait.matrix(b)
    monkeypatch.setattr(sparse_types, "_MOST_IN_INT32", 2500)
    for count in (1, 3):
        cores(count)
        found = THREADS.run(planned, operation, *operands)
        assert (operands[0].indices.dtype, found.indptr.dtype, found.indices.dtype) == (np.int32, np.int64, np.int64)
        assert_exactly(found, operation, a, b)


@both_ways
def test_a_limit_leaves_fewer_threads_or_refuses(cores, rng, planned):
    a, limit = plait.matrix(source := with_row_lengths(rng, [10] * 5000, 5000)), 400_000
    THREADS.run(planned, plait.multiply, a, a)
    tracemalloc.start()
    try:
        found = THREADS.run(planned, plait.multiply, a, a, memory_limit=limit)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held > 10 * limit and peak - held < limit
    assert_exactly(found, plait.multiply, source, source)
    with refused(MemoryError, "memory_limit=100000"):
        THREADS.run(planned, plait.multiply, a, a, memory_limit=100_000)


def test_plain_calls_take_loaded_kernels_with_no_choice(rng, monkeypatch):
    first, second = (with_row_lengths(rng, [3] * 20, 20) for _ in range(2))
    a, b = plait.matrix(first), plait.matrix(second)
    THREADS.run(False, plait.add, a, b), THREADS.run(False, plait.multiply, a, b)
    assert_exactly((2 * a) @ -b, plait.multiply, 2 * first, -second)
    assert_exactly(2 * a - 3 * b, plait.add, 2 * first, -3 * second)
    assert_exactly(a + 1j * b, plait.add, first, 1j * second)
    monkeypatch.setattr("plait._execution.choice.choose", None)
    assert_exactly(a - b, plait.add, first, -second)
    assert_exactly(a + a, plait.add, first, first)
    assert_exactly(a @ b, plait.multiply, first, second)
    assert_exactly(plait.multiply(b, a), plait.multiply, second, first)


@both_ways
@pytest.mark.parametrize("operation", [plait.add, plait.multiply])
def test_strided_values_and_complex_factors(cores, rng, planned, operation):
    sources = [with_row_lengths(rng, [6] * 300, 300, "complex128") for _ in range(2)]
    a, b = (plait.matrix(each).with_values(np.repeat(each.data, 2)[::2]) for each in sources)
    expected = 2j * sources[0] + sources[1] if operation is plait.add else 2j * sources[0] @ sources[1]
    assert abs(THREADS.run(planned, operation, a, b, alpha=2j).to_scipy() - expected).max() < 1e-13
