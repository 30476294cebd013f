"""Builds plait's CUDA sources for the host with g++, and keeps the builds by the hash of all that decides them."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from plait._runtime.cuda.launch import SHARED_HEADERS

WHY_NOT = None if platform.system() == "Linux" and shutil.which("g++") else "emulating kernels needs g++ on Linux"

_HEADER = Path(__file__).with_name("cuda_on_host.h")
_BUILDS = Path(__file__).parents[2] / "build" / "emulator"
# A fortified longjmp refuses to change stacks.
_GXX = ["g++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-fvisibility=hidden", "-fPIC", "-U_FORTIFY_SOURCE"]
_GXX += ["-pipe", "-fno-exceptions", "-fno-threadsafe-statics"]
_LINKED = ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]  # linking C++'s library takes as long as compiling
_WATCHING = [
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-globals=0",
]


class HostKernel:
    """An instance of a kernel template. One that `watches` can tell which memory it touches, and is slower."""

    def __init__(self, name, watches):
        program = f"""
            #include "cuda_on_host.h"
            #include "{name.source.name}"
            {name.generated}
            EXPORTED int parameter_sizes(int* sizes) {{ return emulator::parameter_sizes(&{name.instance}, sizes); }}
            EXPORTED int launch(int blocks, int threads, void** arguments, emulator::Watch* watch) {{
              blockDim.x = threads;
              if (watch) emulator::watch = watch;
              emulator::arguments = arguments;
              emulator::body = [] {{ emulator::call(&{name.instance}); }};
              return emulator::launch(blocks);
            }}
        """
        command = (*_GXX, *_WATCHING * watches)
        folder = _folder_for(command)
        includes = [f"-I{each}" for each in (folder, _HEADER.parent, name.source.parent, SHARED_HEADERS)]
        library = folder / f"{_digest(program, _with_includes(name.source))}.so"
        _build([*command, *includes, "-shared", "-x", "c++", "-", *_LINKED], library, program)
        self.name, self._library, sizes = name.function, ctypes.CDLL(str(library)), (ctypes.c_int * 64)()
        self._sizes = sizes[: self._library.parameter_sizes(sizes)]

    def copy_arguments(self, address):
        """Gives the bytes of each argument. The driver too copies them when it queues a launch."""
        return [*map(ctypes.string_at, (ctypes.c_void_p * len(self._sizes)).from_address(address), self._sizes)]

    def run(self, blocks, threads, arguments, watch=None):
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        assert self._library.launch(blocks, threads, pointers, watch), f"{self.name} deadlocks"


host_kernel = cache(HostKernel)


@cache
def _folder_for(command):
    """The folder has the precompiled header, which takes longer than most kernels."""
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    folder = _BUILDS / _digest(command, version, _HEADER.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    _build([*command, "-x", "c++-header", _HEADER], folder / f"{_HEADER.name}.gch")
    return folder


@cache
def _with_includes(source):
    text = source.read_text()
    included = (
        folder / name for name in re.findall(r'#include "(.*)"', text) for folder in (source.parent, SHARED_HEADERS)
    )
    return text + "".join(_with_includes(path) for path in included if path.exists())


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _build(command, target, program=""):
    if not target.exists():
        own = target.with_name(f"{target.name}.{os.getpid()}.part")  # another worker may be building it too
        subprocess.run([*command, "-o", own], input=program.encode(), check=True)
        own.replace(target)
