"""nvmath's bindings of a library, over the copy that the toolchain chose."""

import importlib
from collections.abc import Callable
from typing import Any

from plait import toolchain
from plait._errors import DeviceError
from plait._runtime.devices import load_library


def nvmath_bindings(
    name: str, architecture: int, ask_version: Callable[[Any], object]
) -> tuple[Any, toolchain.LoadedDL]:
    loaded = load_library(name, architecture)
    try:
        api = importlib.import_module(f"nvmath.bindings.{name}")  # it calls the copy that is loaded
        ask_version(api)  # binds the symbols
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"nvmath-python's bindings do not work ({error}); try `pip install nvmath-python`") from None
    return api, loaded
