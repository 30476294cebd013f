"""Starts MPI jobs. The tests in on_ranks/ run within them, on every rank."""

import ctypes
import re
import shutil
import subprocess

import pytest

from plait.distributed._ranks.exchange import reads_gpu_memory
from tests.distributed.launching import ROOT, on_ranks, printed_on_ranks
from tests.helpers import run_python


@pytest.mark.parametrize(
    ("ranks", "marks"),
    [
        *(pytest.param(ranks, "not gpu", marks=[pytest.mark.slow] * (ranks != 2)) for ranks in (1, 2, 3)),
        *(pytest.param(ranks, "gpu", marks=pytest.mark.gpu) for ranks in (1, 2, 3)),
    ],
)
def test_the_suite_on_ranks(ranks, marks):
    files = sorted(ROOT.glob("tests/distributed/on_ranks/check_*.py"))
    printed = printed_on_ranks(ranks, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *files)
    assert len(re.findall(r"\d+ passed", printed)) == ranks


WITH_A_MATRIX = """
import sys
import numpy as np
from mpi4py import MPI
import plait
from plait import distributed
A, x, rank = distributed.matrix(np.eye(4)[distributed.share(4)]), np.ones(2), MPI.COMM_WORLD.rank
"""
NO_MATRIX_WHILE_THE_OTHER_WAITS_ELSEWHERE = """
distributed._ranks.job.PATIENCE_SECONDS = 0.1
B = distributed.matrix(np.eye(4)[A.own_rows], comm=A.comm.Dup())
distributed.multiply(None if rank else B, x)
"""


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("A @ np.ones(2 + rank)", "on rank 1: x has shape (3,)"),
        ("A.comm.allreduce(1 / rank)", "ZeroDivisionError"),
        ("rank or A @ x", "needs rank 1, which has ended its program"),
        (NO_MATRIX_WHILE_THE_OTHER_WAITS_ELSEWHERE, "rank 1: distributed.multiply takes a DistributedMatrix"),
    ],
    ids=["bad input", "an error in the program", "a skipped call", "no matrix"],
)
def test_an_uncaught_mistake_of_one_rank_ends_the_job(program, message):
    finished = on_ranks(2, "-c", WITH_A_MATRIX + program)
    assert finished.returncode and message in finished.stderr


def test_the_runner_of_mpi4py_still_ends_the_job_at_an_exit_with_a_status():
    program = WITH_A_MATRIX + "sys.exit(3) if rank else A.comm.Barrier()"
    assert on_ranks(2, "-m", "mpi4py", "-c", program).returncode == 3


def test_a_skipped_call_on_another_communicator_ends_the_job_under_that_runner():
    program = "B = distributed.matrix(np.eye(4)[A.own_rows], comm=A.comm.Dup()); rank or B @ x"
    finished = on_ranks(2, "-m", "mpi4py", "-c", WITH_A_MATRIX + program)
    assert finished.returncode and "needs rank 1, which has ended its program" in finished.stderr


def test_an_exit_handler_may_still_make_calls():
    program = "import atexit; atexit.register(lambda: print(f'sum {(A @ x).sum()}'))" + WITH_A_MATRIX
    assert printed_on_ranks(2, "-c", program).count("sum 2.0") == 2


def test_calls_after_a_rank_has_finalized_mpi_raise_on_both_sides():
    program = """
if rank:
    MPI.Finalize()
for call in lambda: A @ x, lambda: distributed.einsum("i", x):
    try:
        call()
    except plait.PlaitError as error:
        print(error)
"""
    printed = printed_on_ranks(2, "-c", WITH_A_MATRIX + program)
    assert printed.count("needs rank 1") == printed.count("MPI has been finalized") == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_conjugate_gradient_example(device):
    printed = printed_on_ranks(3, "examples/distributed_cg.py", 12, device)
    assert float(re.search(rf"on {device}.*: info 0, largest error (\S+)", printed)[1]) < 1e-6


@pytest.mark.parametrize(
    ("built_in", "variable", "expected"),
    [(None, None, False), (0, None, False), (1, None, True), (1, 0, False), (1, 1, True), (0, 1, False)],
)
def test_cuda_support_counts_only_if_it_is_built_in_and_switched_on(tmp_path, built_in, variable, expected):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source = "int MPI_Init;"
    source += "" if built_in is None else f"int MPIX_Query_cuda_support(void) {{ return {built_in}; }}"
    source += "" if variable is None else f"_Bool opal_cuda_support = {variable};"
    library = tmp_path / "libmpi.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    assert reads_gpu_memory(ctypes.CDLL(library)) is expected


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
