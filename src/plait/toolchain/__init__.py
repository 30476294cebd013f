"""Finds, checks and loads NVIDIA's libraries, and knows which of their versions work together."""

from importlib import import_module as _import_module

from plait.toolchain._errors import (
    DynamicLibNotAvailableError,
    DynamicLibNotFoundError,
    DynamicLibUnknownError,
    UnsupportedArchError,
)

__all__ = [
    "SUPPORTED_HEADERS_CTK",
    "SUPPORTED_NVIDIA_LIBNAMES",
    "Candidate",
    "DynamicLibNotAvailableError",
    "DynamicLibNotFoundError",
    "DynamicLibUnknownError",
    "LoadedDL",
    "LocatedHeaderDir",
    "Resolution",
    "UnsupportedArchError",
    "find_nvidia_header_directory",
    "get_cuda_path_or_home",
    "load_nvidia_dynamic_lib",
    "locate",
    "locate_nvidia_header_directory",
    "resolve",
]

# Each name is imported on first use, so that loading a library does not pay for the resolver.
_HOMES = {
    "_loading": ["LoadedDL", "load_nvidia_dynamic_lib"],
    "_locating": ["SUPPORTED_NVIDIA_LIBNAMES", "Candidate", "get_cuda_path_or_home", "locate"],
    "_headers": [
        "SUPPORTED_HEADERS_CTK",
        "LocatedHeaderDir",
        "find_nvidia_header_directory",
        "locate_nvidia_header_directory",
    ],
    "_compat.resolution": ["Resolution", "resolve"],
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from plait.toolchain._compat.resolution import Resolution, resolve
    from plait.toolchain._headers import (
        SUPPORTED_HEADERS_CTK,
        LocatedHeaderDir,
        find_nvidia_header_directory,
        locate_nvidia_header_directory,
    )
    from plait.toolchain._loading import LoadedDL, load_nvidia_dynamic_lib
    from plait.toolchain._locating import SUPPORTED_NVIDIA_LIBNAMES, Candidate, get_cuda_path_or_home, locate
del TYPE_CHECKING


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(_import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module 'plait.toolchain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
