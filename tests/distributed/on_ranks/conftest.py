"""These files are named check_*, so that pytest collects them only where tests/distributed/test_ranks.py names them."""

import sys

import pytest


@pytest.fixture
def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def pytest_runtest_logreport(report):
    if report.failed:  # the other ranks would wait for this one
        from mpi4py import MPI

        print(f"rank {MPI.COMM_WORLD.rank}: {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        MPI.COMM_WORLD.Abort(1)
