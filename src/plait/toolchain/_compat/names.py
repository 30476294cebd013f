"""Which component, and which CUDA major, a package's name stands for on PyPI or conda-forge."""

import re
from typing import NamedTuple

from plait.toolchain._catalogue import FIRST_WITHOUT_SUFFIX, libraries
from plait.toolchain._compat.facts import COMPONENTS

_OTHER_NAMES = {
    "cuda-toolkit": "cuda",
    "cuda-version": "cuda",
    "cudatoolkit": "cuda",
    "cuquantum-python": "cuquantum",
    "libcusparse": "cusparse",
    "libcusparse-dev": "cusparse",
    "libnvjitlink": "nvjitlink",
    "libnvjitlink-dev": "nvjitlink",
    "nvidia-cusparse": "cusparse",
    "nvidia-nvjitlink": "nvjitlink",
}


class PackageName(NamedTuple):
    component: str | None  # None for a package of which only the CUDA major matters
    cuda: int | None
    family: str  # its name without the major


def package_named(name: str) -> PackageName | None:
    name = re.sub(r"[-_.]+", "-", name).lower()
    suffixed = re.fullmatch(r"(.+)-(?:cu|cuda)(1[0-9])x?", name)
    family, cuda = (suffixed[1], int(suffixed[2])) if suffixed else (name, None)
    toolkit_wheels = (library.wheel for library in libraries().values() if library.kind == "toolkit")
    if not cuda and family in toolkit_wheels:
        cuda = FIRST_WITHOUT_SUFFIX
    component = family if family in COMPONENTS else _OTHER_NAMES.get(family)
    loads_cuda = family == "cupy" or any(library.wheel == family for library in libraries().values())
    return PackageName(component, cuda, family) if component or (cuda and loads_cuda) else None
