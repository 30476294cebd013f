"""A contraction of dense operands, prepared for a plan or for a step of a contraction with sparse ones."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._core.cache import BoundedCache
from plait._core.kernel import GpuKernel
from plait._core.prepared import Prepared, as_planned, closed_plan, kinds_of
from plait._einsum.dense.constants import Folded, checked_constants, fold
from plait._einsum.dense.contraction import Contraction, Route, Slices
from plait._einsum.dense.gpu.contraction import GpuContraction
from plait._einsum.dense.gpu.routes import DirectRoute, on_gpu
from plait._einsum.dense.gpu.slices import GpuSlices
from plait._einsum.dense.gpu.workspace import HeldWorkspace
from plait._einsum.dense.host.contraction import HostContraction
from plait._einsum.order.choice import ONE_CALL, PLANNED_CALLS, choose_order
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import model_of
from plait._einsum.parse.signature import describe_all, scalars_for, signature_of
from plait._einsum.schedule.report import describe_stages, main_backend
from plait._runtime.arrays import Dense, describe
from plait._runtime.devices import device_name
from plait._runtime.memory import format_bytes
from plait._runtime.numbers.scalars import Factor, are_plain
from plait._runtime.places import Place

_MOST_ROUTES = 64


class PreparedContraction(Prepared):
    def __init__(
        self, subscripts: Subscripts, given: Sequence[Any], keywords: Keywords, tune: bool, constants: Any = None
    ) -> None:
        options, progress = keywords.options(TENSOR_BACKENDS), keywords.progress
        operands, target = describe_all(given), None if keywords.out is None else describe(keywords.out, "out")
        request = keywords.request(subscripts, operands, target, options)
        constants, model = checked_constants(constants, len(operands)), model_of(operands)
        if not target:
            request.require_room_for_result(model)
        self._request, self._options, self._progress = request, options, progress
        self.title = request.title
        plain = are_plain(*scalars_for(request, keywords.alpha, keywords.beta, has_out=True))
        variables = {place: operand for place, operand in enumerate(operands) if place not in constants}
        self.kinds = kinds_of({f"operand {place}": each for place, each in variables.items()})
        self._out_kind = request.network.shape, request.dtype, (target or model).device

        place, limit = options.place(request.device, model, *operands, target), request.limit(bool(target))
        if place.gpu:
            place.gpu.refuse_capture(place.stream, "making a plan")
        order = choose_order(request, limit, PLANNED_CALLS if tune else ONE_CALL, progress, constants)
        with place.gpu.made_current() if place.gpu else nullcontext():
            folded = fold(request, order, operands, constants, limit, place, progress)
            examples = [*variables.values(), *describe_all(folded.arrays)]
            is_variable = any(each is model for each in variables.values())
            stand_in = None if is_variable else model.stand_in(model.device)
            self._prepare(folded, examples, target, stand_in, plain, place, tune and not options.deterministic)
            place.wait()
        self._constants, self._contracted_bytes = folded.arrays, folded.contracted_bytes
        held = format_bytes(sum(each.nbytes for each in folded.arrays))
        self._constants_note = f"{len(constants)}, held as {len(folded.arrays)} in {held}"
        self._routes = BoundedCache[Route](_MOST_ROUTES)

    def _prepare(
        self,
        folded: Folded,
        examples: list[Dense],
        out: Dense | None,
        model: Dense | None,
        plain: bool,
        place: Place,
        tune: bool,
    ) -> None:
        self._contraction: Contraction | None
        self._slices: Slices
        self._workspace = HeldWorkspace(place, folded.arrays) if place.gpu else None
        if not place.gpu:
            self._contraction = on_host = HostContraction(
                folded.request, folded.order, constants=len(folded.arrays), model=model
            )
            self._slices = on_host.route(examples, out, plain, None).slices
            return
        self._contraction = GpuContraction(
            folded.request, folded.order, self._workspace, constants=len(folded.arrays), model=model
        )
        with place.allocating("making a plan"):
            examples = on_gpu(examples, self._contraction, place)
        self._slices = self._contraction.plan_for(examples, out, plain, place, tune)

    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        contraction, constants = self._contraction, self._constants
        if not contraction:
            raise closed_plan()
        alpha, beta = scalars_for(self._request, alpha, beta, out is not None)
        route, arrays, addresses = self._route(contraction, (*operands, *constants), out, alpha, beta, stream)
        return route(arrays, addresses, out, alpha, beta, stream, self._options.allocator, self._progress)

    def as_kernel(self, operands: Sequence[Any], out: Any) -> GpuKernel | None:
        """Gives the kernel for operands laid out like these, or None if they must be copied. There are no constants."""
        assert self._contraction
        route = self._route(self._contraction, operands, out, 1, 0, self._options.stream)[0]
        return route.as_kernel(self._options.allocator) if isinstance(route, DirectRoute) else None

    def _route(
        self, contraction: Contraction, given: Sequence[Any], out: Any, alpha: Factor, beta: Factor, stream: int | None
    ) -> tuple[Route, Sequence[Any], list[int]]:
        """Gives a call's route, arrays and addresses. `given` ends with the constants."""
        arrays, kinds, addresses = signature_of(given, out)
        key = (plain := are_plain(alpha, beta), *kinds)
        if not (route := self._routes.get(key)):
            dense = self.as_planned(arrays[: len(self.kinds)])
            target = None if out is None else as_planned(out, "out", self._out_kind)
            if target:
                target.framework.prepare_to_write(target)
            route = contraction.route([*dense, *describe_all(given[len(dense) :])], target, plain, stream)
            self._routes.put(key, route)
        return route, arrays, addresses

    @property
    def backend(self) -> str:
        asked = self._request.backend
        return main_backend(self._slices.sliced_schedule, self._slices.reports) if asked == "auto" else asked

    @property
    def workspace_bytes(self) -> int:
        if not self._contraction:
            return 0
        return self._contracted_bytes + (self._workspace.nbytes if self._workspace else self._slices.workspace_bytes)

    def explain(self) -> str:
        request, slices = self._request, self._slices
        lines = [
            f"{request.title}: {request.dtype} on {device_name(request.device)}" + "; closed" * (not self._contraction)
        ]
        if self._constants:
            lines.append(f"Constants: {self._constants_note}")
        if isinstance(slices, GpuSlices) and slices.whole.has_graph:
            lines.append("Replayed as a CUDA graph")
        peak = self._contracted_bytes + slices.workspace_bytes
        return "\n".join([*lines, *describe_stages(slices.sliced_schedule, slices.reports, peak)])

    def close(self) -> None:
        self._contraction, self._constants = None, []
        self._routes.clear()
        if self._workspace:
            self._workspace.close()
        if isinstance(self._slices, GpuSlices):
            with self._slices.lock:
                self._slices.whole.drop_graph()
