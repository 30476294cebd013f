"""Public reports of libraries that did not load or did not match. Windows' is in test_windows.py."""

import platform

import pytest

from plait.toolchain import resolve


def test_silent_zeros_on_volta(world):  # tenferro-rs#1734
    assert "fails with SM 7.0" in resolve(["cutensor==2.2.0"], sm="7.0").reasons[-1]
    world.cublas_wheel(12)
    world.cutensor_wheel("2.2.0", 12, code={"sm_70": 55, "sm_80": 63})
    world.driver("550.54.14", 12040, [70])
    problem = world.problems()["cutensor"]
    assert "all zeros" in problem["message"]
    assert problem["fix"] == "pip install cutensor-cu12==2.0.2 nvidia-cublas-cu12"


def test_some_contractions_fail_on_pascal(world):  # CUDA.jl#2881
    world.cublas_wheel(13)
    world.cutensor_wheel("2.3.1", 13)
    world.driver("580.82.07", 13000, [61])
    problem = world.problems()["cutensor"]
    assert "the GPU is SM 6.1, and cuTENSOR 2.3.0 to 2.9.0 needs SM >=7.5" in problem["message"]
    assert problem["fix"] == "pip uninstall -y cutensor-cu13 && pip install cutensor-cu12==2.0.2 nvidia-cublas-cu12"


def test_a_runtime_upgrade_removes_cutensor():  # ITensors.jl#1107
    assert "cuTENSOR 1.5.0 to 1.6.1 needs CUDA >=10.2,<12" in resolve(["cutensor==1.6.1"], cuda="12.1").reasons[-1]
    assert resolve(["cutensor==1.6.1"], cuda="11.8").ok
    assert resolve(["cutensor==1.6.2"], cuda="12.1").ok


def test_debians_package_defaults_to_cuda_12(world):  # cupy#7237
    folder = world.root / f"usr/lib/{platform.machine()}-linux-gnu"
    builds = {cuda: world.cutensor(folder / f"libcutensor/{cuda}", "1.6.2", cuda, headers=False) for cuda in (11, 12)}
    (folder / "libcutensor.so.1").symlink_to(builds[12])
    world.ldconfig(folder / "libcutensor.so.1")
    world.cublas_lt(world.root / "usr/local/cuda/lib64", 11)
    assert world.value("load('cutensor', version='<2').abs_path") == str(builds[11])


def test_a_conda_package_with_no_cuda_constraint(world):  # cupynumeric#765
    prefix = world.top / "env"
    world.cutensor(prefix / "lib", "1.6.2", 12)
    world.cublas_lt(prefix / "lib", 11)
    world.header(prefix / "conda-meta", "cutensor-1.6.2.3-0.json")
    (copy,) = world.value("locate('cutensor', version='<2', cuda=11)", CONDA_PREFIX=prefix)
    assert (copy["version"], copy["rejected"]) == ("1.6.2", "it is built for CUDA 12, and CUDA 11 was asked for")


@pytest.mark.parametrize(
    ("toolkit", "stale", "folder"),
    [("12.4", "12.2", "root/usr/local/cuda/lib64"), ("12.9", "12.4", "hpc_sdk/24.5/cuda/12.4/lib64")],
    ids=["pytorch#140797", "jax#30050"],
)
def test_a_stale_nvjitlink_wins(world, toolkit, stale, folder):
    right = world.nvjitlink(world.site / "nvidia/nvjitlink/lib", toolkit)
    runpath = ["-Wl,--enable-new-dtags,-rpath,$ORIGIN/../../nvjitlink/lib"]
    sparse = world.cusparse(
        world.site / "nvidia/cusparse/lib", {"12.4": "12.3.1", "12.9": "12.5.10"}[toolkit], toolkit, flags=runpath
    )
    wrong = world.nvjitlink(world.top / folder, stale)
    symbol = "__nvJitLinkCreate_" + toolkit.replace(".", "_")
    assert not world.problems()

    world.variables["LD_LIBRARY_PATH"] = f"{wrong.parent}:/my tools"
    assert f"undefined symbol: {symbol}" in world.python("-c", f"import ctypes; ctypes.CDLL({str(sparse)!r})").stderr
    assert world.value("load('cusparse') and mapped()") == [str(sparse), str(right)]
    problem = world.problems()["nvJitLink"]
    assert f"{wrong}: it leaves an undefined symbol: {symbol}" in problem["message"]
    assert problem["fix"] == "export LD_LIBRARY_PATH='/my tools'"
    # Once something else has loaded the stale one, nothing can be done.
    assert symbol in world.value("load('cusparse')", f"ctypes.CDLL({str(wrong)!r})")


def test_the_installer_allows_a_bad_pair(world):  # cuvs#1794
    assert not resolve(["cusparse==12.5.10.65", "nvjitlink<12.9"]).ok
    world.cusparse(world.site / "nvidia/cusparse/lib", "12.5.10", "12.9")
    world.nvjitlink(world.site / "nvidia/nvjitlink/lib", "12.8")
    problem = world.problems()["cusparse"]
    assert "undefined symbol: __nvJitLinkCreate_12_9" in problem["message"]
    assert problem["fix"] == "pip install --upgrade nvidia-nvjitlink-cu12"


def test_a_wheel_that_does_not_exist_is_never_named(world):  # cupy#9017
    assert resolve(["cutensor==2.1.0"]).pip == ""
    assert resolve(["cutensor>=2.0,<2.2"]).pip.startswith("pip install cutensor-cu12==2.0.2 ")
    assert world.value("load('cutensor', version='<2.2')").endswith(
        "pip install cutensor-cu12==2.0.2 nvidia-cublas-cu12"
    )


def test_a_module_that_skips_the_preload_finds_the_loaded_copy(world):  # cupy#10113
    world.cublas_wheel(12)
    world.cutensor_wheel("2.7.0", 12)
    module = world.build(world.top / "extension.so", links=["libcutensor.so.2"])
    assert "cannot open shared object file" in world.python("-c", f"import ctypes; ctypes.CDLL({str(module)!r})").stderr
    assert world.value(f"load('cutensor') and ctypes.CDLL({str(module)!r}).cutensorGetVersion()") == 20700


def test_the_wheel_arrives_without_cublas(world):  # gpu4pyscf#248
    path = world.cutensor_wheel("2.0.2", 12)
    error = world.value("load('cutensor')")
    assert f"{path} (site-packages): it needs libcublasLt.so.12, which was not found" in error
    assert "The loader says: libcublasLt.so.12: cannot open shared object file" in error
    assert world.problems()["cutensor"]["fix"] == "pip install nvidia-cublas-cu12"


@pytest.mark.parametrize("folder", ["lib", "lib/12", f"lib/{platform.machine()}-linux-gnu/libcutensor/12"])
def test_layouts_changed(world, folder):  # Cytnx#946
    world.cublas_wheel(12)
    path = world.cutensor(world.top / "a" / folder, "2.7.0", 12, headers=world.top / "a/include")
    lines = world.plait("locate", "cutensor", "--cmake", CUTENSOR_ROOT=world.top / "a").stdout.splitlines()
    assert lines[:3] == [
        f'set(CUTENSOR_LIBRARY "{path}")',
        f'set(CUTENSOR_INCLUDE_DIR "{world.top}/a/include")',
        'set(CUTENSOR_VERSION "2.7.0")',
    ]


def test_a_false_mismatch():  # cuQuantum#8
    assert (
        "cuTensorNet 1.1.0 fails with cuTENSOR >=1.6" in resolve(["cutensornet==1.1.0", "cutensor==1.6.0"]).reasons[-1]
    )
    assert resolve(["cuquantum==22.07.1", "cutensor==1.6.0"], cuda="11.7", driver="515.48.07").ok


def test_a_function_is_missing_on_older_cuda_12(world):  # cuPDLPx#11
    assert [resolve(["cusparse>=12.3"], cuda=cuda).ok for cuda in ("12.3", "12.4")] == [False, True]
    world.nvjitlink(world.site / "nvidia/nvjitlink/lib", "12.3")
    world.cusparse(world.site / "nvidia/cusparse/lib", "12.2.0", "12.3")
    assert "it is version 12.2.0, and >=12.3 was asked for" in world.value("load('cusparse', version='>=12.3')")
