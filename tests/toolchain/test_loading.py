"""Loading, on stand-in libraries and in child processes, since a process cannot unload one."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from plait import toolchain
from tests.helpers import refused, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")

CU12, CU13 = "site/nvidia/cusparse/lib", "site/nvidia/cu13/lib"


def build(folder, file, source, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{file}", "-o", folder / file, "-x", "c", "-", *flags]
    subprocess.run(command, input=source.encode(), check=True)
    return folder / file


def cusparse(folder, minor, *flags):
    source = f"int cusparseGetProperty(int part, int* n) {{ *n = part == 0 ? 12 : part == 1 ? {minor} : 3; return 0; }}"
    return build(folder, "libcusparse.so.12", source, *flags)


@pytest.fixture
def load(tmp_path):
    def in_child(cuda, before="", **variables):
        program = f"""
import ctypes, json, sys
from plait import toolchain
sys.path[:] = [{str(tmp_path / "site")!r}] + [entry for entry in sys.path if "-packages" not in entry]
{before}
try:
    loaded = toolchain.load_nvidia_dynamic_lib("cusparse", cuda={cuda})
    assert loaded is toolchain.load_nvidia_dynamic_lib("cusparse", cuda={cuda})
    print(json.dumps([loaded.abs_path, str(loaded.version), loaded.found_via]))
except RuntimeError as error:
    print(json.dumps(str(error)))
"""
        kept = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH")}
        return json.loads(run_python(program, kept | {name: str(value) for name, value in variables.items()}))

    return in_child


def test_the_wheel_of_the_major_asked_for(tmp_path, load):
    old, new = cusparse(tmp_path / CU12, 5), cusparse(tmp_path / CU13, 6)
    assert load(12) == [str(old), "12.5.3", "site-packages"]
    assert load(13) == load(None) == [str(new), "12.6.3", "site-packages"]


def test_a_broken_copy_is_passed_over(tmp_path, load):
    cusparse(tmp_path / CU13, 6).write_text("not a library")
    good = cusparse(tmp_path / "my conda" / "lib", 7)
    assert load(13, CONDA_PREFIX=good.parents[1]) == [str(good), "12.7.3", "conda"]


def test_a_toolkit_of_another_major_is_passed_over(tmp_path, load):
    cusparse(tmp_path / "conda" / "lib", 5).with_name("libcudart.so.12").touch()
    good = cusparse(tmp_path / "toolkit" / "lib64", 6)
    assert load(13, CONDA_PREFIX=tmp_path / "conda", CUDA_HOME=tmp_path / "toolkit")[0] == str(good)


def test_what_it_needs_is_loaded_first(tmp_path, load):
    source = "int nvJitLinkVersion(int* major, int* minor) { *major = 12; *minor = 9; return 0; }"
    needed = build(tmp_path / "site/nvidia/nvjitlink/lib", "libnvJitLink.so.12", source)
    wanted = cusparse(tmp_path / CU12, 5, "-Wl,--no-as-needed", "-x", "none", needed)
    assert load(12)[0] == str(wanted)


def test_a_loaded_copy_is_adopted_and_checked(tmp_path, load):
    cusparse(tmp_path / CU13, 6)
    other = cusparse(tmp_path / "elsewhere", 5)
    loading = f"ctypes.CDLL({str(other)!r})"
    assert load(12, loading) == [str(other), "12.5.3", "was-already-loaded-from-elsewhere"]
    assert "is version 12.5.3, which belongs to another CUDA" in load(13, loading)
    assert f"has already loaded {other}" in load(13, loading, PLAIT_CUSPARSE_PATH=tmp_path / CU13)


def test_an_override_wins_or_fails(tmp_path, load):
    cusparse(tmp_path / CU13, 6)
    chosen = cusparse(tmp_path / "chosen", 8)
    for path in (chosen, chosen.parent):
        assert load(13, PLAIT_CUSPARSE_PATH=path) == [str(chosen), "12.8.3", "override"]
    assert "No such file" in load(13, PLAIT_CUSPARSE_PATH=tmp_path / "absent.so")
    assert "is not cusparse" in load(13, PLAIT_CUSPARSE_PATH=build(tmp_path, "libother.so", "int other;"))


def test_what_it_does_not_know():
    with refused(toolchain.DynamicLibUnknownError, "it knows cusparse"):
        toolchain.load_nvidia_dynamic_lib("cusparse2")
    with refused(RuntimeError, "supports CUDA 12 and 13"):
        toolchain.load_nvidia_dynamic_lib("cusparse", cuda=11)
