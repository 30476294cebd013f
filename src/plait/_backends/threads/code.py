"""The kernels' machine code. Numba makes it once; from then on llvmlite alone loads it from plait's cache on disk.

Numba's own cache would cost its import, ten times this one's time, and wants to write beside the sources.
"""

from __future__ import annotations

import hashlib
import os
import sys
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from plait._backends.threads import llvm
from plait._backends.threads.jobs import Instance
from plait._errors import DeviceError
from plait._runtime.host.disk_cache import read_cached, write_cached

_addresses: dict[Instance, int] = {}
_failures: list[str] = []  # so that `auto` tries only once
_lock = threading.RLock()

if sys.platform != "win32":  # a child must not inherit a compiler that is half way through
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def why_no_numba() -> str | None:
    return _failures[0] if _failures else _why_absent()


@cache
def _why_absent() -> str | None:
    if not find_spec("numba") or not find_spec("llvmlite"):
        return "it needs Numba; run `pip install numba`, or install plait's `threads` extra"
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return "NUMBA_DISABLE_JIT is set"
    return None


def is_loaded(instance: Instance) -> bool:
    return instance in _addresses


@cache
def was_compiled(instance: Instance) -> bool:
    """Says whether an earlier process compiled the kernel. The first answer takes the time of importing llvmlite."""
    try:
        with _lock:
            return read_cached(_key(instance)) is not None
    except Exception:  # `address_of` says what is wrong
        return False


def address_of(instance: Instance) -> int:
    if not (address := _addresses.get(instance)):
        with _lock:
            try:
                _addresses[instance] = address = _addresses.get(instance) or _load(instance)
            except Exception as error:  # releases that do not fit each other fail in every way, SystemError included
                _failures.append(
                    f"Numba does not work here: {error}. plait needs Numba 0.61 or later, with the llvmlite that it "
                    "asks for; try `pip install --upgrade numba llvmlite`"
                )
                raise DeviceError(_failures[-1]) from None
    return address


def _load(instance: Instance) -> int:
    key = _key(instance)
    code = read_cached(key)
    if code is None:
        from plait._backends.threads.kernels import compile_instance

        write_cached(key, code := compile_instance(instance))
    return llvm.load(code, instance.function)


@cache
def _sources() -> bytes:
    here = Path(__file__).parent
    files = [
        *(here / f"{name}.py" for name in ("jobs", "board", "llvm", "factors")),
        *sorted(here.glob("kernels/*.py")),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _key(instance: Instance) -> object:
    return _sources(), instance, *llvm.target()
