"""Starts MPI jobs. The tests in on_ranks/ run within them, on every rank."""

import re

import pytest

from tests.distributed.launching import ROOT, on_ranks, printed_on_ranks
from tests.helpers import run_python


@pytest.mark.parametrize(
    ("ranks", "marks"),
    [
        *((ranks, "not gpu") for ranks in (1, 2, 3)),
        *(pytest.param(ranks, "gpu", marks=pytest.mark.gpu) for ranks in (1, 2, 3)),
    ],
)
def test_the_suite_on_ranks(ranks, marks):
    files = sorted(ROOT.glob("tests/distributed/on_ranks/check_*.py"))
    printed = printed_on_ranks(ranks, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *files)
    assert len(re.findall(r"\d+ passed", printed)) == ranks


def test_uncaught_bad_input_on_one_rank_ends_the_job():
    program = """
import numpy as np
from plait import distributed
A = distributed.matrix(np.eye(4)[distributed.share(4)])
A @ np.ones(2 + A.comm.rank)
"""
    finished = on_ranks(2, "-c", program)
    assert finished.returncode and "on rank 1: x has shape (3,)" in finished.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_conjugate_gradient_example(device):
    one, three = (printed_on_ranks(ranks, "examples/distributed_cg.py", 12, device) for ranks in (1, 3))
    pattern = rf"on {device}.*: (\d+) iterations, largest error (\S+)"
    (count, error), (other_count, other_error) = (re.search(pattern, each).groups() for each in (one, three))
    assert abs(int(count) - int(other_count)) <= 1 and max(float(error), float(other_error)) < 1e-6


def test_without_mpi4py_it_imports_and_a_call_says_what_to_install():
    program = """
import sys
sys.modules["mpi4py"] = sys.modules["threadpoolctl"] = None
import plait
try:
    plait.distributed.share(4)
except ImportError as error:
    print(isinstance(error, plait.PlaitError), error)
"""
    assert re.match(r"True .*pip install '\.\[mpi\]'", run_python(program))
