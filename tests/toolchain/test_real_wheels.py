"""NVIDIA's own wheels, which `make libraries` installs. None of this needs a GPU."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from plait import toolchain
from tests.helpers import run_python
from tests.toolchain.test_locate_command import EXAMPLE, plait_program

INSTALLED = {each.name: each.version for each in importlib.metadata.distributions()}
CUDA = next((cuda for cuda in (13, 12) if f"cutensornet-cu{cuda}" in INSTALLED), None)
pytestmark = pytest.mark.skipif(not CUDA and not os.environ.get("PLAIT_REQUIRE_WHEELS"), reason="needs a tensor extra")
seen_by_pathfinder = pytest.mark.skipif(
    not Path(sysconfig.get_path("purelib"), "cuquantum").is_dir(), reason="cuda-pathfinder looks only in site-packages"
)


@pytest.mark.parametrize("name", ["cutensor", "cutensornet"])
def test_loaded_and_asked_its_version(name):
    program = f"""
import ctypes, json
from plait import toolchain
best = toolchain.locate({name!r})[0]
before = "libcutensor" in open("/proc/self/maps").read()
loaded = toolchain.load_nvidia_dynamic_lib({name!r})
answer = ctypes.CDLL(loaded.abs_path, handle=loaded._handle_uint).{name}GetVersion()
print(json.dumps([before, loaded.abs_path == best.path, loaded.cuda_major, str(loaded.version), answer, best.gpus]))"""
    before, is_best, cuda, version, answer, gpus = json.loads(run_python(program))
    assert (before, is_best, cuda) == (False, True, CUDA)
    assert INSTALLED[f"{name}-cu{CUDA}"].startswith(version)
    assert version.startswith(f"{answer // 10000}.{answer // 100 % 100}.")
    assert "sm_80" in gpus
    assert Path(toolchain.find_nvidia_header_directory(name), f"{name}.h").is_file()


@seen_by_pathfinder
@pytest.mark.parametrize("name", ["cutensorMg", "cutensornet", "cusparse", "nvrtc", "curand", "cusolverMg", "cudart"])
def test_the_same_file_as_cuda_pathfinder(name):
    program = f"import {{}} as m; got = m.load_nvidia_dynamic_lib({name!r}); print(got.abs_path, got.found_via)"
    assert run_python(program.format("plait.toolchain")) == run_python(program.format("cuda.pathfinder"))


@seen_by_pathfinder
def test_the_same_headers_as_cuda_pathfinder():
    from cuda import pathfinder

    for name in ("cutensor", "cutensornet", "cusparse", "cublas", "cudart", "cccl", "nvrtc", "nvjitlink"):
        ours, theirs = (module.locate_nvidia_header_directory(name) for module in (toolchain, pathfinder))
        assert vars(ours) == vars(theirs)


def test_the_doctor_finds_no_problem():
    done = subprocess.run([sys.executable, "-m", "plait", "doctor", "--no-trial"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cmake_example(tmp_path):
    if not {"nvidia-cuda-crt", "nvidia-cuda-nvcc-cu12"} & INSTALLED.keys():
        pytest.skip("the runtime's headers need those of the compiler")
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DPLAIT={plait_program(tmp_path)}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    _, headers, _, library = subprocess.check_output([tmp_path / "print_version"], text=True).split()
    assert headers == f"{library},"
