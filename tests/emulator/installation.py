"""Puts the emulator in the place of CuPy and the CUDA driver, so that all of plait's own GPU code runs unchanged."""

import sys
from functools import cache
from types import SimpleNamespace

from plait import toolchain
from plait._core import timing
from plait._runtime import devices
from tests.emulator import cupy, driver
from tests.emulator.kernels import host_kernel


def install():
    """It holds for the whole process, and must come before anything opens a GPU."""
    bindings = SimpleNamespace(driver=driver, nvrtc=None)
    sys.modules.update({"cupy": cupy, "cuda": SimpleNamespace(bindings=bindings), "cuda.bindings": bindings})
    devices._prepare_packages, devices.cuda_major = cache(lambda: None), lambda: 13
    toolchain.load_nvidia_dynamic_lib = _no_library
    timing.batch_seconds = _run_once

    from plait._runtime.cuda import compiler

    compiler.version = lambda: (13, 0)
    compiler.cubin_for = lambda kernel, architecture: (kernel.function, host_kernel(kernel, True))


def _no_library(name, **limits):
    raise toolchain.DynamicLibNotFoundError(f"the emulator has no {name}")


def _run_once(call, wait, calls):
    """Times mean nothing here, so all candidates tie, and tuning takes the first."""
    call()
    wait()
    return 1.0
