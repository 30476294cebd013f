"""`plait doctor`, beyond the cases of test_reports.py."""

import json
import os
import subprocess
import sys

import pytest

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._backends.for_matrices import SPARSE_BACKENDS


def by_component(findings):
    return {finding["component"]: finding for finding in findings}


@pytest.fixture
def healthy(world):
    world.record("cupy-cuda13x", "14.2.0")
    world.cublas_wheel(13)
    world.nvrtc(world.site / "nvidia/cu13/lib", "13.0")
    world.cutensor_wheel("2.5.0", 13)
    return world


def test_nothing_installed_is_no_problem(world):
    findings = by_component(world.doctor())
    assert {finding["severity"] for finding in findings.values()} == {"ok", "info"}
    assert findings["cutensor"]["fix"] == "pip install cutensor-cu13==2.9.0 nvidia-cublas"
    assert {name.removesuffix(" back end") for name in findings if name.endswith("back end")} == {
        *SPARSE_BACKENDS,
        *TENSOR_BACKENDS,
        "cudss",
        "cusolver",
    }
    printed = world.plait("doctor").stdout
    assert printed.endswith("No problems found.\n")
    assert "if you want it: pip install" in printed
    assert "fix:" not in printed


def test_a_healthy_machine(healthy):
    healthy.driver("580.65.06", 13000, [90])
    healthy.cublas_lt(healthy.root / "usr/local/cuda/lib64", 12)
    healthy.build(healthy.root / "usr/local/cuda/lib64/libcudart.so.12")
    findings = by_component(healthy.doctor("--no-trial"))
    assert findings["driver"]["message"] == "driver 580.65.06, for CUDA up to 13.0"
    assert findings["gpu"]["message"] == "cuda:0 is Stand-in, SM 9.0"
    assert findings["cutensor"]["message"] == f"2.5.0 for CUDA 13: {healthy.site}/cutensor/lib/libcutensor.so.2"
    assert findings["cudart"]["severity"] == "info"  # the machine's own toolkit is of another major
    assert "error" not in [finding["severity"] for finding in findings.values()]


def test_cudss_must_be_one_that_nvmath_takes(healthy):
    folder, links = healthy.site / "nvidia/cu13/lib", ["libnvrtc.so.13"]
    old = healthy.versioned(folder / "libcudss.so.0", "cudss", "0.7.1", links=links)
    problem = healthy.problems()["cudss"]
    assert problem["fix"] == "pip install --upgrade nvidia-cudss-cu13"
    old.unlink()
    path = healthy.versioned(folder / "libcudss.so.1", "cudss", "1.2.3", links=links)
    assert by_component(healthy.doctor())["cudss"]["message"] == f"1.2.3 for CUDA 13: {path}"


def test_the_wrong_cuda_major(world):
    world.record("cupy-cuda13x", "14.2.0")
    world.cublas_wheel(13)
    world.cutensor_wheel("2.5.0", 12)
    (problem,) = world.problems().values()
    assert "it is built for CUDA 12" in problem["message"]
    assert problem["fix"] == "pip uninstall -y cutensor-cu12 && pip install cutensor-cu13==2.9.0 nvidia-cublas"


@pytest.mark.parametrize(
    ("wheels", "message"),
    [
        ({"cupy-cuda12x": "14.2.0", "cuda-bindings": "13.0.3"}, "one process can use one CUDA major"),
        ({"cupy-cuda11x": "13.6.0"}, "CUDA 11 is refused"),
    ],
)
def test_frameworks(world, wheels, message):
    for name, version in wheels.items():
        world.record(name, version)
    assert message in world.problems()["cuda"]["message"]


def test_wheels_written_over_each_other_then_one_uninstalled(healthy):
    path = healthy.cutensor_wheel("2.9.0", 12, source="char larger[9999] = {1};")
    problem = next(each for each in healthy.doctor() if "written over" in each["message"])
    assert problem["message"].endswith("they are now cutensor-cu12's")
    assert problem["fix"] == "pip uninstall -y cutensor-cu12 cutensor-cu13 && pip install cutensor-cu13==2.5.0"
    assert "Try: pip uninstall -y cutensor-cu12 cutensor-cu13 && " in healthy.value("load('cutensor')")
    path.unlink()
    (healthy.site / "cutensor_cu12-2.9.0.dist-info").rename(healthy.top / "uninstalled")
    assert healthy.problems()["cutensor"]["fix"] == "pip install --force-reinstall --no-deps cutensor-cu13==2.5.0"


def test_cutensornet_above_its_cutensor(healthy):
    healthy.cutensornet(healthy.site / "cuquantum/lib", "2.14.0", 13)
    (problem,) = healthy.problems().values()
    assert "it is version 2.5.0, and cuTensorNet 2.14.0 to 2.15.0 needs cuTENSOR >=2.8" in problem["message"]
    assert problem["fix"].startswith("pip install cutensornet-cu13==2.14.0 cutensor-cu13==2.9.0 ")


def test_a_gpu_that_the_toolkit_dropped(healthy):
    healthy.driver("580.65.06", 13000, [70])
    assert healthy.problems().keys() == {"gpu", "cutensor"}  # and not each part of the toolkit
    problem = healthy.problems()["gpu"]
    assert "CUDA 13 does not serve SM 7.0" in problem["message"]
    assert problem["fix"].endswith('install ".[cu12]"')


def test_an_old_gpu_beside_a_new_one_is_a_warning(healthy):
    healthy.driver("580.65.06", 13000, [61, 90])
    warned = [each["component"] for each in healthy.doctor("--no-trial") if each["severity"] == "warning"]
    assert {"gpu", "cutensor"} <= set(warned)
    assert not healthy.problems()


def test_a_driver_that_is_too_old(healthy):
    healthy.driver("550.54.14", 12040, [90])
    assert "CUDA 13 needs driver 580 or later" in healthy.problems()["driver"]["message"]


def test_the_drivers_own_level_counts_and_not_its_release(healthy):
    healthy.driver("535.183.01", 13000, [90])  # as with a cuda-compat package
    assert not healthy.problems()


@pytest.mark.parametrize(
    ("start", "message"),
    [("return 803", "of different releases"), ("__builtin_trap()", "crashed with signal"), ("return 100", None)],
)
def test_a_driver_that_does_not_start(healthy, start, message):
    healthy.driver("580.65.06", 13000, start=start)
    problems = healthy.problems()
    assert message in problems["driver"]["message"] if message else not problems


def test_a_release_below_plaits_floor(world):
    world.record("cupy-cuda12x", "14.2.0")
    world.nvrtc(world.site / "nvidia/cuda_nvrtc/lib", "12.1")
    assert world.problems()["nvrtc"]["fix"] == "pip install --upgrade nvidia-cuda-nvrtc-cu12"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__attribute__((constructor)) void start(void) { __builtin_trap(); }", "loading it crashed with signal"),
        ("void gone(void); void (*use)(void) = gone;", "undefined symbol: gone"),
    ],
)
def test_a_library_that_only_loading_shows_to_be_broken(healthy, source, message):
    healthy.cutensor(healthy.site / "cutensor/lib", "2.5.0", 13, source=source)
    (problem,) = healthy.problems().values()
    assert (problem["component"], message in problem["message"]) == ("cutensor", True)


def test_a_broken_copy_ahead_of_a_good_one_is_a_warning(healthy):
    (healthy.site / "cutensor/lib/libcutensor.so.2").write_text("")
    healthy.cutensor(healthy.top / "env/lib", "2.5.0", 13)
    findings = [each for each in healthy.doctor(CONDA_PREFIX=healthy.top / "env") if each["component"] == "cutensor"]
    assert [each["severity"] for each in findings] == ["ok", "warning"]
    assert findings[1]["fix"] == "pip install --force-reinstall --no-deps cutensor-cu13==2.5.0"


@pytest.mark.parametrize(
    ("product", "severity", "message"),
    [
        ("numpy.array([7.0, 6, 19])", "ok", "a product on cuda:0 gave the right value"),
        ("numpy.zeros(3)", "error", "gave [0.0, 0.0, 0.0] with no error"),
        ("os.abort()", "error", "crashed with signal 6"),
    ],
)
def test_the_trial_checks_the_value(healthy, product, severity, message):
    healthy.driver("580.65.06", 13000, [90])
    healthy.header(healthy.site / "cupy", "__init__.py")
    healthy.header(healthy.site / "cuda/bindings", "__init__.py")
    with (healthy.top.parent / "scratch/sitecustomize.py").open("a") as start:
        start.write(f"""
import plait

def multiply(*operands, **options):
    import numpy
    return {product}

plait.matrix, plait.multiply = lambda *a, **k: 0, multiply
""")
    findings = by_component(healthy.doctor())
    assert (findings["native back end"]["severity"], message in findings["native back end"]["message"]) == (
        severity,
        True,
    )
    assert "not usable: it needs" in findings["cusparse back end"]["message"]


def test_a_truncated_wheel_is_reinstalled_as_it_was(world):
    world.cublas_wheel(12)
    world.cutensor_wheel("2.0.2", 12).write_bytes(b"\x7fELF")
    command = "pip install --force-reinstall --no-deps cutensor-cu12==2.0.2"
    assert world.problems()["cutensor"]["fix"] == command
    assert world.value("load('cutensor')").endswith(command)


def test_a_wheel_that_lost_files(world):
    light = world.cublas_wheel(12)
    files = [
        world.build(light.with_name("libcublas.so.12"), links=[light]),
        world.build(light.with_name("libalt.so.12")),
    ]
    world.record("nvidia-cublas-cu12", "12.4.5.8", light, *files)
    files[1].unlink()
    assert not world.problems()
    light.unlink()
    fixes = {name: problem["fix"] for name, problem in world.problems().items()}
    command = "pip install --force-reinstall --no-deps nvidia-cublas-cu12==12.4.5.8"
    assert fixes == {"nvidia-cublas": command, "cublas": command}


def test_twin_wheels_without_records(healthy):
    healthy.record("cutensor-cu12", "2.5.0")
    for record in healthy.site.glob("cutensor*/RECORD"):
        record.unlink()
    assert "written over each other" in healthy.problems()["cutensor"]["message"]


def test_a_stub_that_hides_the_driver(world):
    stub = world.build(world.top / "cuda/lib64/stubs/libcuda.so.1")
    assert not world.problems(LD_LIBRARY_PATH=stub.parent)
    world.driver("580.65.06", 13000, [90])
    problem = world.problems(LD_LIBRARY_PATH=stub.parent)["driver"]
    assert (f"takes {stub} " in problem["message"], problem["fix"]) == (True, "unset LD_LIBRARY_PATH")


def test_one_stray_copy_is_the_one_to_blame(world):
    world.driver("550.54.14", 12040, [90])
    world.record("nvidia-cublas-cu12", "12.4.5.8", world.cublas_wheel(12))
    world.cublas_lt(world.cutensor(world.top / "a/lib", "2.5.0", 13).parent, 13)
    problems = world.problems(CUTENSOR_ROOT=world.top / "a")
    assert {name: each["fix"] for name, each in problems.items()} == {
        "cutensor": "pip install cutensor-cu12==2.9.0 nvidia-cublas-cu12"
    }


def test_a_machines_own_toolkit_is_no_problem(world):
    world.driver("580.65.06", 13000, [70])
    for major in (11, 13):
        world.build(world.root / f"usr/local/cuda-{major}.0/lib64/libcudart.so.{major}")
    finding = by_component(world.doctor())["cudart"]
    assert (finding["severity"], "nvidia-cuda-runtime-cu12" in finding["fix"]) == ("info", True)


def test_cuda_11_wheels(world):
    world.record("nvidia-cublas-cu11", "11.11.3.6", world.cublas_wheel(11))
    (problem,) = world.problems().values()
    assert "CUDA 11 is refused" in problem["message"]


def test_nvrtc_without_its_builtins(healthy):
    (healthy.site / "nvidia/cu13/lib/libnvrtc-builtins.so.13.0").unlink()
    assert "nvrtc-builtins" in by_component(healthy.doctor())["nvrtc"]["message"]


@pytest.mark.gpu
def test_on_this_machine():
    done = subprocess.run([sys.executable, "-m", "plait", "doctor", "--json"], capture_output=True)
    findings = by_component(json.loads(done.stdout)["findings"])
    optional = ("cutensor", "cutensornet") if os.environ.get("PLAIT_REQUIRE_WHEELS") else ()
    for name in (*SPARSE_BACKENDS, "numpy", "cublas", *optional):
        assert "gave the right value" in findings[f"{name} back end"]["message"], findings
    assert findings["gpu"]["severity"] == findings["driver"]["severity"] == "ok"
