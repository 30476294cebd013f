"""A sparse product that cannot fit is refused before all its entries are counted."""

import re

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait._backends.native.sparse_results import patterns as native
from plait._backends.scipy import product as on_host
from plait._backends.threads import pool, sparse_product
from plait._matrix.pattern import Pattern
from plait._problems import room
from plait._problems.sparse_results import ProductProblem
from plait._runtime.devices import open_gpu
from plait._runtime.places import Place
from tests.conftest import needs_numba
from tests.helpers import both_ways, host, listed, random_sparse, refused


def arrow(size):
    """Its first row and column are full, so its square is dense."""
    every, first = np.arange(size), np.zeros(size, int)
    return scipy.sparse.coo_array((np.ones(2 * size), (np.r_[every, first], np.r_[first, every]))).tocsr()


def many_short_rows(rows, width):
    """Each row of their product joins all rows of the second, so the lower bound is a twentieth of the truth."""
    b = scipy.sparse.csr_array((np.ones(width), np.arange(width), np.arange(21) * (width // 20)))
    return scipy.sparse.csr_array(np.ones((rows, 20))), b


def problem_for(place, a, b, limit=None):
    patterns = (Pattern.of(each.shape, *map(place.xp.asarray, (each.indptr, each.indices))) for each in (a, b))
    return ProductProblem(place, a.dtype, False, *patterns, limit)


def entries_in(caught):
    return int(re.search(r"at least (\d+) entries", str(caught.value))[1])


@pytest.fixture
def leave_free(monkeypatch):
    """Pretends that only so many bytes are free."""

    def leave(nbytes, gpu=None):
        monkeypatch.setattr(room, "_SOON_COUNTED_BYTES", 0)
        monkeypatch.setattr(room, "available_host_bytes", lambda: nbytes)
        if gpu:
            monkeypatch.setattr(gpu, "free_bytes", lambda: nbytes, raising=False)

    return leave


@pytest.fixture
def nothing_granted(monkeypatch):
    monkeypatch.setattr(room.Room, "_allocator_grants", lambda self, needed: False)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("emulated_gpu") if request.param == "emulated" else open_gpu(0)


@both_ways
def test_a_full_row_and_column_are_refused_with_no_count(place, monkeypatch, planned):
    monkeypatch.setattr(on_host, "kernels", None)
    monkeypatch.setattr(native, "launch", None)
    a = place.matrix(arrow(10**6))
    with refused(MemoryError, r"1000000 x 1000000 product has at least 1000000000000 entries.*A @ \(B @ x\)"):
        place.run(planned, plait.multiply, a, a.T)


def test_the_operator_and_einsum_refuse_it_too(leave_free):
    leave_free(64 * 10**9)
    a = plait.matrix(arrow(100_000))
    for attempt in (lambda: a @ a, lambda: plait.einsum("ij,jk->ik", a, a)):
        with refused(MemoryError, "at least 10000000000 entries, which need 160 GB, but 64 GB is available on cpu"):
            attempt()


def test_a_result_that_just_fits_is_computed(leave_free):
    a = plait.matrix(source := arrow(600))
    leave_free(600 * 600 * 12)
    assert abs((a @ a).to_scipy() - source @ source).max() == 0
    leave_free(600 * 600 * 12 - 1)
    with refused(MemoryError, "at least 360000 entries"):
        a @ a


@given(
    shape=st.tuples(*[st.integers(0, 20)] * 3),
    density=st.sampled_from([0, 0.05, 0.3, 1]),
    limit=st.sampled_from([None, 1, 200, 10**6]),
)
def test_the_bounds_enclose_the_count(shape, density, limit):
    rng = np.random.default_rng(shape)
    a, b = (abs(random_sparse(rng, own, density=density)) for own in (shape[:2], shape[1:]))
    problem, met = problem_for(Place(), a, b, limit), (a.toarray() != 0) * np.diff(b.indptr)
    assert room.fewest_entries(problem) == met.max(axis=1, initial=0).sum() <= (a @ b).nnz
    assert problem.most_terms >= met.sum() and (limit in (1, 200) or problem.most_terms == met.sum())


def test_the_bounds_on_a_gpu(gpu):
    problem = problem_for(Place(gpu), arrow(5000), arrow(5000), limit=2**17)
    assert (room.fewest_entries(problem), problem.most_terms) == (5000**2, 5000**2 + 4999)


@pytest.mark.parametrize("empty_rows", [0, 100_000], ids=["even", "most rows of B empty"])
@pytest.mark.parametrize("backend", ["scipy", pytest.param("threads", marks=needs_numba)])
def test_the_host_stops_counting_once_the_total_is_too_large(leave_free, monkeypatch, backend, empty_rows):
    a, b = many_short_rows(5000, 20_000)
    a.resize(5000, 20 + empty_rows)
    b.resize(20 + empty_rows, 20_000)
    leave_free(12 * 6_000_000)
    monkeypatch.setattr(sparse_product, "_TERMS_A_RUN", 100_000)
    monkeypatch.setattr(pool, "thread_count", lambda: 2)
    with pytest.raises(MemoryError) as caught:
        plait.multiply(a, b, backend=backend)
    assert 6_000_000 < entries_in(caught) < 8_000_000


def test_native_counts_in_batches_and_stops_once_the_total_is_too_large(gpu, leave_free, nothing_granted, monkeypatch):
    monkeypatch.setattr(native, "_TERMS_A_BATCH", 1000)
    monkeypatch.setattr(native, "_FEWEST_ROWS_A_BATCH", 7)
    leave_free(4 * 2000, gpu)
    with refused(MemoryError, "at least 2800 entries"):
        native.sparse_product(problem_for(Place(gpu), *many_short_rows(100, 200)))

    a = abs(random_sparse(np.random.default_rng(0), (40, 40)))
    found, expected = native.sparse_product(problem_for(Place(gpu), a, a)).pattern, (a @ a).sorted_indices()
    assert [listed(each) for each in found.csr] == [expected.indptr.tolist(), expected.indices.tolist()]


@pytest.mark.gpu
def test_cusparse_stops_counting_once_the_total_is_too_large(monkeypatch, nothing_granted):
    monkeypatch.setattr(room.Room, "_fits", lambda self, entries: entries <= 600_000)
    a, b = (plait.matrix(each, device="cuda") for each in many_short_rows(5000, 2000))
    with pytest.raises(MemoryError) as caught:
        plait.multiply(a, b, backend="cusparse", memory_limit=20_000_000)
    assert 600_000 < entries_in(caught) < 1_000_000


def test_an_allocator_that_has_more_than_is_free_is_believed(gpu, leave_free):
    leave_free(1000, gpu)
    problem = problem_for(Place(gpu), arrow(50), arrow(50))
    room.Room(problem, with_values=True).check_patterns()
    assert host(native.sparse_product(problem).pattern.indptr)[-1] == 2500
    with refused(MemoryError, "available on cuda:0"):
        room.Room(problem).require(2**56)
