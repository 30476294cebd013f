"""The driver and the GPUs, as the driver itself reports them."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from plait.toolchain._compat import policy
from plait.toolchain._doctor.child import ChildError, run_in_child
from plait.toolchain._doctor.findings import ERROR, INFO, OK, WARNING, Finding
from plait.toolchain._errors import DynamicLibNotFoundError
from plait.toolchain._loading import load_nvidia_dynamic_lib
from plait.toolchain._versions import capability, driver_release

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # in CUdevice_attribute
_STUB, _NO_DEVICE = 34, 100
_START_FAILURES = {
    803: "its library and its kernel module are of different releases, as after an upgrade with no reboot",
    804: "a cuda-compat package is in the way, and this GPU does not support one",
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
    """`cuda` is the major of what is installed."""
    if driver.failure or driver.status not in (0, _STUB, _NO_DEVICE):
        cause = driver.failure or _START_FAILURES.get(driver.status, f"cuInit returns {driver.status}")
        advice = "remove cuda-compat from LD_LIBRARY_PATH" if driver.status == 804 else "sudo reboot"
        yield Finding(ERROR, "driver", f"the driver does not start: {cause}", advice)
        return
    if not driver.cuda:
        yield Finding(INFO, "driver", "there is no NVIDIA driver, so plait runs on the CPU")
        return
    level = driver.cuda // 1000
    message = f"driver {driver.release or 'of unknown release'}, for CUDA up to {level}.{driver.cuda % 1000 // 10}"
    if refusal := policy.refusal_of_driver(max(cuda or 12, 12), level):
        upgrade = f"install driver {policy.first_driver(max(cuda or 12, 12)) or 'of a later release'} or later"
        advice = f"{new_environment(level)}  # or {upgrade}" if level >= 12 else upgrade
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
            yield Finding(
                severity, "gpu", f"{message}: {refusal}", new_environment(other) if other else "use device='cpu'"
            )
        else:
            yield Finding(OK, "gpu", message)


def new_environment(cuda: int) -> str:
    """Wheels of two CUDA majors cannot share one."""
    return f"python -m venv .venv-cu{cuda} && .venv-cu{cuda}/bin/pip install '.[cu{cuda}]'"
