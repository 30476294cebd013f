import importlib
import os
import sys
from types import SimpleNamespace

import pytest

from plait._runtime.host import control_groups, launcher
from plait._runtime.host import thread_limits as limits


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch, tmp_path):
    for variable in (*limits._THREAD_VARIABLES, *launcher.VARIABLES):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(limits, "_cores", lambda process=0: 16)
    monkeypatch.setattr(control_groups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(control_groups, "_GROUPS", tmp_path)
    forget()
    yield
    forget()


def forget():
    control_groups.core_quota.cache_clear()
    limits._share_of_a_rank.cache_clear()


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 16),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "64"}, 16),
        ({"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "6"}, 6),
        ({"OMP_NUM_THREADS": "0", "NUMBA_NUM_THREADS": "many"}, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 5),
        ({"MPI_LOCALNRANKS": "32"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 4),
        ({"MPI_LOCALNRANKS": "8", "SLURM_STEP_TASKS_PER_NODE": "1"}, 2),
        ({"MPI_LOCALNRANKS": "8", "OMP_NUM_THREADS": "4"}, 4),
    ],
)
def test_the_environment(monkeypatch, variables, count):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert limits.thread_count() == count


@pytest.mark.parametrize(("bound_to", "count"), [(1, 1), (4, 4), (8, 4)])
def test_a_bound_rank_shares_its_launchers_cores(monkeypatch, bound_to, count):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
    monkeypatch.setattr(limits, "_cores", lambda process=0: 16 if process == os.getppid() != 0 else bound_to)
    monkeypatch.setattr(os, "getppid", lambda: 7)
    assert limits.thread_count() == count


@pytest.mark.parametrize(
    ("own", "files", "count"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/elsewhere", {"cpu.max": "200000 100000"}, 2),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "10000"}, 5),
        ("5:cpuset:/\n4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_control_groups_quota(tmp_path, own, files, count):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert limits.thread_count() == count


def test_numbas_setting(monkeypatch):
    numba = pytest.importorskip("numba")
    parallel = importlib.import_module("numba.np.ufunc.parallel")
    assert hasattr(parallel, "_is_initialized") and numba.get_num_threads is parallel.get_num_threads
    # The real call would start Numba's pool for all later tests.
    monkeypatch.setitem(
        sys.modules, parallel.__name__, SimpleNamespace(_is_initialized=True, get_num_threads=lambda: 3)
    )
    assert limits.thread_count() == 3


def test_threadpoolctl():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    assert limits.thread_count() == 16
    with threadpoolctl.threadpool_limits(3):
        assert limits.thread_count() == 3
    assert limits.thread_count() == 16
