"""Windows' layouts, on made-up trees. Nothing is loaded, and none of this has run on Windows."""

import struct

import pytest

from tests.toolchain.world import fatbin

X64, ARM64 = 0x8664, 0xAA64


def dll(path, imports=(), machine=X64, code=None):
    table_bytes = 20 * (len(imports) + 1)
    names = [name.encode().ljust(32, b"\0") for name in ("KERNEL32.dll", *imports)]
    table = b"".join(struct.pack("<12xI4x", 0x1000 + table_bytes + 20 + 32 * index) for index in range(len(names)))
    contents = {b".rdata": table + bytes(20) + b"".join(names), b".nv_fatb": fatbin(code or {})}
    optional = struct.pack("<H118xI116x", 0x20B, 0x1000)
    start = (
        b"MZ".ljust(0x3C, b"\0") + struct.pack("<I4sHH12xH2x", 0x40, b"PE\0\0", machine, 2, len(optional)) + optional
    )
    offset = 1024
    for index, (name, content) in enumerate(contents.items(), start=1):
        start += struct.pack("<8sIIII16x", name, len(content), 0x1000 * index, len(content), offset)
        offset += len(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start.ljust(1024, b"\0") + b"".join(contents.values()))
    return path


@pytest.fixture
def windows(world):
    world.variables = {"WORLD_SYSTEM": "win32", "WORLD_MACHINE": "x86_64", "PROGRAMFILES": world.top / "Program Files"}
    return world


@pytest.mark.parametrize(
    ("root", "folder", "variables", "source"),
    [
        ("site/cutensor", "bin", {}, "site-packages"),
        ("env/Library", "bin", {"CONDA_PREFIX": "env"}, "conda"),
        ("a", "bin", {"CUTENSOR_ROOT": "a"}, "CUTENSOR_ROOT"),
        ("a", "lib/12", {"CUTENSOR_ROOT": "a"}, "CUTENSOR_ROOT"),
        ("a", "bin", {"PATH": "a/bin"}, "PATH"),
        ("Program Files/NVIDIA cuTENSOR/v2.2", "lib/12", {}, "ProgramFiles"),
    ],
)
def test_layouts(windows, root, folder, variables, source):
    blas = dll(windows.site / "nvidia/cublas/bin/cublasLt64_12.dll")
    path = dll(windows.top / root / folder / "cuTENSOR.dll", ["CUBLASLT64_12.DLL"], code={"sm_80": 1})
    include = windows.header(windows.top / root / "include", "cutensor.h", "CUTENSOR_", "2.2.0")
    (copy,) = windows.value("locate('cutensor')", **{name: windows.top / value for name, value in variables.items()})
    assert (copy["path"], copy["source"], copy["version"], copy["cuda_major"]) == (str(path), source, "2.2.0", 12)
    assert (copy["dependencies"], copy["gpus"], copy["include_dir"]) == ([str(blas)], ["sm_80"], str(include))


@pytest.mark.parametrize("folder", ["bin", "bin/x64"])
def test_report_14_the_toolkits_bin_and_not_its_root(windows, folder):
    path = dll(windows.top / "CUDA/v12.2" / folder / "cudart64_12.dll")
    assert windows.value("locate('cudart')[0].path", CUDA_PATH=windows.top / "CUDA/v12.2") == str(path)


def test_names_and_processors(windows):
    folder = windows.site / "nvidia/cu13/bin"
    for name, machine in (("x86_64", X64), ("arm64", ARM64)):
        dll(folder / name / "nvrtc64_130_0.dll", machine=machine)
        dll(folder / name / "nvrtc-builtins64_135.dll", machine=machine)
    asked = "[(copy.path, copy.version, copy.cuda_major, copy.rejected) for copy in locate('nvrtc')]"
    assert windows.value(asked) == [[str(folder / "x86_64/nvrtc64_130_0.dll"), "13.5", 13, None]]
    assert windows.value(asked, WORLD_MACHINE="aarch64") == [
        [str(folder / "arm64/nvrtc64_130_0.dll"), "13.5", 13, None]
    ]
    assert windows.value(asked, WORLD_MACHINE="x86").startswith("UnsupportedArchError")
    assert windows.value("locate('cutensornet')").startswith("DynamicLibNotAvailableError")


def test_rejections(windows):
    path = windows.site / "cutensor/bin/cutensor.dll"
    rejected = "locate('cutensor')[0].rejected"
    dll(path, ["cublasLt64_13.dll"])
    assert windows.value(rejected) == "it needs cublasLt64_13.dll, which was not found"
    path.write_bytes(path.read_bytes()[:1030])
    assert "truncated" in windows.value(rejected)
    dll(path, machine=ARM64)
    assert windows.value(rejected) == "it is for aarch64, and this is x86_64"


def test_cmake_links_to_the_import_library(windows):
    dll(windows.site / "cutensor/bin/cutensor.dll")
    windows.header(windows.site / "cutensor/lib", "cutensor.lib")
    assert (
        f'set(CUTENSOR_LIBRARY "{windows.site}/cutensor/lib/cutensor.lib")'
        in windows.plait("locate", "cutensor", "--cmake").stdout
    )
