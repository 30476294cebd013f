"""A call's checked arguments: all that decides its order, whatever the operands' strides."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from plait._einsum.schedule.sliced import Limit
from plait._errors import InvalidValueError, OutOfMemoryError
from plait._problems.network import Network
from plait._runtime.arrays import NUMPY, Dense, DType, StreamFramework
from plait._runtime.devices import CPU, device_name, open_gpu
from plait._runtime.memory import available_host_bytes, format_bytes, require_host_memory, total_host_bytes
from plait._runtime.numbers.contraction_types import Types

ALWAYS_FITS = 1 << 24  # so few bytes are not worth asking what is free
_SHARE_OF_FREE = 0.9


@dataclass(frozen=True)
class Request:
    title: str
    network: Network
    dtypes: tuple[DType, ...]
    types: Types
    device: int
    backend: str
    deterministic: bool
    memory_limit: int | None
    optimize: Hashable
    devices: tuple[int, ...] = field(default=(), kw_only=True)  # over which cuTENSORMg spreads the products

    @property
    def dtype(self) -> DType:
        return self.types.result

    @property
    def result_bytes(self) -> int:
        return self.network.size(self.network.output) * self.dtype.itemsize

    def limit(self, has_out: bool, pool_framework: StreamFramework | None = None) -> Limit:
        """Gives the user's limit, or else what is free beside the result, in the pool that gives the memory."""
        if self.memory_limit is not None:
            return Limit(self.memory_limit, is_given=True)
        return limit_for(self.device, self.deterministic, pool_framework, beside=0 if has_out else self.result_bytes)

    def require_room_for_result(self, like: Dense) -> None:
        what = f"the result of {self.title}, of shape {self.network.shape},"
        if like.device == CPU:
            require_host_memory(self.result_bytes, what)
        if self.device != CPU and self.result_bytes > ALWAYS_FITS:
            free = _free_bytes(self.device, pool_framework_of(like))
            if self.result_bytes > free:
                raise OutOfMemoryError(
                    f"{what} needs {format_bytes(self.result_bytes)} of memory, "
                    f"but {device_name(self.device)} has {format_bytes(free)} free"
                )


def limit_for(device: int, deterministic: bool, pool_framework: StreamFramework | None, beside: int = 0) -> Limit:
    """Gives the memory limit for a call in which the user gives none."""
    # Slices change the order of sums, so a repeatable run must not depend on what else holds memory.
    if deterministic:
        total = total_host_bytes() if device == CPU else open_gpu(device).total_bytes
        return Limit(total // 2, is_given=True)
    return Limit(max(int((_free_bytes(device, pool_framework) - beside) * _SHARE_OF_FREE), ALWAYS_FITS), is_given=False)


def _free_bytes(device: int, pool_framework: StreamFramework | None) -> int:
    if device == CPU:
        return available_host_bytes()
    gpu = open_gpu(device)
    return pool_framework.free_bytes(gpu) if pool_framework else gpu.free_bytes()


def pool_framework_of(dense: Dense | None) -> StreamFramework | None:
    return dense.framework if dense and dense.device != CPU and isinstance(dense.framework, StreamFramework) else None


def model_of(operands: Sequence[Dense]) -> Dense:
    """Gives the operand whose kind the result takes: the first on a GPU, else the first that is not NumPy's."""
    return max(operands, key=lambda operand: (operand.device != CPU, operand.framework is not NUMPY))


def require_backend_on(device: int, backend: str, runs_on_host: bool) -> None:
    if backend != "auto" and runs_on_host != (device == CPU):
        raise InvalidValueError(
            f"backend={backend!r} runs on {'the CPU' if runs_on_host else 'a GPU'}, but the work is on "
            f"{device_name(device)}; pass device=, or backend='auto'"
        )
