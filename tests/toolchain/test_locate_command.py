"""`plait locate`, and the CMake project that uses it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "cmake"
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def plait_program(folder):
    """The command, also where the package is only on PYTHONPATH."""
    program = folder / "plait"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m plait "$@"')
    program.chmod(0o755)
    return program


def test_every_copy_and_why_one_wins(world):
    world.cublas_wheel(12)
    old = world.cutensor_wheel("2.0.2", 12)
    first, second = (world.cutensor(world.top / name / "lib", "2.5.0", 12, code={"sm_80": 1}) for name in "ab")
    world.variables = {"CONDA_PREFIX": world.top / "a", "CUDA_HOME": world.top / "b"}
    lines = world.plait("locate", "cutensor", "--version", ">=2.3").stdout.splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [str(first), str(second), str(old)]
    assert lines[1:3] == ["  2.5.0 for CUDA 12, from conda", "  chosen: the first usable copy"]
    assert {"  GPU code:    sm_80", "  usable, but it comes later in the order of places"} <= set(lines)
    assert lines[-1] == "  rejected: it is version 2.0.2, and >=2.3 was asked for"

    done = world.plait("locate", "cutensor", "--cuda", "13", "--json")
    candidates = json.loads(done.stdout)["candidates"]
    assert (done.returncode, [each["version"] for each in candidates]) == (1, ["2.0.2", "2.5.0", "2.5.0"])
    assert all(each["rejected"] and each["cuda_major"] == 12 and each["source"] for each in candidates)


def test_exit_statuses(world):
    commands = ["cutensor", "cutensor --cmake", "tensor", "cutensor --version x", "cutensor --json --cmake"]
    done = [world.plait("locate", *command.split()) for command in commands]
    assert [(each.returncode, each.stdout) for each in done] == [(1, ""), (1, ""), (2, ""), (2, ""), (2, "")]


@needs_cmake
def test_a_path_is_never_cmake_code(world):
    root = world.top / 'a") message(FATAL_ERROR x) #${HOME}$ENV{HOME}@HOME@\\n;]]\n'
    plain = world.cutensor(world.top / "plain/lib", "2.5.0", 13)
    world.cublas_lt(plain.parent, 13)
    shutil.move(world.top / "plain", root)
    script, written = world.top / "script.cmake", world.top / "written"
    lines = world.plait("locate", "cutensor", "--cmake", CUTENSOR_ROOT=root).stdout
    script.write_text(f'{lines}file(WRITE "{written}" "${{CUTENSOR_LIBRARY}}")')
    subprocess.run(["cmake", "-P", script], check=True)
    assert written.read_text() == f"{root}/lib/libcutensor.so.2"


@needs_cmake
def test_the_example_builds_and_stops_when_refused(world):
    root = world.top / "my archive"
    world.cutensor(root / "lib", "2.5.0", 13)
    with (root / "include/cutensor.h").open("a") as header:
        header.write(
            '#include <cuda_runtime.h>\n#define CUTENSOR_VERSION 20500\nextern "C" size_t cutensorGetVersion();'
        )
    toolkit = world.cublas_wheel(13).parent
    world.build(toolkit / "libcudart.so.13")
    world.header(toolkit.parent / "include", "cuda_runtime.h")
    plait = plait_program(world.top)

    def cmake(*arguments):
        environment = world.environment(CUTENSOR_ROOT=root)
        return subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)

    configure = ["-S", EXAMPLE, "-B", world.top / "build", f"-DPLAIT={plait}"]
    for done in (cmake(*configure, "-DSM=9.0"), cmake("--build", world.top / "build")):
        assert done.returncode == 0, done.stderr
    assert subprocess.check_output([world.top / "build/print_version"], text=True) == "headers 20500, library 20500\n"

    for options, message in {"-DSM=7.0": "needs SM >=7.5", "-DDRIVER=550": "needs driver >=580"}.items():
        done = cmake(*configure, "-DSM=9.0", options)
        assert (done.returncode, message in " ".join(done.stderr.split())) == (1, True), done.stderr
