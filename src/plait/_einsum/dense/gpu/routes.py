"""The two routes of a call on a GPU: on the operands in place, or on copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait._core.kernel import FunctionKernel, GpuKernel, Strides
from plait._core.progress import Progress
from plait._einsum.dense.contraction import Route
from plait._einsum.dense.gpu.slices import GpuSlices
from plait._einsum.dense.gpu.workspace import Shortage, with_borrowed
from plait._einsum.dense.layouts import Layout, gpu_layout, reach_of
from plait._einsum.parse.request import pool_framework_of
from plait._errors import InvalidValueError
from plait._runtime.arrays import Dense, StreamFramework, describe
from plait._runtime.arrays.overlap import overlap
from plait._runtime.devices import CPU
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import DeviceScalar, Factor, are_plain, on_device
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._einsum.dense.gpu.contraction import GpuContraction


class DirectRoute(Route):
    """This route works on the operands in place, and takes all new memory from `pool_framework`.

    `kinds` has a stand-in array for each framework, and the first gives the stream.
    """

    def __init__(
        self,
        contraction: GpuContraction,
        slices: GpuSlices | None,
        layouts: Sequence[Layout],
        kinds: Sequence[Dense],
        pool_framework: StreamFramework,
        copying: CopyingRoute,
    ) -> None:
        super().__init__(contraction.request)
        network = contraction.request.network
        self._gpu, self._workspace, self._shape = contraction.gpu, contraction.workspace, network.shape
        self._contraction, self.slices = contraction, slices
        self._pool_framework, self._copying = pool_framework, copying
        self._lone_kernel = slices.lone_kernel if slices and not contraction.constants else None
        self._kinds, self._mixes_frameworks, leader = kinds, len(kinds) > 1, pool_framework_of(kinds[0])
        assert leader
        self._current_stream = leader.stream_reader(self._gpu)
        self._make_result = (
            pool_framework.array_maker(self._gpu, network.shape, self.request.dtype)
            if leader is pool_framework
            else None
        )
        *reaches, self._out_reach = (reach_of(layout, network) for layout in layouts)
        self._reaches = [] if network.is_empty else reaches

    def __call__(
        self,
        operands: Sequence[Any],
        addresses: list[int],
        out: Any,
        alpha: Factor,
        beta: Factor,
        stream: int | None,
        allocator: Allocator | None,
        progress: Progress,
    ) -> Any:
        gpu, slices = self._gpu, self.slices
        if not gpu.is_current():
            with gpu.made_current():
                return self(operands, addresses, out, alpha, beta, stream, allocator, progress)
        if gpu.pending_frees:
            gpu.release_pending()
        if stream is None and (self._mixes_frameworks or type(alpha) is DeviceScalar or type(beta) is DeviceScalar):
            place = Place.on(gpu.index, *self._kinds, *on_device(alpha=alpha, beta=beta).values())
            with place.in_order():
                return self(operands, addresses, out, alpha, beta, place.stream, allocator, progress)
        own_stream = self._current_stream() if stream is None else stream
        capturing = bool(own_stream) and gpu.is_capturing(own_stream)
        if capturing and self.request.devices:
            raise InvalidValueError(
                "backend='cutensormg' cannot be captured in a CUDA graph, because it allocates and works on streams "
                "of its own; call it outside the capture, or make a plan with another back end"
            )
        if out is None:
            if capturing:
                gpu.refuse_capture(own_stream, "a contraction without out=")
            out, address = self._new_result(stream, own_stream)
            addresses.append(address)
        elif slices and self._overlaps(operands, addresses, out, alpha, beta):
            return self._copying(operands, addresses, out, alpha, beta, own_stream, allocator, progress)
        else:
            self._pool_framework.note_write(out)
        if slices and self._lone_kernel:
            with slices.lock:
                self._lone_kernel.run(addresses, (), alpha, beta, own_stream)
        elif slices:
            self._run(slices, addresses, alpha, beta, Place(gpu, own_stream, allocator), capturing, progress)
        return out

    def as_kernel(self, allocator: Allocator | None) -> GpuKernel:
        """Gives the route of a result with elements for another program, whose owner's lock must guard it."""

        def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
            assert self.slices
            place, capturing = Place(self._gpu, stream, allocator), self._gpu.is_capturing(stream)
            self._run(self.slices, [*addresses], alpha, beta, place, capturing, progress=False)

        return self._lone_kernel or FunctionKernel(run)

    def _run(
        self,
        slices: GpuSlices,
        addresses: list[int],
        alpha: Factor,
        beta: Factor,
        place: Place,
        capturing: bool,
        progress: Progress,
    ) -> None:
        def queue(workspace: int) -> None:
            addresses.append(workspace)
            slices.run(addresses, alpha, beta, place.stream, capturing, progress)

        try:
            if self._workspace:
                self._workspace.run(slices.workspace_bytes, place.stream, capturing, queue)
                self.slices = slices  # a plan keeps what has fitted; a single call may find more memory next time
            elif slices.workspace_bytes:
                with_borrowed(place, self._pool_framework, slices.workspace_bytes, queue)
            else:
                queue(0)
            return
        except Shortage as shortage:
            slices = self._contraction.thinner(slices, are_plain(alpha, beta), place, shortage)
        self._run(slices, addresses, alpha, beta, place, capturing, progress)

    def _new_result(self, asked_stream: int | None, stream: int) -> tuple[Any, int]:
        try:
            if asked_stream is None and self._make_result:
                return self._make_result()
        except (MemoryError, RuntimeError):
            pass  # `empty` meets the same failure, and gives it one type
        try:
            return self._pool_framework.empty(self._gpu, self._shape, self.request.dtype, stream)
        except MemoryError as error:
            raise self._gpu.out_of_memory("making the result of a contraction", error) from None

    def _overlaps(self, operands: Sequence[Any], addresses: list[int], out: Any, alpha: Factor, beta: Factor) -> bool:
        start, end = addresses[-1] + self._out_reach[0], addresses[-1] + self._out_reach[1]
        for operand, address, (low, high) in zip(operands, addresses, self._reaches, strict=False):
            if address + low < end and start < address + high:
                dense = describe(operand, "an operand")
                dense.address = address  # a lazy conjugate is described without one
                if overlap(dense, describe(out, "out")):
                    return True
        if type(alpha) is DeviceScalar or type(beta) is DeviceScalar:
            return any(start <= each.address < end for each in on_device(alpha=alpha, beta=beta).values())
        return False


class CopyingRoute(Route):
    """This route copies host, JAX, misaligned and lazily negated operands, and an `out` that overlaps an operand."""

    def __init__(self, contraction: GpuContraction, model: int | None) -> None:
        super().__init__(contraction.request)
        self._contraction, self._model = contraction, model

    def __call__(
        self,
        operands: Sequence[Any],
        addresses: list[int],
        out: Any,
        alpha: Factor,
        beta: Factor,
        stream: int | None,
        allocator: Allocator | None,
        progress: Progress,
    ) -> Any:
        contraction, gpu, shape = self._contraction, self._contraction.gpu, self._contraction.request.network.shape
        given = [describe(operand, "an operand") for operand in operands]
        model, target = contraction.model_at(self._model, operands), None if out is None else describe(out, "out")
        if target:
            target.framework.prepare_to_write(target)
        scalars = on_device(alpha=alpha, beta=beta).values()
        place = Place.on(gpu.index, model, *given, target, *scalars, stream=stream, allocator=allocator)
        with place.allocating("a contraction whose operands overlap or must be copied,") as xp:
            if not target and (pool_framework := pool_framework_of(model)):
                result = pool_framework.empty(gpu, shape, self.request.dtype, place.stream)[0]
            elif target and beta:
                result = place.fetch(target).copy()
            else:
                result = (
                    xp.empty(shape, self.request.dtype)
                    if target or model.device == CPU
                    else place.result(shape, self.request.dtype)
                )
            readable = [*on_gpu(given, contraction, place), describe(result, "out")]
            route = contraction.route(readable[:-1], readable[-1], are_plain(alpha, beta), place.stream)
            addresses = [dense.framework.signature_of(dense.source)[1] for dense in readable]
            sources = [dense.source for dense in readable[:-1]]
            route(sources, addresses, result, alpha, beta, place.stream, allocator, progress)
            for dense in given:
                place.finish_reading(dense)
            return result if not target and pool_framework_of(model) else place.deliver(result, model, target)


def on_gpu(operands: Sequence[Dense], contraction: GpuContraction, place: Place) -> list[Dense]:
    """Gives each operand as it is if kernels can read it, and otherwise a copy. Call it while `allocating`."""
    return [
        dense if gpu_layout(dense, axes, place.device) else describe(place.fetch(dense), "an operand")
        for dense, axes in zip(operands, contraction.request.network.axes, strict=True)
    ]
