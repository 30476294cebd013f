"""nvmath's bindings of a library, over the copy that the toolchain chose."""

import importlib
from typing import Any

from plait import toolchain
from plait._errors import DeviceError
from plait._runtime.devices import load_library


def nvmath_bindings(name: str, architecture: int) -> tuple[Any, toolchain.LoadedDL]:
    loaded = load_library(name, architecture)
    try:
        api = importlib.import_module(f"nvmath.bindings.{name}")  # it calls the copy that is loaded
        api.get_version() if name == "cutensor" else api.get_property(0)  # binds the symbols
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"nvmath-python's bindings do not work ({error}); try `pip install nvmath-python`") from None
    return api, loaded
