"""A program written for cuda-pathfinder 1.10.2 works after changing its import."""

import pytest

from plait import toolchain
from tests.helpers import refused

TOOLKIT = """cudart nvfatbin nvJitLink nvrtc nvvm cublas cublasLt cufft cufftw curand cusolver cusolverMg cusparse nppc
    nppial nppicc nppidei nppif nppig nppim nppist nppisu nppitc npps nvblas nvjpeg cufile cupti cudla""".split()  # noqa: SIM905
OTHERS = """cublasmp cufftMp cudnn cusolverMp mathdx cudss cusparseLt cutensor cutensorMg cutensorMp cudensitymat
    cupauliprop cutensornet custabilizer custatevec nccl nvpl_fftw nvshmem_host cuda nvcudla nvml""".split()  # noqa: SIM905
HEADERS = """cccl cublas cudart cufft cufile curand cusolver cusparse npp profiler nvcc nvfatbin nvjitlink nvjpeg nvrtc
    nvvm cudla cudnn cusolverMp cusparseLt cute cutensor cudensitymat cupauliprop cutensornet custabilizer custatevec
    cutlass mathdx nccl nvshmem""".split()  # noqa: SIM905


def test_every_name(world):
    assert sorted(toolchain.SUPPORTED_NVIDIA_LIBNAMES) == sorted(TOOLKIT)
    assert sorted(toolchain.SUPPORTED_HEADERS_CTK) == sorted(HEADERS[:17])
    before = """
def error_of(name):
    try:
        load(name)
    except RuntimeError as error:
        return type(error).__name__"""
    assert world.value(f"[error_of(name) for name in {TOOLKIT + OTHERS}]", before) == ["DynamicLibNotFoundError"] * 50
    assert world.value(f"[headers(name) for name in {HEADERS}]") == [None] * 31


def test_the_results_fields(world):
    world.cublas_lt(world.top / "t/lib64", 12)
    before = "found = load('cublasLt'); n = ctypes.c_int(); load.cache_clear()"
    called = "ctypes.CDLL(found.abs_path, handle=found._handle_uint).cublasLtGetProperty(0, ctypes.byref(n)) or n.value"
    asked = f"{called}, found.found_via, found.was_already_loaded_from_elsewhere, toolchain.get_cuda_path_or_home()"
    assert world.value(asked, before, CUDA_HOME=world.top / "t") == [12, "CUDA_PATH", False, str(world.top / "t")]


def test_errors():
    assert issubclass(toolchain.DynamicLibNotAvailableError, toolchain.DynamicLibNotFoundError)
    assert issubclass(toolchain.DynamicLibUnknownError, toolchain.DynamicLibNotFoundError)
    for name in ("libcuTENSOR", "libcutensor.so.2"):
        with refused(toolchain.DynamicLibUnknownError, "did you mean 'cutensor'"):
            toolchain.load_nvidia_dynamic_lib(name)
    with refused(RuntimeError, "no headers for 'blas'"):
        toolchain.find_nvidia_header_directory("blas")
    assert all(getattr(toolchain, name) for name in toolchain.__all__)


@pytest.mark.parametrize("option", [{"version": "newest"}, {"cuda": "twelve"}, {"cuda": 12040}, {"sm": "12"}])
def test_bad_options(world, option):
    with refused(RuntimeError, "write one like"):
        toolchain.locate("cutensor", **option)


def test_it_works_where_numpy_is_broken(world):
    (world.site / "numpy.py").write_text("raise SystemExit('numpy was imported')")
    assert [world.plait(*command).returncode for command in (["doctor"], ["compat"], ["locate", "nccl"])] == [0, 0, 1]
