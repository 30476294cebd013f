from contextlib import ExitStack

import numpy as np
import pytest
import scipy.sparse

import plait
from benchmarks import resident
from benchmarks.costs import plan_costs
from benchmarks.resident import ResidentProduct, ResidentSampledProduct, csr_bytes, repeated
from benchmarks.sliced_ell import BARE_SELL, sliced_ell
from plait._bench.case import on_host
from plait._bench.contenders import GPU_BASELINES, PLAN, Contender
from plait._bench.matrices import poisson7
from plait._bench.measure import Pace, measure
from plait._bench.workload import Unfit
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.places import Place
from tests.helpers import random_sparse

ONCE = Pace(1e-9, 1e-9, rounds=1)
KINDS = [(ResidentProduct, None), (ResidentProduct, 8), (ResidentSampledProduct, 32)]


@pytest.fixture
def here(place):
    return Place.on(resolve_device(place.device, CPU))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("kind", "columns"), KINDS)
def test_the_check_finds_one_wrong_element(place, rng, monkeypatch, kind, columns, dtype):
    monkeypatch.setattr(resident, "_BLOCK_ELEMENTS", 48)
    case = kind("", plait.matrix(random_sparse(rng, (70, 50), dtype), device=place.device), columns)
    result = kind.function(*case.operands)
    assert case.check(result, is_plait=True).is_correct
    for change in (1e5 * np.finfo(dtype).eps, np.nan):
        wrong = result.values.copy() if case.has_sparse_result else result.copy()
        wrong.reshape(-1)[-1] += change
        assert not case.check(result.with_values(wrong) if case.has_sparse_result else wrong, is_plait=True).is_correct


def test_a_contender_neither_gains_from_the_one_before_nor_stops_the_rest(place, rng):
    def idle(case, cleanup):
        result = case.poisoned_result()
        return lambda: result, ""

    case = ResidentProduct("", plait.matrix(random_sparse(rng, (70, 50)), device=place.device))
    contenders = [Contender("fails", lambda case, cleanup: 1 / 0), PLAN, Contender("idle", idle)]
    assert [result.correct for result in measure(case, contenders, ONCE)] == [None, True, False]


def test_a_failure_of_the_whole_case_names_the_first_to_drop_out(rng):
    def faults(case, cleanup: ExitStack):
        cleanup.callback(lambda: 1 / 0)
        raise RuntimeError("illegal address")

    case = ResidentProduct("", plait.matrix(random_sparse(rng, (70, 50))))
    with pytest.raises(ZeroDivisionError, match="faults: RuntimeError: illegal address"):
        measure(case, [PLAN, Contender("faults", faults)], ONCE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("kind", "columns"), KINDS)
def test_bare_cusparse(rng, kind, columns, dtype):
    case = kind("", plait.matrix(random_sparse(rng, (70, 50), dtype), device="cuda"), columns)
    results = measure(case, GPU_BASELINES[case.operation] + [BARE_SELL] * (not columns), ONCE)
    assert results and all(result.correct for result in results), results


def test_sliced_ell(place, here):
    rows, columns = [0, 0, *range(2, 33), *[64] * 2], [1, 3, *[2] * 31, 0, 3]
    source = scipy.sparse.csr_array((np.arange(1.0, 36), (rows, columns)), shape=(65, 4))
    offsets, columns, values = map(on_host, sliced_ell(here, plait.matrix(source[:33], device=place.device)))
    assert offsets.tolist() == [0, 64, 96]
    assert columns.tolist() == [1, -1, *[2] * 30, 3, *[-1] * 31, 2, *[-1] * 31]
    assert values.tolist() == [1, 0, *range(3, 33), 2, *[0] * 31, 33, *[0] * 31]
    with pytest.raises(Unfit, match=r"4\.6 times the entries"):
        sliced_ell(here, plait.matrix(source, device=place.device))


def test_a_repeated_matrix_keeps_the_pattern_and_has_values_that_all_differ(rng, here):
    block = random_sparse(rng, (7, 5), "complex128")
    tiled = repeated(here.xp, plait.matrix(block), size=3 * block.nnz / 50e6).to_scipy()
    expected = scipy.sparse.block_diag([block] * 3, format="csr")
    assert (tiled.shape, tiled.dtype, len({*tiled.data})) == ((21, 15), np.float64, expected.nnz)
    assert np.array_equal(tiled.indptr, expected.indptr) and np.array_equal(tiled.indices, expected.indices)


def test_costs_leave_the_matrix_as_it_was(here):
    case = ResidentProduct("", poisson7(here.xp, 0.01))
    costs = plan_costs(case, tune=False)
    assert costs.follows_new_values
    assert case.check(plait.multiply(*case.operands), is_plait=True).is_correct
    if here.gpu:
        assert costs.workspace_bytes <= costs.peak_bytes < 100 * csr_bytes(case.matrix)
    else:
        assert costs.peak_bytes is None
