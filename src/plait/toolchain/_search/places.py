"""The places where NVIDIA's files are installed, in the order in which plait prefers them."""

import fnmatch
import os
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from plait.toolchain import _host as host
from plait.toolchain._catalogue import Library, libraries

LOADED = "already loaded"
OVERRIDE = "override"
WHEEL = "site-packages"
CONDA = "conda"
LDCONFIG = "ldconfig"
TOOLKIT = "toolkit"
SYSTEM = "system"
HPC_SDK = "HPC SDK"
PROGRAM_FILES = "ProgramFiles"
BESIDE_USER = "beside its user"
TOOLKIT_VARIABLES = ("CUDA_PATH", "CUDA_HOME")
# cuda-pathfinder's labels, where plait's own tell more.
_FOUND_VIA = {
    LOADED: "was-already-loaded-from-elsewhere",
    TOOLKIT: "system-ctk-root",
    "CUDA_HOME": "CUDA_PATH",
    **dict.fromkeys(("LD_LIBRARY_PATH", "PATH", LDCONFIG, SYSTEM, HPC_SDK, BESIDE_USER), "system-search"),
}


def found_via(source: str) -> str:
    return _FOUND_VIA.get(source, source)


class Place(NamedTuple):
    source: str
    path: str
    is_install: bool = True  # the top of an install, rather than a single folder of libraries


class Disk:
    """This class lists folders, and reads each only once."""

    def __init__(self) -> None:
        self.names = cache(_names_in)

    def matching(self, folder: str, pattern: str) -> list[str]:
        """Lists the matching paths below `folder`, highest numbers first. Unlike glob, it takes `folder` literally."""
        found = [folder]
        for part in pattern.split("/"):
            found = [
                os.path.join(parent, name)
                for parent in found
                for name in sorted(fnmatch.filter(self.names(parent), part), key=_numbers, reverse=True)
            ]
        return found

    @cached_property
    def ldconfig(self) -> list[str]:
        """Lists the files in the loader's cache, in its order of preference."""
        try:
            with open(_system_path("etc/ld.so.cache"), "rb") as file:
                data = file.read()
            cache = data[data.index(b"glibc-ld.so.cache1.1") :]
            (count,) = struct.unpack_from("=I", cache, 20)
            entries = struct.iter_unpack("=8xI12x", cache[48 : 48 + 24 * count])
            return [os.fsdecode(cache[offset : cache.index(b"\0", offset)]) for (offset,) in entries]
        except (OSError, ValueError, struct.error):
            return []


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _numbers(name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall("[0-9]+", name)], name


def _system_path(relative: str) -> str:
    return os.path.join(host.ROOT, relative)


def loader_variable() -> str:
    return "PATH" if host.SYSTEM == "win32" else "LD_LIBRARY_PATH"


def loader_folders() -> list[str]:
    value = os.environ.get(loader_variable())
    return [os.path.abspath(entry) for entry in value.split(os.pathsep)] if value else []  # an empty entry means "."


def default_folders() -> list[str]:
    """Lists the folders where the system's loader looks last."""
    if host.SYSTEM == "win32":
        return [os.path.join(root, "System32") for root in _variable("SYSTEMROOT")]
    names = (f"lib/{host.MACHINE}-linux-gnu", "lib64", "lib")
    return [_system_path(prefix + name) for prefix in ("usr/", "") for name in names]


def site_folders() -> list[str]:
    entries = (entry for entry in sys.path if isinstance(entry, str | os.PathLike))
    return list(dict.fromkeys(os.path.abspath(entry) for entry in entries))


def places(disk: Disk, wheel_folders: Sequence[str], library: Library | None) -> Iterator[Place]:
    """Gives the places to look for a library, or for headers. `library` is None for headers that have none."""
    if library and library.kind == "driver":  # it must match the kernel module, so the system alone may choose it
        yield from _loader_places(disk, library)
        yield from (Place(SYSTEM, folder, is_install=False) for folder in default_folders())
        return
    for site in site_folders():
        yield from (Place(WHEEL, os.path.join(site, *folder.split("/"))) for folder in wheel_folders)
    for prefix in conda_prefixes():
        yield Place(CONDA, os.path.join(prefix, "Library") if host.SYSTEM == "win32" else prefix)
    for name in (*(library.roots if library else ()), *TOOLKIT_VARIABLES):
        yield from (Place(name, root) for root in _variable(name))
    yield from _loader_places(disk, library)
    # NVVM, CUPTI and headers lie outside the loader's folders, in the toolkit whose runtime it knows.
    runtime = libraries()["cudart"]
    for place in _loader_places(disk, runtime):
        if runtime.files_among(disk.names(place.path)):
            yield Place(TOOLKIT, _toolkit_root(place.path))
    yield from _windows_places(disk, library) if host.SYSTEM == "win32" else _linux_places(disk)


def _variable(name: str) -> list[str]:
    value = os.environ.get(name)
    return [os.path.abspath(os.path.expanduser(value))] if value else []


def conda_prefixes() -> list[str]:
    # An environment that was never activated, as under a notebook's kernel, sets no variable.
    own = [prefix for prefix in (sys.prefix, sys.base_prefix) if os.path.isdir(os.path.join(prefix, "conda-meta"))]
    return list(dict.fromkeys([*_variable("CONDA_PREFIX"), *own]))


def _loader_places(disk: Disk, library: Library | None) -> Iterator[Place]:
    yield from (Place(loader_variable(), folder, is_install=False) for folder in loader_folders())
    if library and host.SYSTEM == "linux":
        name = f"/lib{library.stem}.so"
        yield from (Place(LDCONFIG, os.path.dirname(path), is_install=False) for path in disk.ldconfig if name in path)


def _toolkit_root(library_folder: str) -> str:
    return re.sub(r"([/\\]targets[/\\][^/\\]+)?[/\\](lib|lib64|bin)([/\\][^/\\]+)?$", "", library_folder)


def _linux_places(disk: Disk) -> Iterator[Place]:
    for pattern in ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda"):
        yield from (Place(TOOLKIT, root) for root in disk.matching(host.ROOT, pattern))
    yield from (Place(SYSTEM, _system_path(root)) for root in ("usr/local", "usr"))
    # The HPC SDK keeps the math libraries beside its toolkit, not in it.
    toolkits = (root for name in TOOLKIT_VARIABLES for root in _variable(name))
    named = [re.sub(r"/cuda(/[0-9.]+)?$", "", root) for root in toolkits if "hpc_sdk" in root]
    installed = disk.matching(host.ROOT, f"opt/nvidia/hpc_sdk/Linux_{host.MACHINE}/*")
    for sdk in (*_variable("NVHPC_ROOT"), *named, *installed):
        for part in ("math_libs", "cuda", "comm_libs"):
            yield from (Place(HPC_SDK, root) for root in disk.matching(sdk, f"{part}/[0-9]*"))


def _windows_places(disk: Disk, library: Library | None) -> Iterator[Place]:
    own = [library.program_files] if library and library.program_files else []
    for folder in _variable("PROGRAMW6432") or _variable("PROGRAMFILES"):
        for pattern in (*own, "NVIDIA GPU Computing Toolkit/CUDA/v*"):
            yield from (Place(PROGRAM_FILES, root) for root in disk.matching(folder, pattern))
