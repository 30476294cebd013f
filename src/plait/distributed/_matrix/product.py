"""A product with a matrix that is split by rows: the local part runs while the entries of x travel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait._backends.for_matrices import HOST_BACKENDS
from plait._core.options import Options
from plait._errors import InvalidValueError, PlaitError
from plait._execution.dense_results.call import DenseResultCall
from plait._matrix.claims import Claim
from plait._ops.multiply import MULTIPLY, MULTIPLY_FROM_LEFT, multiply
from plait._runtime.arrays import Array, Dense, DType, describe
from plait._runtime.devices import CPU, device_name
from plait._runtime.numbers.scalars import DeviceScalar, Scalar, factor_of
from plait._runtime.places import Place
from plait.distributed._matrix.blocks import Stages
from plait.distributed._ranks.destination import Destination
from plait.distributed._ranks.exchange import Exchange
from plait.distributed._ranks.team import Facts, Team, comparable

DOING = "a distributed product"


class Operator(NamedTuple):
    """An operator is a distributed matrix, or a view of one, as it multiplies from the left."""

    team: Team
    name: str  # the same on every rank
    stages: Stages
    flipped: bool  # whether the user's x stands on the left, so that this is the transpose of the user's matrix
    fault: PlaitError | None
    column_scale: Scalar  # what a view's scalars put on this rank's part of x
    claims: tuple[Claim, ...]  # which a plan holds until it is closed

    def checked(self, x: Any, out: Any, alpha: Any, beta: Any, options: Options) -> DenseResultCall:
        if self.fault:
            raise self.fault
        source, view = describe(x, "x"), self.stages.own._view
        if len(source.shape) in (1, 2) and source.shape[-self.flipped] != view.shape[1]:
            part = "x[..., A.own_rows]" if self.flipped else "x[A.own_columns]"
            raise InvalidValueError(
                f"x has shape {source.shape}, but this rank holds {view.shape[1]} entries of each vector; "
                f"pass only its own part, {part}"
            )
        device = view.storage.device
        if options.backend != "auto" and (options.backend in HOST_BACKENDS) != (device == CPU):
            raise InvalidValueError(
                f"backend={options.backend!r} does not run on {device_name(device)}, where this rank's rows are; "
                "pass backend='auto'"
            )
        target = None if out is None else describe(out, "out")
        if self.flipped:
            return DenseResultCall(MULTIPLY_FROM_LEFT, (source, self.stages.own.T), target, alpha, beta, options)
        return DenseResultCall(MULTIPLY, (self.stages.own, source), target, alpha, beta, options)


class Multipliers(NamedTuple):
    """These functions of (x, out=, alpha=, beta=) are the products of `Stages`. They run on the current stream."""

    own: Callable[..., Any]
    before: Callable[..., Any] | None
    after: Callable[..., Any]


class Run:
    """A run is one call. Until `finish` it talks to no other rank, and changes nothing."""

    def __init__(self, operator: Operator, place: Place, x: Dense, out: Dense | None, dtype: DType, beta: Any) -> None:
        """`x` and `out` have a vector in each column."""
        place = replace(place, allocator=None)  # it would take back at once what a later stage still uses
        self._operator, self._place, self._source, self._beta = operator, place, x, beta
        with place.allocating(DOING):
            self.x = place.fetch(x)
            shape = (operator.stages.own.shape[0], *x.shape[1:])
            self.y = Destination(place, shape, dtype, x, out, factor_of(beta, "beta"))
        self.facts: Facts = {
            "the matrix": operator.name,
            "x": f"{x.shape[1]} vectors" if len(x.shape) == 2 else "one vector",
            "the dtype of x": x.dtype.type.__name__,
            "the dtype of the result": dtype.type.__name__,
            # `Stages.scaled` puts it on the result instead, which is the same only if the ranks agree.
            "the scalar of a view that was then transposed": comparable(operator.column_scale),
        }

    def new_rows(self, count: int) -> Array:
        return self._place.xp.empty((count, *self.x.shape[1:]), self.y.array.dtype)

    def pack(self, multipliers: Multipliers, alpha: Any) -> None:
        place, stages = self._place, self._operator.stages
        self._multipliers, self._alpha = multipliers, factor_of(alpha, "alpha")
        with place.allocating(DOING):
            if isinstance(self._alpha, DeviceScalar):  # it is read again after `out` is written, and may lie in it
                self._alpha = place.fetch(describe(alpha, "alpha")).copy()
            outgoing = place.xp.ascontiguousarray(self.x[stages.take])
            if stages.before is not None and multipliers.before:
                outgoing = multipliers.before(outgoing, out=self.new_rows(stages.before.shape[0]))
            self._exchange = Exchange(self._operator.team, place, outgoing, stages.sends, stages.receives)

    def finish(self, out: Any) -> Any:
        """Finishes the product with all ranks together, once they agree that each has packed. `out` is the user's."""
        place, stages, multipliers, y = self._place, self._operator.stages, self._multipliers, self.y.array
        with self._operator.team.collective_errors(DOING), np.errstate(all="ignore"):
            with self._exchange.running(), place.allocating(DOING):
                multipliers.own(self.x, out=y, alpha=self._alpha, beta=self._beta)
            with place.allocating(DOING):
                if stages.receives:
                    terms = self.new_rows(len(stages.put))
                    y[stages.put] += multipliers.after(self._exchange.received(), out=terms, alpha=self._alpha)
                result = self.y.result()
                place.finish_reading(self._source)
                if place.gpu and stages.receives:  # neither was allocated for this stream
                    place.gpu.hold_until_done((stages.put, self._exchange), place.stream)
            return out if out is not None else result.T if self._operator.flipped and y.ndim == 2 else result


def passed_on(options: Options) -> dict[str, Any]:
    return {"backend": options.backend, "allocator": options.allocator, "deterministic": options.deterministic}


def multiply_once(
    operator: Operator, x: Any, out: Any, alpha: Any, beta: Any, options_of: Callable[[], Options]
) -> Any:
    """Runs one product without a plan. In a loop each block builds a plan by itself, as any matrix does."""
    with operator.team.collective_errors(DOING) as facts:
        call = operator.checked(x, out, alpha, beta, options := options_of())
        run = Run(operator, call.place_for(options), call.x, call.y, call.dtype, beta)
        stages, by = operator.stages, partial(partial, multiply, **passed_on(options))
        before = by(stages.before) if stages.before is not None else None
        run.pack(Multipliers(by(stages.own), before, by(stages.after)), alpha)
        facts |= run.facts
        facts["deterministic="] = bool(options.deterministic)
    return run.finish(out)
