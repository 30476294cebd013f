"""The driver and the GPUs, as the driver itself reports them."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from plait.toolchain._advice import drop_from_loader_path, new_environment
from plait.toolchain._catalogue import OLDEST_CUDA_MAJOR, libraries
from plait.toolchain._compat import policy
from plait.toolchain._doctor.child import ChildError, run_in_child
from plait.toolchain._doctor.findings import ERROR, INFO, OK, WARNING, Finding
from plait.toolchain._errors import DynamicLibNotFoundError
from plait.toolchain._loading import load_nvidia_dynamic_lib
from plait.toolchain._search import places
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._versions import capability, driver_release

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # in CUdevice_attribute
_STUB, _NO_DEVICE = 34, 100
# By cuInit's status: the cause, and what mends it.
_START_FAILURES = {
    802: (
        "the system is not ready, as when Fabric Manager is not running",
        "sudo systemctl start nvidia-fabricmanager",
    ),
    803: (
        "its library and its kernel module are of different releases",
        "sudo reboot  # after an upgrade; in a container, remove the cuda-compat package",
    ),
    804: ("a cuda-compat package is in the way, and this GPU does not support one", "remove the cuda-compat package"),
}


class Gpu(NamedTuple):
    name: str
    architecture: int


class Driver(NamedTuple):
    release: str | None = None
    cuda: int = 0  # the newest CUDA that it serves, 12040 for 12.4; 0 without a driver
    status: int = 0  # of cuInit
    gpus: Sequence[Gpu] = ()
    failure: str | None = None

    @property
    def architectures(self) -> list[int]:
        return sorted({gpu.architecture for gpu in self.gpus})


def read_driver() -> Driver:
    try:
        answer = run_in_child(_ask_driver, seconds=30)
    except ChildError as error:
        return Driver(failure=f"starting it {error}")
    return Driver(**answer | {"gpus": [Gpu(*gpu) for gpu in answer.get("gpus", ())]})


def _ask_driver() -> dict[str, Any]:
    try:
        loaded = load_nvidia_dynamic_lib("cuda")
    except DynamicLibNotFoundError:
        return {}
    api = ctypes.CDLL(loaded.abs_path, handle=loaded._handle_uint)

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(api, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def describe(device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        api.cuDeviceGetName(name, len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", part, device) for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
        return Gpu(name.value.decode(errors="replace"), 10 * major + minor)

    status = api.cuInit(0)
    return {
        "release": driver_release(loaded.version) if loaded.version else None,
        "cuda": 0 if status == _STUB else ask("cuDriverGetVersion"),
        "status": status,
        "gpus": [] if status else [describe(ask("cuDeviceGet", index)) for index in range(ask("cuDeviceGetCount"))],
    }


def driver_findings(driver: Driver, cuda: int | None) -> Iterator[Finding]:
    """Gives the findings about the driver and the GPUs. `cuda` is the major of what is installed."""
    if driver.failure or driver.status not in (0, _STUB, _NO_DEVICE):
        other = driver.failure or f"cuInit returns {driver.status}", "reinstall the driver; `nvidia-smi` may say more"
        cause, advice = _START_FAILURES.get(driver.status, other)
        yield Finding(ERROR, "driver", f"the driver does not start: {cause}", advice)
        return
    if not driver.cuda:
        yield Finding(INFO, "driver", "there is no NVIDIA driver, so plait runs on the CPU")
        return
    level = driver.cuda // 1000
    message = f"driver {driver.release or 'of unknown release'}, for CUDA up to {level}.{driver.cuda % 1000 // 10}"
    needed = max(cuda or 0, OLDEST_CUDA_MAJOR)
    if refusal := policy.refusal_of_driver(needed, level):
        upgrade = f"install driver {policy.first_driver(needed) or 'of a later release'} or later"
        advice = f"{new_environment(level)}  # or {upgrade}" if level >= OLDEST_CUDA_MAJOR else upgrade
        yield Finding(ERROR if cuda else WARNING, "driver", f"{message}: {refusal}", advice)
    else:
        yield Finding(OK, "driver", message)
    yield from _gpu_findings(driver, cuda)


def _gpu_findings(driver: Driver, cuda: int | None) -> Iterator[Finding]:
    if not driver.gpus:
        yield Finding(INFO, "gpu", "the driver sees no GPU; if there is one, check CUDA_VISIBLE_DEVICES")
    refusals = {architecture: policy.refusal_of_gpu(cuda, architecture) for architecture in driver.architectures}
    for index, gpu in enumerate(driver.gpus):
        message = f"cuda:{index} is {gpu.name}, SM {capability(gpu.architecture)}"
        if refusal := refusals[gpu.architecture]:
            other = policy.cuda_for(driver.cuda // 1000, [gpu.architecture])
            severity = ERROR if cuda and all(refusals.values()) else WARNING
            advice = new_environment(other) if other else "use device='cpu'"
            yield Finding(severity, "gpu", f"{message}: {refusal}", advice)
        else:
            yield Finding(OK, "gpu", message)


def false_driver_findings(inventory: Inventory) -> Iterator[Finding]:
    """Reports a stub or broken file that the loader takes for the driver. plait passes over it; nothing else does."""
    library = libraries()["cuda"]
    found = inventory.copies(library) if library.is_available else []
    # The loader tries no other processor's file, no dangling link, and not the name that only linkers use.
    copies = [c for c in found if not c.is_foreign and os.path.exists(c.path) and not c.path.endswith(".so")]
    # Without a driver, a stub is how programs get linked in a container's build.
    if not all(copy.is_stub for copy in copies) and (first := copies[0]).damage:
        is_by_variable = first.source == places.loader_variable()
        advice = drop_from_loader_path(os.path.dirname(first.path)) if is_by_variable else "reinstall the driver"
        yield Finding(ERROR, "driver", f"the loader takes {first} for the driver, but {first.damage}", advice)
