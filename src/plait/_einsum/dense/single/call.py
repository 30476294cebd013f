"""One call of a contraction of dense operands, and the caches in which it finds its route."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._core.cache import BoundedCache
from plait._einsum.dense.single.history import Expression, History
from plait._einsum.dense.single.preparation import Preparation, contractions
from plait._einsum.order.given import checked_optimize
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.signature import scalar_kind, scalars_for, signature_of
from plait._errors import OutOfMemoryError
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.devices import CPU, checked_gpus, resolve_device

# Apart, so that extents which never recur do not push out those that do.
_prepared, _outlined = BoundedCache[History](1024), BoundedCache[History](1024)
_seen_once = BoundedCache[bool](1024)  # by the key's hash, since keeping a history would slow a call by a quarter
_expressions = BoundedCache[Expression](1024)


def contract(subscripts: Subscripts, operands: Sequence[Any], keywords: Keywords) -> Any:
    out, alpha, beta, optimize, limit, progress, backend, device, devices, stream, allocator, deterministic = keywords
    operands, kinds, addresses = signature_of(operands, out)
    if progress is not False or allocator is not None or devices is not None:
        keywords.options(TENSOR_BACKENDS)  # the key has neither of the first two, and making it would open the GPUs
    handle = None if stream is None else stream_handle(stream)
    is_unscaled = type(alpha) is int and type(beta) is int and alpha == 1 and beta == 0
    options = (
        subscripts,
        out is None,
        is_unscaled or (scalar_kind(alpha), scalar_kind(beta)),
        optimize := optimize if type(optimize) is str else checked_optimize(optimize),
        None if device is None else (str(device), resolve_device(device, CPU)),  # "cuda" is the current GPU
        None if devices is None else checked_gpus(devices),
        limit,
        backend,
        deterministic,
    )
    key = (options, *kinds)
    try:
        history = _prepared.get(key) or _outlined.get(key)
    except TypeError:  # an option that cannot be hashed is a wrong one, which the checks name
        Preparation(subscripts, operands, keywords)
        raise
    if not history:
        history = _start(key, subscripts, operands, keywords)
    if history.calls_to_review <= 0:
        history.review(Preparation(subscripts, operands, keywords))
        _keep(key, history)
    history.calls_to_review -= 1
    route = history.route
    if not is_unscaled:
        alpha, beta = scalars_for(route.request, alpha, beta, out is not None)
    try:
        result = route(operands, addresses, out, alpha, beta, handle, allocator, progress)
    except OutOfMemoryError:
        if limit is not None or deterministic or route.request.device != CPU:  # a GPU's route retries itself
            raise
        contractions.clear()  # less is free than when it was prepared
        result = NotImplemented
    if result is not NotImplemented:
        return result
    history.prepare(Preparation(subscripts, operands, keywords))
    _keep(key, history)
    return history.route(operands, addresses, out, alpha, beta, handle, allocator, progress)


def _start(key: tuple[Any, ...], subscripts: Subscripts, operands: Sequence[Any], keywords: Keywords) -> History:
    kinds = key[1:]
    common = key[:1]  # all but the extents and the strides
    for kind in kinds:
        common += (kind[0], len(kind[1])) + kind[3:]  # noqa: RUF005, since it is quicker than unpacking
    if not (expression := _expressions.get(common)):
        _expressions.put(common, expression := Expression())
    if not (history := expression.outlined(kinds)):
        _keep(key, history := expression.start(Preparation(subscripts, operands, keywords), kinds))
    elif _seen_once.get(hashed := hash(key)):
        _outlined.put(key, history)
    else:
        _seen_once.put(hashed, True)
    return history


def _keep(key: Hashable, history: History) -> None:
    if history.route.is_provisional:
        _prepared.discard(key)
    else:
        (_prepared if history.is_prepared else _outlined).put(key, history)
    if history.is_prepared:
        _outlined.discard(key)
