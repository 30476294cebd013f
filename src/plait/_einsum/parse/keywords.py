"""einsum's keyword arguments, as the user gave them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from plait._blocks.layout import MOST_AXES
from plait._core.options import Options, checked_memory_limit, checked_options
from plait._core.progress import Progress, check_progress
from plait._einsum.order.given import checked_optimize
from plait._einsum.parse.expression import Subscripts, network_of, title_of
from plait._einsum.parse.request import Request, model_of, require_backend_on
from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.arrays import NUMPY, Dense
from plait._runtime.cuda.launch import has_c_type
from plait._runtime.devices import CPU, all_gpus, checked_gpus, device_name, require_at_hand, resolve_device
from plait._runtime.memory import Allocator
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, Types, require_numbers, types_for
from plait._runtime.numbers.scalars import factor_of, on_device


class Keywords(NamedTuple):
    out: Any = None
    alpha: Any = 1
    beta: Any = 0
    optimize: Any = "auto"
    memory_limit: int | None = None
    progress: Progress = False
    backend: str = "auto"
    device: Any = None
    devices: Any = None
    stream: Any = None
    allocator: Allocator | None = None
    deterministic: bool = False

    def options(self, backends: Iterable[str]) -> Options:
        """Gives the options, after every check that needs no operands."""
        check_progress(self.progress)
        options = checked_options(backends, self.backend, self.device, self.stream, self.allocator, self.deterministic)
        if self.devices is not None and self.backend != "cutensormg":
            raise InvalidValueError(
                f"devices={self.devices!r} is only for backend='cutensormg', but backend={self.backend!r} works in "
                "one place; name that back end, or pass device="
            )
        if self.deterministic and self.backend == "cutensormg":
            raise InvalidValueError(
                "deterministic=True asks for the same bits in every run, which cuTENSORMg does not promise; "
                "use backend='auto'"
            )
        return options

    def request(
        self, subscripts: Subscripts, operands: Sequence[Dense], out: Dense | None, options: Options
    ) -> Request:
        """Gives the request for dense operands. If they are all on the host, they go to the first of `devices`."""
        devices = () if self.devices is None else checked_gpus(self.devices)
        if devices and options.device is None and all(each.device == CPU for each in (*operands, out) if each):
            options = options._replace(device=device_name(devices[0]))
        title, network = title_of(subscripts), network_of(subscripts, [operand.shape for operand in operands])
        if out and out.shape != network.shape:
            raise InvalidValueError(f"{title} gives shape {network.shape}, but out has shape {out.shape}")
        if len(network.shape) > MOST_AXES:
            raise InvalidValueError(f"{title} gives {len(network.shape)} axes, but an array has at most {MOST_AXES}")
        dtypes = tuple(operand.dtype for operand in operands)
        types, device = self.types_and_device(operands, out, options)
        limit, optimize = checked_memory_limit(self.memory_limit), checked_optimize(self.optimize)
        request = Request(
            title, network, dtypes, types, device, options.backend, options.deterministic, limit, optimize
        )
        return replace(request, devices=devices or all_gpus()) if options.backend == "cutensormg" else request

    def types_and_device(self, operands: Sequence[Dense], out: Dense | None, options: Options) -> tuple[Types, int]:
        """Gives the types in which these arrays are contracted, and where."""
        named = {f"operand {place}": operand for place, operand in enumerate(operands)}
        for name, operand in named.items():
            require_numbers(operand.dtype, name)
        types = types_for([operand.dtype for operand in operands], out.dtype if out else None, self.alpha, self.beta)
        scalars = on_device(alpha=factor_of(self.alpha, "alpha"), beta=factor_of(self.beta, "beta"))
        device = _work_device(options, {**named, **({"out": out} if out else {})}, scalars)
        if (device != CPU or (not out and model_of(operands).framework is not NUMPY)) and not has_c_type(types.result):
            raise InvalidTypeError(f"only NumPy has {types.result}; convert the operands, or use NumPy's on the CPU")
        if options.backend not in ("auto", "numpy", "native") and types.operands.name not in LIBRARY_CODES:
            raise InvalidValueError(
                f"backend={options.backend!r} has no {types.operands}; backend='auto' takes one that has"
            )
        return types, device


def _work_device(options: Options, arrays: dict[str, Dense], scalars: dict[str, Dense]) -> int:
    found = next((dense.device for dense in arrays.values() if dense.device != CPU), CPU)
    device = resolve_device(options.device, found)
    places = {name: dense.device for name, dense in {**arrays, **scalars}.items()}
    require_at_hand(device, options.device, "where the operands are", places)
    require_backend_on(device, options.backend, runs_on_host=options.backend == "numpy")
    return device
