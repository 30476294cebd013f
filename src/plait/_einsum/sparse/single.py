"""A single call with sparse operands. A repeated one keeps its steps, since finding them costs more than a small call.

The steps stay single calls themselves, so a loop holds no more encoded values than a loop of products does.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import is_
from typing import Any, NamedTuple
from weakref import proxy, ref

from plait._core.cache import BoundedCache
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.signature import scalar_kind
from plait._einsum.sparse.as_product import as_product
from plait._einsum.sparse.call import Call
from plait._einsum.sparse.prepared import PreparedSparseContraction
from plait._einsum.sparse.request import SparseRequest, request_for
from plait._einsum.sparse.slices import Slices
from plait._errors import OutOfMemoryError
from plait._execution.operands import is_sparse
from plait._matrix.matrix import SparseMatrix, from_view
from plait._matrix.plan_cache import signature_and_address
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.devices import CPU
from plait._runtime.places import Place

__all__ = ["contract", "is_sparse"]

_NO_KEYWORDS = Keywords()
_CALLS_BEFORE_KEEPING = 2
# The memory of kept steps is at most this many bytes, or this share of their matrices'.
_LITTLE_MEMORY, _SHARE_OF_MATRICES = 1 << 20, 1 / 4
_MOST_FLOPS_ON_HOST = 2e6  # a longer call gains little, and its sampled product should stay free to move to the threads


class _Kept(NamedTuple):
    prepared: PreparedSparseContraction
    watchers: list[object]  # which drop it once one of its matrices is gone


_kept, _counts = BoundedCache[_Kept](16), BoundedCache[int](64)


def contract(
    subscripts: Subscripts, operands: Sequence[Any], keywords: Keywords, gives_matrix: bool | None = None
) -> Any:
    """Runs one contraction with sparse operands. `gives_matrix` overrides the rule for the kind of the result."""
    is_plain = not gives_matrix and all(map(is_, keywords, _NO_KEYWORDS))
    if is_plain and (result := as_product(subscripts, operands)) is not None:
        return result
    key = _signature(subscripts, operands, keywords) if gives_matrix is None else None
    kept = _kept.get(key)
    if kept and (result := _repeat(kept.prepared, operands, keywords)) is not None:
        return result

    request, dense, target = request_for(subscripts, operands, keywords, gives_matrix=gives_matrix)
    model, stream = request.model(dense), request.options.stream
    with Call(request, dense, model, target, keywords.alpha, keywords.beta, stream) as call:
        slices, place = call.slices(keywords.progress), call.place
        try:
            result = call.run(slices, keywords.progress, lambda run: run())
        finally:
            if place.gpu and (place.stream or place.allocator):  # the default stream's pools keep the order themselves
                patterns = [lowered.patterns for lowered in slices.step_lists.values()]
                place.gpu.hold_until_done(slices if place.allocator else patterns, place.stream)
    if key and not kept and (room := _room_to_keep(request, slices)) and (count := _counts.get(key) or 0) >= 0:
        _counts.put(key, (count + 1) % _CALLS_BEFORE_KEEPING)
        if count + 1 == _CALLS_BEFORE_KEEPING and not _keep(key, subscripts, operands, keywords, room):
            _counts.put(key, -1)  # never again
    return result


def _repeat(prepared: PreparedSparseContraction, operands: Sequence[Any], keywords: Keywords) -> Any:
    """Gives None if the steps do not suit the matrices' present values, or another thread is in them."""
    stream = None if keywords.stream is None else stream_handle(keywords.stream)
    for storage in prepared.taken_as_finite:
        if not storage.is_finite(Place.on(storage.device, storage.external_values, stream=stream)):
            return None
    if not prepared.lock.acquire(blocking=False):
        return None
    try:
        variables = [each for each in operands if type(each) is not SparseMatrix]
        return prepared.run(variables, keywords.out, keywords.alpha, keywords.beta, stream)
    finally:
        prepared.lock.release()


def _signature(subscripts: Subscripts, operands: Sequence[Any], keywords: Keywords) -> Hashable:
    """Gives all that decides the steps, or None if such calls are never kept."""
    out, alpha, beta, optimize, limit, progress, backend, device, devices, _, allocator, deterministic = keywords
    if progress is not False or not (limit is device is devices is allocator is None):
        return None
    # Kept steps may round differently from those that a first call finds for the same values.
    if deterministic is not False or type(optimize) is not str or type(backend) is not str:
        return None
    key: list[Any] = [subscripts, out is None, scalar_kind(alpha), scalar_kind(beta), optimize, backend]
    for each in operands if out is None else (*operands, out):
        if type(each) is SparseMatrix and not (view := each._view).storage.borrowed:
            shape = view.transposed, view.conjugated, view.parts, view.scale, view.dtype
            key.append((ref(each._plans), *shape, view.storage.tensor_kind is None))
        elif not is_sparse(each) and (kind := signature_and_address(each)[0]) is not None:
            key.append((type(each), kind))
        else:
            return None
    return tuple(key)


def _room_to_keep(request: SparseRequest, slices: Slices) -> float:
    """Gives the bytes that the kept steps of such a call may hold, or 0 if they should not be kept."""
    storages, steps = (
        {each._view.storage for each in request.matrices if each is not None},
        slices.step_lists[slices.slicing.extents],
    )
    if request.is_sparse or slices.slicing.count > 1 or any(each.device != request.device for each in storages):
        return 0
    if request.device == CPU and sum(step.flops for step in steps.steps) > _MOST_FLOPS_ON_HOST:
        return 0
    room = max(_LITTLE_MEMORY, _SHARE_OF_MATRICES * sum(each.nbytes for each in storages))
    return room if slices.memory.nbytes <= room else 0


def _keep(key: Hashable, subscripts: Subscripts, operands: Sequence[Any], keywords: Keywords, room: float) -> bool:
    caches = [each._plans for each in operands if type(each) is SparseMatrix]
    # The steps share each matrix's products, but must not keep them alive.
    own = [from_view(each._view, proxy(each._plans), ()) if type(each) is SparseMatrix else each for each in operands]
    try:
        prepared = PreparedSparseContraction(subscripts, own, keywords, planned=False)
    except OutOfMemoryError:
        return False
    if fits := prepared.workspace_bytes <= room:
        _kept.put(key, _Kept(prepared, [ref(cache, lambda _: _kept.discard(key)) for cache in caches]))
    return fits
