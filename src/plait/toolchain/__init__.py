"""Finds and loads NVIDIA's libraries, one copy of each."""

from plait.toolchain._loading import DynamicLibNotFoundError, DynamicLibUnknownError, LoadedDL, load_nvidia_dynamic_lib

__all__ = ["DynamicLibNotFoundError", "DynamicLibUnknownError", "LoadedDL", "load_nvidia_dynamic_lib"]
