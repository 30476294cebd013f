"""Loads one copy of a library, after those that it needs, and checks it."""

import contextlib
import ctypes
import glob
import os
import sys
import threading
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from plait._errors import PlaitError
from plait.toolchain._catalogue import Build, Library, catalogue
from plait.toolchain._search import ALREADY_LOADED, Copy, installed_copies, loaded_path, override_path


class DynamicLibNotFoundError(PlaitError, RuntimeError):
    """No usable copy of the library was found."""


class DynamicLibUnknownError(DynamicLibNotFoundError):
    """The name is not one that plait knows."""


class _OverrideConflictError(PlaitError, RuntimeError):
    """Not a missing library, so no caller takes it as a reason to go on without one."""


@dataclass(frozen=True)
class LoadedDL:
    """A library that this process has loaded. `version` is None where the library cannot tell it."""

    abs_path: str
    was_already_loaded_from_elsewhere: bool
    _handle_uint: int
    found_via: str
    version: Version | None


_lock = threading.RLock()
_loaded: dict[tuple[str, int | None], LoadedDL] = {}


def load_nvidia_dynamic_lib(libname: str, *, cuda: int | None = None) -> LoadedDL:
    """Load "cusparse", "nvrtc" or "nvJitLink", built for CUDA major `cuda` (by default the newest found).

    A copy that the process already has is adopted and checked. `PLAIT_<NAME>_PATH` names the file, or its folder.
    """
    if libname not in catalogue():
        raise DynamicLibUnknownError(f"plait knows no library {libname!r}; it knows {', '.join(catalogue())}")
    with _lock:
        if (libname, cuda) not in _loaded:
            _loaded[libname, cuda] = _load(catalogue()[libname], cuda)
        return _loaded[libname, cuda]


def _load(library: Library, cuda: int | None) -> LoadedDL:
    if sys.platform != "linux":
        raise DynamicLibNotFoundError(f"plait loads {library.name} on Linux only, and this is {sys.platform}")
    builds = [build for build in library.builds if cuda in (None, build.cuda)]
    if not builds:
        raise DynamicLibNotFoundError(f"{library.name} for CUDA {cuda} was asked for; plait supports CUDA 12 and 13")
    failures: list[str] = []
    for build, copy in _copies(library, builds):
        try:
            handle = _open(library, build, copy)
        except OSError as error:
            failures.append(f"{copy.path} ({copy.source}): {error}")
            continue
        # It cannot be unloaded, and a second copy would be worse than none: an unfit one ends the search.
        return _checked(library, builds, copy, handle)
    raise DynamicLibNotFoundError(
        f"no usable {library.name} was found. Tried:\n  "
        + "\n  ".join(dict.fromkeys(failures))
        + f"\nTry `pip install {builds[0].wheel}`, or set {library.override_variable} to the library's file."
    )


def _copies(library: Library, builds: list[Build]) -> list[tuple[Build, Copy]]:
    for build in builds:
        if present := loaded_path(build):
            override = override_path(library, build)
            if override and os.path.realpath(override) != os.path.realpath(present):
                raise _OverrideConflictError(
                    f"{library.override_variable} asks for {override}, but this process has already loaded "
                    f"{present}. Load {library.name} through plait before importing what loaded it, "
                    "or unset the variable."
                )
            return [(build, Copy(present, ALREADY_LOADED))]
    overrides = [(build, Copy(path, "override")) for build in builds if (path := override_path(library, build))]
    found = overrides or [(build, copy) for build in builds for copy in installed_copies(build)]
    # What the system's loader finds may be of any major, so it comes after every copy with a known path.
    return sorted(found, key=lambda entry: not os.path.isabs(entry[1].path))


def _open(library: Library, build: Build, copy: Copy) -> ctypes.CDLL:
    for name in library.needs:
        # Newer releases drop some needs; where one is really missing, the loader's own message names it.
        with contextlib.suppress(DynamicLibNotFoundError):
            load_nvidia_dynamic_lib(name, cuda=build.cuda)
    if folder := os.path.dirname(copy.path):
        for pattern in library.companions:
            for name in glob.glob(pattern, root_dir=folder):
                ctypes.CDLL(os.path.join(folder, name))
    return ctypes.CDLL(copy.path, mode=os.RTLD_NOW | os.RTLD_GLOBAL)


def _checked(library: Library, builds: list[Build], copy: Copy, handle: ctypes.CDLL) -> LoadedDL:
    path = copy.path if os.path.isabs(copy.path) else next(filter(None, map(loaded_path, builds)), copy.path)
    advice = f"Try `pip install {builds[0].wheel}`, and check {library.override_variable} if it is set."
    try:
        version = _version(library.name, handle)
    except AttributeError:
        raise DynamicLibNotFoundError(f"{path} ({copy.source}) is not {library.name}. {advice}") from None
    if version is not None and not any(version in SpecifierSet(build.versions) for build in builds):
        majors = " or ".join(str(build.cuda) for build in builds)
        raise DynamicLibNotFoundError(
            f"{library.name} for CUDA {majors} was asked for, but {path} ({copy.source}) is version {version}, "
            f"which belongs to another CUDA. {advice}"
        )
    return LoadedDL(path, copy.source == ALREADY_LOADED, handle._handle, copy.source, version)


def _version(name: str, handle: ctypes.CDLL) -> Version | None:
    numbers = [ctypes.c_int() for _ in range(3 if name == "cusparse" else 2)]
    if name == "cusparse":  # cusparseGetVersion needs a GPU
        for part, number in enumerate(numbers):
            handle.cusparseGetProperty(part, ctypes.byref(number))
    elif name == "nvJitLink" and not hasattr(handle, "nvJitLinkVersion"):  # early CUDA 12 releases lack it
        return None
    else:
        getattr(handle, f"{name}Version")(*map(ctypes.byref, numbers))
    return Version(".".join(str(number.value) for number in numbers))
