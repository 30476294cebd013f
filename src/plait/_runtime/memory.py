"""What memory there is, and the user's allocator."""

from collections.abc import Callable
from typing import Any, TypeAlias

import psutil

from plait._errors import InvalidTypeError, OutOfMemoryError
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.host.control_groups import memory_quota, unused_memory_quota

Allocator: TypeAlias = Callable[[int], Any]

_ALWAYS_FITS = 1 << 26


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def total_host_bytes() -> int:
    return int(min(psutil.virtual_memory().total, memory_quota()))


def available_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, unused_memory_quota()))


def fits_on_host(needed: float) -> bool:
    return needed <= _ALWAYS_FITS or needed <= available_host_bytes()


def require_host_memory(needed: int, what: str) -> None:
    """Refuses now what the system would otherwise grant, and then kill the process for using."""
    if not fits_on_host(needed):
        raise OutOfMemoryError(
            f"{what} needs {format_bytes(needed)} of memory, but {format_bytes(available_host_bytes())} is available"
        )


def require_within_limit(needed: int, limit: int | None, what: str) -> None:
    if limit is not None and needed > limit:
        raise OutOfMemoryError(
            f"{what} needs {format_bytes(needed)}, which is more than memory_limit={limit}; raise it"
        )


def allocate_aligned(allocator: Allocator, size: int) -> tuple[int, object]:
    """Gives an aligned address with `size` bytes behind it, and the object that keeps them."""
    address, block = _allocate(allocator, size)
    if address % ALIGNMENT:
        address, block = _allocate(allocator, size + ALIGNMENT)
    return address + -address % ALIGNMENT, block


def _allocate(allocator: Allocator, size: int) -> tuple[int, object]:
    block = allocator(size)
    address = getattr(block, "ptr", None)
    if not isinstance(address, int):
        raise InvalidTypeError(
            f"allocator({size}) returned a {type(block).__name__}; it must return an object whose `ptr` "
            "is a GPU address, as cupy.cuda.alloc does"
        )
    if not address:
        raise OutOfMemoryError(f"allocator({size}) returned a null pointer")
    return address, block
