"""Compiles one instance of a kernel template to a cubin with NVRTC, and caches it on disk. Needs no GPU."""

from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from plait._errors import DeviceError
from plait._runtime.cuda.launch import SHARED_HEADERS, KernelName
from plait._runtime.devices import cuda_major, load_library
from plait._runtime.host.allowance import require_time
from plait._runtime.host.disk_cache import read_cached, write_cached
from plait.toolchain._compat.policy import OLDEST_ARCHITECTURE

COMPILING_SECONDS = 0.3  # for one kernel


@cache
def architectures() -> list[int]:
    """Gives the architectures that both plait and this NVRTC support, oldest first: 90 is sm_90."""
    load_library("nvrtc", None)
    return sorted(sm for sm in _check(nvrtc.nvrtcGetSupportedArchs()) if sm >= OLDEST_ARCHITECTURE)


def version() -> tuple[int, int]:
    return nvrtc.nvrtcVersion()[1:]


def cubin_for(kernel: KernelName, architecture: int) -> tuple[bytes, bytes]:
    """Gives the kernel's mangled name and its machine code."""
    if architecture not in architectures():
        raise DeviceError(
            f"this GPU is sm_{architecture}, but the installed NVRTC (CUDA {cuda_major()}) serves "
            f"sm_{architectures()[0]} to sm_{architectures()[-1]}. Upgrade NVRTC for a newer GPU; "
            "use plait's cu12 extra for Volta."
        )
    key = _sources(kernel.source), kernel.generated, kernel.instance, _options(architecture), version()
    record = read_cached(key)
    if record is None:
        require_time(COMPILING_SECONDS)
        record = b"\0".join(compile_kernel(kernel, architecture))
        write_cached(key, record)
    name, _, cubin = record.partition(b"\0")
    return name, cubin


def compile_kernel(kernel: KernelName, architecture: int) -> tuple[bytes, bytes]:
    source, headers = _sources(kernel.source)
    source, instance = source + kernel.generated.encode(), kernel.instance.encode()
    options = _options(architecture)
    program = _check(
        nvrtc.nvrtcCreateProgram(source, kernel.source.name.encode(), len(headers), [*headers.values()], [*headers])
    )
    try:
        _check(nvrtc.nvrtcAddNameExpression(program, instance))
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_check(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC failed to compile {kernel.instance} for sm_{architecture}:\n{log.decode()}")
        cubin = bytes(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, cubin))
        return _check(nvrtc.nvrtcGetLoweredName(program, instance)), cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(architecture: int) -> list[bytes]:
    return [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17", b"-lineinfo"]


@cache
def _sources(path: Path) -> tuple[bytes, dict[bytes, bytes]]:
    headers = sorted([*SHARED_HEADERS.glob("*.cuh"), *path.parent.glob("*.cuh")])
    return path.read_bytes(), {header.name.encode(): header.read_bytes() for header in headers}


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC reports {result[0].name}")
    return result[-1]
