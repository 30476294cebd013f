"""Where copies of a library may lie. Nothing here loads one."""

import glob
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from plait.toolchain._catalogue import Build, Library

ALREADY_LOADED = "was-already-loaded-from-elsewhere"


@dataclass(frozen=True)
class Copy:
    path: str  # a bare file name leaves the search to the system's loader
    source: str


def loaded_path(build: Build) -> str | None:
    """The file by which this process already has the library."""
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith(build.file):
            return path
    return None


def override_path(library: Library, build: Build) -> str | None:
    """The file that the user's variable names, itself or by its folder."""
    path = os.environ.get(library.override_variable)
    if not path:
        return None
    return os.path.abspath(os.path.join(path, build.file) if os.path.isdir(path) else path)


def installed_copies(build: Build) -> Iterator[Copy]:
    """The copies that may be of this build, best first."""
    for folder, source in _folders(build):
        path = os.path.abspath(os.path.join(folder, build.file))
        if os.path.isfile(path) and not _holds_another_major(folder, build.cuda):
            yield Copy(path, source)
    yield Copy(build.file, "system-search")


def _folders(build: Build) -> Iterator[tuple[str, str]]:
    for entry in sys.path:
        yield os.path.join(entry, build.folder), "site-packages"
    for variable, source in (("CONDA_PREFIX", "conda"), ("CUDA_PATH", "CUDA_PATH"), ("CUDA_HOME", "CUDA_HOME")):
        if root := os.environ.get(variable):
            yield os.path.join(root, "lib64"), source
            yield os.path.join(root, "lib"), source
    yield "/usr/local/cuda/lib64", "system-search"


def _holds_another_major(folder: str, cuda: int) -> bool:
    # cuSPARSE has one file name under CUDA 12 and 13; the runtime beside it tells them apart.
    majors = {name.split(".")[2] for name in glob.glob("libcudart.so.*", root_dir=folder)}
    return bool(majors) and str(cuda) not in majors
