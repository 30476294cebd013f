"""Settles a request's order: the user's, or the quickest that a search finds, slices included."""

from __future__ import annotations

from collections.abc import Collection

from plait._core.cost_model import machine_for
from plait._core.progress import Progress
from plait._einsum.order.given import given_with_slices
from plait._einsum.order.search import Search
from plait._einsum.order.tree import Order
from plait._einsum.parse.request import Request
from plait._einsum.schedule.sliced import Limit, SlicedSchedule, for_gpu, for_host
from plait._einsum.schedule.stages import Value
from plait._errors import OutOfMemoryError
from plait._runtime.devices import CPU

# How many calls a search may cost.
ONE_CALL, PLANNED_CALLS = 20, 20_000
_MOST_SLICED = 4


def choose_order(
    request: Request, limit: Limit, calls: int, progress: Progress, constants: Collection[int] = ()
) -> Order:
    """Gives the order. If no slices fit `limit`, it refuses the request before anything is allocated."""
    network, machine = request.network, machine_for(request.device, request.types.operands)
    if request.optimize != "auto" or network.is_empty:
        path, source, sliced = given_with_slices(network, request.optimize)
        found = [(Order(path, source, machine, is_given=True, sliced=sliced), 0.0)]
    else:
        found = Search(network, machine, constants).run(calls, progress, request.deterministic)
    if network.is_empty:
        return found[0][0]
    best: tuple[float, Order] | None = None
    failures = []
    for order, seconds in found[:_MOST_SLICED]:
        if best and best[0] <= seconds:
            break
        try:
            sliced_schedule = trial_schedule(request, order, limit)
        except OutOfMemoryError as error:
            failures.append(error)
            continue
        if not best or max(sliced_schedule.seconds, seconds) < best[0]:
            best = max(sliced_schedule.seconds, seconds), order
    if not best:
        raise OutOfMemoryError(f"{request.title}: {failures[0]}")
    return best[1]


def trial_schedule(request: Request, order: Order, limit: Limit) -> SlicedSchedule:
    """Gives a sliced schedule by which to judge an order before the operands' layouts are known."""
    network = request.network
    operands = [Value(term, dtype) for term, dtype in zip(network.terms, request.dtypes, strict=True)]
    if request.device == CPU:
        return for_host(network, order, operands, request.types, False, limit)
    return for_gpu(network, order, operands, request.types, "native", limit)
