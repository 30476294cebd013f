"""A contraction of which each rank does some slices, by the ordinary einsum. The ranks then sum what they have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from opt_einsum import get_symbol

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._einsum.einsum import einsum
from plait._einsum.order.choice import ONE_CALL, PLANNED_CALLS
from plait._einsum.parse.expression import split_arguments
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import model_of, pool_framework_of
from plait._einsum.parse.signature import describe_all, scalars_for
from plait._einsum.schedule.sliced import Limit
from plait._einsum.schedule.slicing import Slice, Slicing
from plait._errors import InvalidTypeError
from plait._execution.operands import is_sparse
from plait._problems.network import UNIT, Network
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.devices import CPU, open_gpu
from plait._runtime.host.thread_limits import thread_count
from plait._runtime.numbers.scalars import DeviceScalar, Factor, Scalar, on_device
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place
from plait.distributed._einsum.cut import cut_for
from plait.distributed._einsum.replicas import checksum, summed
from plait.distributed._ranks.destination import Destination
from plait.distributed._ranks.team import Facts, Team, comparable

DOING = "distributed.einsum"


class SharedContraction:
    """A shared contraction holds the order and this rank's slices, but no array."""

    def __init__(self, team: Team, arguments: Sequence[Any], keywords: Keywords, tune: bool) -> None:
        """All ranks call this together. With `tune`, the search for an order may take as long as many calls."""
        self.team = team
        with team.collective_errors(DOING) as facts:
            calls = PLANNED_CALLS if tune else ONE_CALL
            self._subscripts, operands, out = described(arguments, keywords.out)
            device = team.device_for(keywords.device, max(each.device for each in (*operands, out) if each))
            self.options = keywords._replace(device=device).options(TENSOR_BACKENDS)
            self.request = request = keywords.request(self._subscripts, operands, out, self.options)
            if not out:
                request.require_room_for_result(model_of(operands))
            limit = request.limit(bool(out), pool_framework_of(model_of(operands)))
            facts["the subscripts, with their letters renamed"] = _spelled(request.network)
            facts["the operands' shapes"] = [each.shape for each in operands]
            facts["the operands' dtypes"] = [each.type.__name__ for each in request.dtypes]
            facts["the dtype of the sums"] = request.types.operands.type.__name__
            facts["the dtype of the result"] = request.dtype.type.__name__
            facts["deterministic="] = bool(self.options.deterministic)
            gpu_uuid = None if request.device == CPU else open_gpu(request.device).uuid
        ranks = team.ranks_sharing(gpu_uuid)
        with team.collective_errors(DOING):
            self.limit = self._own_limit(limit, ranks)
            cut = None if team.rank else cut_for(request, self.limit, calls, team.size)
        self._path, extents = team.comm.bcast(cut)
        self.slicing = Slicing(request.network, extents)
        slices = [] if request.network.is_empty else [*self.slicing]
        self.slices = slices[team.rank :: team.size]
        self.reaches = [_reach(request.network, slices[rank :: team.size]) for rank in range(team.size)]

    def _own_limit(self, limit: Limit, ranks: int) -> Limit:
        """Gives the user's limit, or else this rank's share of what is free beside its terms and those it sums."""
        request, part = self.request, limit.nbytes // ranks
        if request.memory_limit is not None:
            return limit
        terms_bytes = request.network.size(request.network.output) * sum_dtype(request.dtype).itemsize
        nbytes = max(part - 2 * terms_bytes, part // 8)
        return limit._replace(nbytes=1 << nbytes.bit_length() - 1)  # rounded, so that a repeated call finds its caches

    def place(self, *operands: Dense | None, stream: int | None) -> Place:
        return Place.on(self.request.device, *operands, stream=stream)

    def new_terms(self, place: Place) -> Array:
        return place.xp.zeros(self.request.network.shape, sum_dtype(self.request.types.operands))

    def own_slices(self, arrays: Sequence[Array], terms: Array) -> Iterator[tuple[Slice, list[Array], Array]]:
        """Gives each of this rank's slices, with its parts of the operands and of the array that it adds to."""
        network = self.request.network
        for piece in self.slices:
            parts = [piece.part_of(array, axes) for array, axes in zip(arrays, network.axes, strict=True)]
            yield piece, parts, piece.part_of(terms, network.output_axes)

    def on_slice(self, function: Callable[..., Any], parts: Sequence[Array], out: Array, beta: int, limit: int) -> Any:
        """Calls `function`, which is `einsum` or its planner, on one slice."""
        subscripts, options = self._subscripts, self.options
        if isinstance(subscripts, str):
            arguments = [subscripts, *parts]
        else:
            arguments = [each for pair in zip(parts, subscripts[0], strict=True) for each in pair]
            arguments += [] if subscripts[1] is None else [subscripts[1]]
        return function(
            *arguments, out=out, beta=beta, optimize=self._path, memory_limit=limit,
            backend=options.backend, allocator=options.allocator, deterministic=options.deterministic,
        )  # fmt: skip


class Run:
    """A run is one call. Until `finish` it talks to no other rank, and changes nothing."""

    def __init__(
        self, shared: SharedContraction, model: Dense, operands: dict[int, Dense], out: Dense | None,
        alpha: Any, beta: Any, stream: int | None, facts: Facts,
    ) -> None:  # fmt: skip
        """Adds to `facts` all that the result depends on."""
        self._shared, team, request = shared, shared.team, shared.request
        scale, factor = scalars_for(request, alpha, beta, bool(out))
        scalars = on_device(alpha=scale, beta=factor).values()
        self._place = place = shared.place(model, *operands.values(), out, *scalars, stream=stream)
        with place.allocating(DOING):
            self._alpha, self._beta = _on_host(place, scale, alpha), _on_host(place, factor, beta)
            facts["alpha"], facts["beta"] = comparable(self._alpha), comparable(self._beta)
            self._result = Destination(place, request.network.shape, request.dtype, model, out, 0)
            self._old = place.fetch(out) if out and self._beta else None
            if self._old is not None and team.size > 1:
                facts["the old values of out, which beta scales"] = f"checksum {checksum(place, self._old)}"
        self._operands, self.arrays = operands, fetched(team, place, operands, facts)

    def finish(self, arrays: Sequence[Array], add_slice: Callable[[Slice, list[Array], Array, int], object]) -> Any:
        """Sums the slices, with all ranks together. `add_slice` also takes beta, 0 where it need not read."""
        shared, place, team = self._shared, self._place, self._shared.team
        with team.collective_errors(DOING), place.allocating(DOING), _own_cores(team, place):
            terms, written = shared.new_terms(place), set()
            for piece, parts, out in shared.own_slices(arrays, terms):
                corner = tuple(piece.starts.get(label) for label in shared.request.network.output)
                add_slice(piece, parts, out, int(corner in written))
                written.add(corner)
        total = summed(team, place, terms, shared.reaches, self._scaled, DOING)
        with team.collective_errors(DOING), place.allocating(DOING), np.errstate(all="ignore"):
            self._result.take(place.bring(total))
            result = self._result.result()
            for operand in self._operands.values():
                place.finish_reading(operand)
            if place.gpu:  # a plan's constants were not allocated for this stream
                place.gpu.hold_until_done(arrays, place.stream)
            return result

    def _scaled(self, work: Place, flat: Array, own: slice) -> Array:
        """Applies the scalars to this rank's part alone, since devices and layouts differ in how they round."""
        dtype = sum_dtype(self._shared.request.dtype)
        if self._alpha == 1 and self._old is None and flat.dtype == dtype:
            return flat
        if self._old is None:
            part = work.xp.empty(own.stop - own.start, dtype)
        else:
            part = self._old.reshape(-1)[own].astype(dtype)
            part = part if work.device == self._place.device else part.get()
        einsum("i->i", flat[own], out=part, alpha=self._alpha, beta=self._beta)
        whole = flat if flat.dtype == dtype else work.xp.empty(flat.shape, dtype)
        whole[own] = part
        return whole


def _on_host(place: Place, factor: Factor, given: Any) -> Scalar:
    """Gives a scalar on the host, since the ranks must compare even one on the GPU. Call it while `allocating`."""
    return place.fetch(describe(given, "a scalar")).item() if isinstance(factor, DeviceScalar) else factor


def described(arguments: Sequence[Any], out: Any) -> tuple[Any, list[Dense], Dense | None]:
    subscripts, operands = split_arguments(arguments)
    if sparse := [place for place, operand in enumerate(operands) if is_sparse(operand)]:
        raise InvalidTypeError(
            f"operand {sparse[0]} is sparse, but distributed.einsum takes dense arrays; use distributed.multiply"
        )
    return subscripts, describe_all(operands), None if out is None else describe(out, "out")


def fetched(team: Team, place: Place, operands: dict[int, Dense], facts: Facts) -> dict[int, Array]:
    """Brings the operands to `place`, and notes checksums in `facts`: ranks whose values differ would sum wrongly."""
    with place.allocating(DOING):
        arrays = {number: place.fetch(operand) for number, operand in operands.items()}
        for number, array in arrays.items() if team.size > 1 else ():
            facts[f"the values of operand {number} (broadcast it from one rank)"] = f"checksum {checksum(place, array)}"
    return arrays


def _reach(network: Network, slices: Sequence[Slice]) -> slice:
    """Gives the range of the flattened result outside which `slices` add nothing."""
    firsts, ends = [], []
    for piece in slices:
        first = last = 0
        for label in network.output:
            start = piece.starts.get(label, 0)
            first = first * network.extents[label] + start
            last = last * network.extents[label] + start + piece.extents[label] - 1
        firsts.append(first)
        ends.append(last + 1)
    return slice(min(firsts, default=0), max(ends, default=0))


def _spelled(network: Network) -> str:
    *inputs, output = (
        "".join("1" if label == UNIT else get_symbol(label) for label in axes)
        for axes in (*network.axes, network.output_axes)
    )
    return f"{','.join(inputs)}->{output}"


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # of the extra, without which this module must still import

    return ThreadpoolController().select(user_api="blas")


def _own_cores(team: Team, place: Place) -> AbstractContextManager[object]:
    """Limits BLAS to this rank's threads. Otherwise each rank's would start a thread on every core of the host."""
    if place.gpu or team.ranks_on_host == 1:
        return nullcontext()
    return _blas().limit(limits=min([thread_count(), *(each.num_threads for each in _blas().lib_controllers)]))
