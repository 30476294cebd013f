"""Prints the extra that fits this machine's driver and GPUs, or nothing. It runs before anything is installed."""

import ctypes
import sys

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # in CUdevice_attribute


def extra_for(driver_cuda: int, architectures: list[int]) -> str:
    oldest = min((sm for sm in architectures if sm >= 70), default=0)
    if driver_cuda < 12 or not oldest:
        return ""
    return "cu13" if driver_cuda >= 13 and oldest >= 75 else "cu12"  # CUDA 13 dropped Volta


def main() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    if driver.cuInit(0):
        return

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    architectures = [
        10 * ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, gpu) + ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, gpu)
        for gpu in range(ask("cuDeviceGetCount"))
    ]
    extra = extra_for(ask("cuDriverGetVersion") // 1000, architectures)
    if not extra:
        print("plait needs driver 525 or later and a Volta or newer GPU; using the CPU", file=sys.stderr)
    print(extra)


if __name__ == "__main__":
    main()
