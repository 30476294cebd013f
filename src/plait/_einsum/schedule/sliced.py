"""A schedule and its slices, for one back end and one limit on memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from plait._backends.cublas.product import LEAST_SCRATCH
from plait._backends.for_contractions import NETWORK_BACKENDS
from plait._einsum.order.tree import Order
from plait._einsum.schedule.arena import Arena, Need, arrange
from plait._einsum.schedule.slicing import MOST_SLICES, Slicer, Slicing, live_bytes
from plait._einsum.schedule.stages import Buffer, Schedule, Value, as_one_stage, pairwise
from plait._errors import InvalidValueError, OutOfMemoryError
from plait._problems.network import Network
from plait._problems.step import SCRATCH_ALIGNMENT, rounded_up
from plait._runtime.memory import format_bytes
from plait._runtime.numbers.contraction_types import Types
from plait._runtime.numbers.halves import is_half
from plait._runtime.numbers.sparse_types import sum_dtype

_SCRATCH_MARGIN = 4 << 20  # without scratch memory a long sum is not cut into parts, and leaves the GPU idle
_LEAST_MARGIN = LEAST_SCRATCH + 2048  # for cuBLAS, and for what a pool rounds; a tiny limit has none to spare


class Limit(NamedTuple):
    nbytes: int
    is_given: bool

    def __str__(self) -> str:
        return f"memory_limit={self.nbytes}" if self.is_given else f"the {format_bytes(self.nbytes)} that are free"


NO_LIMIT = Limit(2**1000, is_given=True)


@dataclass(frozen=True)
class SlicedSchedule:
    order: Order
    schedule: Schedule
    slicing: Slicing
    peak_bytes: int  # on the CPU; on a GPU the kernels decide
    seconds: float = 0.0  # an estimate, if it is sliced
    network_flops: int = 0  # of a stage that is a whole network, as if it took our order

    def stage_flops(self) -> list[int]:
        """Gives each stage's flops for one slice."""
        schedule, extents = self.schedule, self.slicing.extents
        return [
            self.network_flops if self.network_flops and len(stage.inputs) > 1 else schedule.flops(stage, extents)
            for stage in schedule.stages
        ]


def for_host(
    network: Network, order: Order, operands: Sequence[Value], types: Types, has_out: bool, limit: Limit
) -> SlicedSchedule:
    """Schedules for the CPU, with halves as float32. With no `out` or slices, the last value is the result itself."""
    schedule = pairwise(network, order.path, operands, sum_dtype(types.operands), fuse=False)
    buffers, last = [*schedule.intermediates().values(), *schedule.copies(of_results=False)], len(schedule.stages) - 1
    is_sliced = bool(order.sliced) or live_bytes(buffers, network.extents) > limit.nbytes
    if has_out or schedule.values[-1].dtype != types.result or is_sliced:
        total = Value(network.output, sum_dtype(types.result))
        buffers += [Buffer(total, 0, last), Buffer(total, last, last)]
    return _sliced(order, schedule, buffers, partial(live_bytes, buffers), limit)


def for_gpu(
    network: Network,
    order: Order,
    operands: Sequence[Value],
    types: Types,
    backend: str,
    limit: Limit,
    *,
    plain_scalars: bool = True,
    room_for_copies: bool = False,
) -> SlicedSchedule:
    """Schedules for a GPU. Halves stay in half precision only in a lone step with no slices to add up."""
    dtype, work = types.result, sum_dtype(types.operands)
    fuse, is_whole = backend in ("auto", "native"), backend in NETWORK_BACKENDS and bool(order.path)
    are_all_halves = is_half(dtype) and types.operands == dtype
    if are_all_halves and plain_scalars and not (is_whole or room_for_copies or order.sliced):
        schedule = pairwise(network, order.path, operands, dtype, fuse)
        if len(schedule.stages) == 1:
            return _on_gpu(order, schedule, limit, room_for_copies)
    schedule = pairwise(network, order.path, operands, work, fuse)
    if work != dtype or is_whole or not plain_scalars:
        schedule.finish(dtype)
    in_pairs = _on_gpu(order, schedule, limit, room_for_copies)
    if not is_whole:
        return in_pairs
    schedule = as_one_stage(network, operands, work)
    schedule.finish(dtype)
    order = order if order.is_given else order._replace(source=f"{backend}'s own")
    whole = _on_gpu(order, schedule, limit, room_for_copies, in_pairs.slicing)
    flops = sum(replace(in_pairs, slicing=whole.slicing).stage_flops())
    return replace(whole, seconds=in_pairs.seconds, network_flops=flops)


def intermediates_arena(schedule: Schedule, extents: Sequence[int]) -> Arena:
    return arrange([Need(each.nbytes(extents), each.first, each.last) for each in schedule.intermediates().values()])


def _on_gpu(
    order: Order, schedule: Schedule, limit: Limit, room_for_copies: bool, start: Slicing | None = None
) -> SlicedSchedule:
    copies = schedule.copies(of_results=True) if room_for_copies else []
    padding = SCRATCH_ALIGNMENT * (5 + max(len(stage.inputs) for stage in schedule.stages))  # all is rounded up
    margin = min(max(limit.nbytes // 16, _LEAST_MARGIN * (limit.nbytes >= 4 * _LEAST_MARGIN)), _SCRATCH_MARGIN)

    def peak_of(extents: Sequence[int]) -> int:
        nbytes = intermediates_arena(schedule, extents).nbytes
        return margin + (rounded_up(nbytes) + live_bytes(copies, extents) + padding if copies else nbytes)

    return _sliced(order, schedule, [*schedule.intermediates().values(), *copies], peak_of, limit, start)


def _own_slicing(order: Order, network: Network) -> Slicing:
    # What folding its constants leaves of a plan's network lacks some labels. Their slices would repeat the sum.
    sliced = order.sliced & {label for term in network.terms for label in term}
    slicing = Slicing(network, tuple(1 if label in sliced else extent for label, extent in enumerate(network.extents)))
    if slicing.count > MOST_SLICES:
        raise InvalidValueError(
            f"the order of optimize= has {slicing.count:,} slices, and plait takes at most {MOST_SLICES:,}; "
            "slice fewer indices"
        )
    return slicing


def _sliced(
    order: Order,
    schedule: Schedule,
    buffers: Sequence[Buffer],
    peak_of: Callable[[Sequence[int]], int],
    limit: Limit,
    start: Slicing | None = None,
) -> SlicedSchedule:
    slicing = start or _own_slicing(order, schedule.network)
    if (peak := peak_of(slicing.extents)) <= limit.nbytes and slicing.count == 1:
        return SlicedSchedule(order, schedule, slicing, peak)
    slicer = Slicer(schedule, buffers, order.machine)
    try:
        slicing = slicer.fit(slicing, limit.nbytes, peak_of)
    except OutOfMemoryError as reason:
        raise OutOfMemoryError(
            f"the contraction needs {format_bytes(peak)} of workspace, and slicing cannot bring that within {limit}: "
            f"{reason}. Allow more memory, or pass a better order as optimize="
        ) from None
    return SlicedSchedule(order, schedule, slicing, peak_of(slicing.extents), slicer.seconds(slicing))
