import os

import pytest

import plait
from tests.helpers import SMALL, refused, run_python

WITHOUT_A_GPU = """
import plait
try:
    plait.matrix([[2.0]], device="cuda")
except RuntimeError as error:
    print(isinstance(error, plait.PlaitError), error)
a = plait.matrix([[2.0]], device="auto")
print(a.device, a @ [3.0])
"""


def test_no_gpu():
    error, result = run_python(WITHOUT_A_GPU, os.environ | {"CUDA_VISIBLE_DEVICES": ""}).splitlines()
    assert error.startswith("True a GPU was asked for, but")
    assert result == "cpu [6.]"


def test_no_cupy():
    error, result = run_python("import sys; sys.modules['cupy'] = None" + WITHOUT_A_GPU).splitlines()
    assert error.startswith("True a GPU was asked for, but CuPy is not installed")
    assert "cu13" in error
    assert result == "cpu [6.]"


def test_importing_loads_nothing_heavy():
    heavy = "print([name for name in ('numpy', 'scipy', 'cupy', 'cuda', 'torch', 'nvmath') if name in sys.modules])"
    assert run_python(f"import sys, plait, plait.toolchain; {heavy}") == "[]\n"
    assert run_python(f"import sys, plait; plait.matrix([[1]]) @ [1]; {heavy}") == "['numpy', 'scipy']\n"


def test_every_public_name_exists():
    assert all(getattr(plait, name) for name in plait.__all__)
    assert not hasattr(plait, "import_module")


@pytest.mark.gpu
def test_device_names():
    assert {plait.matrix(SMALL, device=name).device for name in ("cuda", "cuda:0", "auto")} == {"cuda:0"}
    with refused(RuntimeError, "cuda:99 was asked for"):
        plait.matrix(SMALL, device="cuda:99")


@pytest.mark.gpu
def test_without_cusparse_it_declines_and_native_runs():
    program = """
import plait
plan = plait.plan(plait.multiply, plait.matrix([[2.0]], device="cuda"), [3.0])
print(plan([3.0]), plan.explain())
"""
    output = run_python(program, os.environ | {"PLAIT_CUSPARSE_PATH": "/no/such/libcusparse.so"})
    assert output.startswith("[6.]")
    assert "cusparse: declined: " in output
    assert "/no/such/libcusparse.so" in output
