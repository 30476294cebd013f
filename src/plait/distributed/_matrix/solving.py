"""A distributed matrix in `plait.linalg`. The ranks agree once for a batch of iterations, and not for each product."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from plait._core.options import Options
from plait._errors import InvalidTypeError
from plait._linalg.engine.operator import Apply, Ranks
from plait._linalg.engine.operator import Operator as LinearOperator
from plait._ops.multiply import multiply
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place
from plait.distributed._matrix.product import Operator
from plait.distributed._ranks.exchange import Exchange
from plait.distributed._ranks.job import ctrl_c_deferred, mpi
from plait.distributed._ranks.team import Team, comparable

_DOING = "a distributed solve"


class SolvingRanks(Ranks):
    """It serves one call. A rank that fails in a batch goes on, and stops all by adding NaNs to the sums."""

    def __init__(self, team: Team) -> None:
        self._team, self.are_several = team, team.size > 1
        self._failure: Exception | None = None
        self._has_told_all = False
        self.facts: dict[str, object] = {}  # for the next agreement

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt):
            if self._has_told_all:
                raise
            with self._team.collective_errors(_DOING):  # it meets the others' next agreement
                raise
        self.agree({})

    def agree(self, facts: dict[str, object]) -> None:
        self._has_told_all = True
        with self._team.collective_errors(_DOING) as agreed:
            if self._failure:
                raise self._failure
            agreed |= self.facts | facts
        self._has_told_all, self.facts = False, {}

    @contextmanager
    def batch(self) -> Iterator[None]:
        with ctrl_c_deferred():
            self.agree({})
            yield

    def guarded(self, apply: Apply) -> Apply:
        def call(x: Array, y: Array, stream: Any) -> None:
            try:
                apply(x, y, stream)
            except Exception as error:
                self._failure = self._failure or error

        return call

    def total(self, own: Any) -> Any:
        """Every rank adds up all the parts itself. A reduction might round differently on each, and so part them."""
        own = np.array(own) + (np.nan if self._failure else 0)
        parts = np.empty((self._team.size, *own.shape), own.dtype)
        self._team.comm.Allgather([np.ascontiguousarray(own), mpi().BYTE], [parts, mpi().BYTE])
        return parts.sum(axis=0)


class DistributedOperator(LinearOperator):
    def __init__(self, operator: Operator, order: int, options: Options, ranks: Ranks) -> None:
        if not isinstance(ranks, SolvingRanks):
            raise InvalidTypeError(
                "of plait.linalg's solvers, only cg, minres, bicgstab and gmres take a DistributedMatrix"
            )
        if operator.fault:
            raise operator.fault
        self._operator, self._order, self._deterministic = operator, order, options.deterministic
        self.own_block = own = operator.stages.own
        self.shape, self.dtype, self.device = own.shape, sum_dtype(own.dtype), own._view.storage.device
        ranks.facts[f"the scalar of {operator.name}, which was then transposed"] = comparable(operator.column_scale)

    @property
    def order(self) -> int:
        return self._order

    @contextmanager
    def ready(self, place: Place, dtype: DType, calls: int) -> Iterator[tuple[Apply, Hashable]]:
        self._place = place
        yield self.apply, None

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        team, stages = self._operator.team, self._operator.stages
        times = partial(multiply, deterministic=self._deterministic)
        try:
            outgoing = x[stages.take]
            if stages.before is not None:
                outgoing = times(stages.before, outgoing)
            exchange = Exchange(team, self._place, outgoing, stages.sends, stages.receives)
        except Exception:  # the others are waiting for something
            count = max((each.stop for each in stages.sends), default=0)
            with Exchange(team, Place(), np.zeros(count, x.dtype), stages.sends, stages.receives).running():
                raise
        with exchange.running():
            times(stages.own, x, out=y)
        if stages.receives:
            y[stages.put] += times(stages.after, exchange.received())
            self._place.wait()  # for the copy from the exchange's memory
