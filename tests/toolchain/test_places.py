"""Every place and layout, with the headers that belong to it."""

import platform

import pytest

TRIPLET = f"{platform.machine()}-linux-gnu"
SDK = f"root/opt/nvidia/hpc_sdk/Linux_{platform.machine()}/24.5"
TARGET = "targets/x86_64-linux" if platform.machine() == "x86_64" else "targets/sbsa-linux"

# The library's folder, the headers' folder, the variable that leads there, and the source.
LAYOUTS = {
    "wheel": ("site/cutensor/lib", "site/cutensor/include", {}, "site-packages"),
    "conda": ("env/lib", "env/include", {"CONDA_PREFIX": "env"}, "conda"),
    "flat archive": ("a/lib", "a/include", {"CUTENSOR_ROOT": "a"}, "CUTENSOR_ROOT"),
    "older archive": ("a/lib/12", "a/include", {"CUTENSOR_ROOT": "a"}, "CUTENSOR_ROOT"),
    "root set to lib": ("a/lib", "a/include", {"CUTENSOR_ROOT": "a/lib"}, "CUTENSOR_ROOT"),
    "cuQuantum": ("q/lib", "q/include", {"CUQUANTUM_ROOT": "q"}, "CUQUANTUM_ROOT"),
    "CUDA_HOME": ("t/lib64", "t/include", {"CUDA_HOME": "t"}, "CUDA_HOME"),
    "CUDA_PATH": (f"t/{TARGET}/lib", f"t/{TARGET}/include", {"CUDA_PATH": "t"}, "CUDA_PATH"),
    "loader": ("a/lib", "a/include", {"LD_LIBRARY_PATH": "a/lib"}, "LD_LIBRARY_PATH"),
    "loader, older archive": ("a/lib/12", "a/include", {"LD_LIBRARY_PATH": "a/lib/12"}, "LD_LIBRARY_PATH"),
    "override, folder": ("o/lib", "o/include", {"PLAIT_CUTENSOR_PATH": "o/lib"}, "override"),
    "override, install": ("o/lib", "o/include", {"PLAIT_CUTENSOR_PATH": "o"}, "override"),
    "override, file": ("o/lib", "o/include", {"PLAIT_CUTENSOR_PATH": "o/lib/libcutensor.so.2"}, "override"),
    "Debian": (f"root/usr/lib/{TRIPLET}/libcutensor/12", "root/usr/include/libcutensor/12", {}, "system"),
    "older Debian": (f"root/usr/lib/{TRIPLET}/libcutensor/12", "root/usr/include", {}, "system"),
    "RPM": ("root/usr/lib64/libcutensor/12", "root/usr/include", {}, "system"),
    "toolkit": ("root/usr/local/cuda-12.4/lib64", "root/usr/local/cuda-12.4/include", {}, "toolkit"),
    "HPC SDK": (f"{SDK}/math_libs/12.4/lib64", f"{SDK}/math_libs/12.4/include", {}, "HPC SDK"),
    "moved HPC SDK": ("s/math_libs/12.4/lib64", "s/math_libs/12.4/include", {"NVHPC_ROOT": "s"}, "HPC SDK"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(world, layout):
    folder, include, variables, source = LAYOUTS[layout]
    blas = world.cublas_wheel(12)
    path = world.cutensor(world.top / folder, "2.2.0", 12, headers=world.top / include)
    world.variables = {name: world.top / value for name, value in variables.items()}
    (copy,), before, loaded, headers = world.value(
        "locate('cutensor'), mapped(), load('cutensor'), headers('cutensor')"
    )
    assert (copy["path"], copy["source"], copy["version"], copy["cuda_major"]) == (str(path), source, "2.2.0", 12)
    assert (copy["rejected"], copy["dependencies"], before) == (None, [str(blas)], [])
    assert (loaded["abs_path"], loaded["version"]) == (str(path), "2.2.0")
    assert headers == copy["include_dir"] == str(world.top / include)


def test_the_order_of_places(world):
    world.cublas_wheel(12)
    names = ["CONDA_PREFIX", "CUTENSOR_ROOT", "CUQUANTUM_ROOT", "CUDA_PATH", "CUDA_HOME"]
    folders = ["site/cutensor", *names, "loader", "cached", "root/usr/local/cuda", "root/usr", f"{SDK}/math_libs/12.4"]
    paths = [world.cutensor(world.top / folder / "lib", "2.2.0", 12) for folder in folders]
    world.ldconfig(paths[7])
    world.variables = {name: world.top / name for name in names} | {"LD_LIBRARY_PATH": paths[6].parent}
    assert world.value("[copy.path for copy in locate('cutensor')]") == list(map(str, paths))


def test_any_entry_of_sys_path_and_both_wheel_layouts(world):
    other = world.top / "added later"
    new = world.cublas_lt(other / "nvidia/cu13/lib", 13)
    old = world.cublas_lt(other / "nvidia/cublas/lib", 12)
    before = f"import pathlib; sys.path += [None, 3, pathlib.Path({str(other)!r})]"
    assert world.value("[copy.path for copy in locate('cublasLt')]", before) == [str(new), str(old)]


def test_links_to_one_file_are_one_copy_and_its_name_tells_the_version(world):
    world.cublas_wheel(13)
    folder = world.top / "env" / "lib"
    real = world.cutensor(folder, "2.5.0", 13, headers=False, file="libcutensor.so.2.5.0")
    for name in ("libcutensor.so.2", "libcutensor.so"):
        (folder / name).symlink_to(real.name)
    (copy,) = world.value("locate('cutensor')", CONDA_PREFIX=folder.parent, LD_LIBRARY_PATH=folder)
    assert (copy["path"], copy["version"], copy["source"]) == (str(folder / "libcutensor.so.2"), "2.5.0", "conda")


def test_condas_record_and_an_environment_that_was_not_activated(world):
    prefix = world.top / "env"
    world.build(prefix / "lib" / "libnccl.so.2")
    (prefix / "conda-meta").mkdir()
    record = '{"depends": ["cuda-version >=12.4,<13.0a0"], "files": ["lib/libnccl.so.2"]}'
    (prefix / "conda-meta" / "nccl-2.27.3.1-h9b8ff78_0.json").write_text(record)
    (copy,) = world.value("locate('nccl')", f"sys.prefix = {str(prefix)!r}")
    assert (copy["version"], copy["cuda_major"], copy["source"]) == ("2.27.3", 12, "conda")


def test_nvvm_and_headers_are_found_from_the_runtime_that_the_loader_knows(world):
    toolkit = world.top / "anywhere"
    world.ldconfig(world.build(toolkit / TARGET / "lib" / "libcudart.so.12"))
    nvvm = world.build(toolkit / "nvvm" / "lib64" / "libnvvm.so.4")
    own, cccl = world.header(toolkit / "nvvm/include", "nvvm.h"), world.header(toolkit / "include", "cuda/std/version")
    loaded, *found = world.value("load('nvvm'), headers('nvvm'), headers('cccl')")
    assert (loaded["abs_path"], loaded["found_via"], found) == (str(nvvm), "system-ctk-root", [str(own), str(cccl)])


def test_the_driver_never_comes_from_a_toolkit_or_a_stub(world):
    world.build(world.top / "t/lib64/libcuda.so.1")
    stub = world.build(world.top / "t/lib64/stubs/libcuda.so.1")
    world.driver("580.65.06", 13000)
    loaded = world.value("load('cuda')", CUDA_HOME=world.top / "t", LD_LIBRARY_PATH=stub.parent)
    assert (loaded["abs_path"], loaded["version"]) == (str(world.root / "usr/lib64/libcuda.so.1"), "580.65.6")


def test_headers_follow_the_copy_and_never_come_from_another_release(world):
    world.cublas_wheel(12)
    world.cutensor_wheel("2.0.2", 12)
    world.cutensor(world.top / "a" / "lib", "2.5.0", 12)
    bare = world.cutensor(world.top / "b" / "lib", "2.7.0", 12, headers=False, file="libcutensor.so.2.7.0")
    world.variables = {"CUTENSOR_ROOT": world.top / "a", "LD_LIBRARY_PATH": bare.parent}
    asked = "[headers('cutensor', version=each) for each in (None, '2.5', '2.7')]"
    assert world.value(asked) == [str(world.site / "cutensor/include"), str(world.top / "a/include"), None]
    assert world.value("headers('cutensor')", "load('cutensor', version='2.5')") == str(world.top / "a/include")


def test_headers_without_a_usable_library(world):
    world.cutensor_wheel("2.5.0", 13)  # with no cuBLAS
    cutlass = world.header(world.site / "cutlass_library/source/include", "cutlass/cutlass.h")
    found = world.value("[toolchain.locate_nvidia_header_directory(name) for name in ('cutensor', 'cutlass', 'nccl')]")
    assert [each and each["abs_path"] for each in found] == [str(world.site / "cutensor/include"), str(cutlass), None]
    assert found[0]["found_via"] == "site-packages"
    assert world.value("headers('cutensor', cuda=12)") is None


def test_toolkit_headers_are_of_the_major_in_use(world):
    new = world.header(world.site / "nvidia/cu13/include/cccl", "cuda/std/version")
    old = world.header(world.site / "nvidia/cuda_cccl/include", "cuda/std/version")
    world.cublas_wheel(12)
    assert world.value("headers('cccl'), headers('cccl', cuda=12)") == [str(new), str(old)]
    assert world.value("headers('cccl')", "load('cublasLt')") == str(old)
