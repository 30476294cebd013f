"""A contraction on a GPU: its slices for each layout of the operands, and their workspace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from plait._core.cache import BoundedCache
from plait._einsum.dense.contraction import Contraction, Route
from plait._einsum.dense.gpu.lowering import Lowering, Timer
from plait._einsum.dense.gpu.routes import CopyingRoute, DirectRoute
from plait._einsum.dense.gpu.slices import GpuSlices
from plait._einsum.dense.gpu.tuning import Tuner
from plait._einsum.dense.gpu.workspace import HeldWorkspace, Shortage
from plait._einsum.dense.layouts import Layout, gpu_layout, packed_layout
from plait._einsum.order.tree import Order
from plait._einsum.parse.request import Request, model_of, pool_framework_of
from plait._einsum.schedule.sliced import NO_LIMIT, Limit, for_gpu
from plait._errors import OutOfMemoryError
from plait._problems.step import Tensor
from plait._runtime.arrays import Dense, StreamFramework
from plait._runtime.devices import open_gpu
from plait._runtime.places import Place

_MOST_LAYOUTS = 16
# While a named library lacks room: whether slices allow for its copies, and into how many shares the limit goes.
_ATTEMPTS = ((False, 1), (True, 1), (True, 4))
# cuTENSORMg always takes copies, and its workspace can be twenty times their size.
_ATTEMPTS_TO_SPREAD = ((True, 1), (True, 4), (True, 16), (True, 64))
_LEAST_WORTH_HALVING = 1 << 20


class GpuContraction(Contraction):
    def __init__(self, request: Request, order: Order, workspace: HeldWorkspace | None = None, **options: Any) -> None:
        """Each call borrows a workspace, unless `workspace` is given."""
        super().__init__(request, order, **options)
        self.gpu, self.workspace = open_gpu(request.device), workspace
        self._known = BoundedCache[GpuSlices](_MOST_LAYOUTS)
        self._planned: dict[Any, GpuSlices] = {}  # never evicted: a capture may need it

    def route(self, operands: Sequence[Dense], out: Dense | None, plain_scalars: bool, stream: int | None) -> Route:
        model_place = self.model_place(operands)
        model = self.model_at(model_place, [operand.source for operand in operands])
        pool_framework, layouts = pool_framework_of(out or model), self.layouts(operands, out)
        given = [model, *operands[: self._visible], *([out] if out else [])]
        kinds = [*{each.framework: each.stand_in(each.device) for each in given if pool_framework_of(each)}.values()]
        if not layouts or not pool_framework:
            return CopyingRoute(self, model_place)
        key = (*layouts, plain_scalars)
        slices, is_provisional = self._planned.get(key) or self._known.get(key), False
        if 0 in self.request.network.shape:
            slices = None
        elif not slices:
            place = Place.on(self.gpu.index, *kinds, stream=stream)
            limit = self.request.limit(bool(out), None if self.workspace else pool_framework)
            slices = self._prepare(layouts, plain_scalars, limit, place)
            is_provisional = slices.sliced_schedule.slicing.count > 1 and not limit.is_given and not self.workspace
            if not is_provisional:
                self._known.put(key, slices)
        route = DirectRoute(self, slices, layouts, kinds, pool_framework, CopyingRoute(self, model_place))
        route.is_provisional = is_provisional
        return route

    def layouts(self, operands: Sequence[Dense], out: Dense | None) -> list[Layout] | None:
        """Gives the layouts of the operands and the result, or None unless kernels can use them all in place."""
        request, network = self.request, self.request.network
        result = packed_layout(network.output, network.extents, request.dtype)
        if out and 0 not in out.shape:
            found = gpu_layout(out, network.output_axes, request.device)
            if not found or found.tensor.conjugated:
                return None
            result = found
        if network.is_empty:  # it is a sum of no terms, of a tensor that is never read
            return [Layout(((network.extents.index(0), 1),), Tensor(request.types.operands)), result]
        layouts = [gpu_layout(dense, axes, request.device) for dense, axes in zip(operands, network.axes, strict=True)]
        return [*filter(None, layouts), result] if all(layouts) else None

    def plan_for(
        self, operands: Sequence[Dense], out: Dense | None, plain_scalars: bool, place: Place, tune: bool
    ) -> GpuSlices:
        """Prepares all that a call on operands like these needs. Kernels must be able to read them in place."""
        layouts = self.layouts(operands, out) or self.layouts(operands, None)
        assert layouts and self.workspace
        addresses = _addresses_of(operands)
        is_tuned = tune and not self.request.network.is_empty and not self.request.devices
        tuner_for = partial(Tuner, place, addresses, framework=None) if is_tuned else None
        slices = self._prepare(layouts, plain_scalars, self.request.limit(bool(out)), place, tuner_for)
        while True:
            try:
                workspace = self.workspace.reserve(slices.workspace_bytes, place.stream)
                break
            except Shortage as shortage:
                slices = self.thinner(slices, plain_scalars, place, shortage)
        self._planned[(*layouts, plain_scalars)] = slices
        if not self.request.devices:
            slices.whole.make_graph([*addresses, 0, workspace], place.stream)
        return slices

    def tune(self, operands: Sequence[Dense], out: Dense | None, plain_scalars: bool, place: Place) -> None:
        """Times the candidates for single calls on operands like these, which kernels can read in place."""
        layouts, framework = self.layouts(operands, out), pool_framework_of(out or model_of(operands))
        assert layouts
        limit = self.request.limit(bool(out), framework)
        tuner_for = partial(Tuner, place, _addresses_of(operands), framework=framework)
        slices = self._prepare(layouts, plain_scalars, limit, place, tuner_for)
        if slices.sliced_schedule.slicing.count == 1 or limit.is_given:
            self._known.put((*layouts, plain_scalars), slices)

    def thinner(self, slices: GpuSlices, plain_scalars: bool, place: Place, shortage: Shortage) -> GpuSlices:
        """Gives slices with half the workspace, since a pool may be fragmented, or else raises `shortage`."""
        may_slice = not (self.request.limit(has_out=True).is_given or self.request.network.is_empty)
        if may_slice and slices.workspace_bytes > _LEAST_WORTH_HALVING:
            with suppress(OutOfMemoryError):
                half = Limit(slices.workspace_bytes // 2, is_given=False)
                return self._prepare(slices.layouts, plain_scalars, half, place)
        raise shortage

    def _prepare(
        self,
        layouts: Sequence[Layout],
        plain_scalars: bool,
        limit: Limit,
        place: Place,
        tuner_for: Callable[[int], Tuner] | None = None,
    ) -> GpuSlices:
        request, network, order = self.request, self.request.network, self.order
        values = [layout.value for layout in layouts[:-1]]
        if network.is_empty:
            network, order = replace(network, axes=(values[0].term,)), order._replace(path=())
            limit = NO_LIMIT
        failure = None
        with replace(place, allocator=None).allocating("preparing a contraction"):
            for room_for_copies, share in _ATTEMPTS_TO_SPREAD if request.devices else _ATTEMPTS:
                target = limit._replace(nbytes=limit.nbytes // share)
                try:
                    sliced_schedule = for_gpu(
                        network, order, values, request.types, request.backend, target,
                        plain_scalars=plain_scalars, room_for_copies=room_for_copies,
                    )  # fmt: skip
                except OutOfMemoryError:
                    if not failure:
                        raise
                    break
                lowering = Lowering(self.gpu, sliced_schedule, layouts, request, limit.nbytes)
                try:
                    timer = _timer(tuner_for, lowering.arena.nbytes) if tuner_for else None
                    return GpuSlices(self.gpu, sliced_schedule, layouts, lowering.run(timer))
                except OutOfMemoryError as error:
                    failure, timer = str(error), None
        raise OutOfMemoryError(f"{request.title} does not fit {limit}: {failure}")


def _addresses_of(operands: Sequence[Dense]) -> list[int]:
    return [each.framework.memory_of(each)[0] for each in operands if isinstance(each.framework, StreamFramework)]


def _timer(tuner_for: Callable[[int], Tuner], workspace_bytes: int) -> Timer | None:
    """Gives a timer of kernels, or None if its workspace does not fit, so that the steps are chosen by rule."""
    try:
        return tuner_for(workspace_bytes).timer
    except Shortage:
        return None
