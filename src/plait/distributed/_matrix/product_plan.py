"""The plan of a distributed product: an ordinary plan for each of a rank's blocks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from plait._core.options import Options
from plait._core.plan import Plan, plan
from plait._core.prepared import as_planned, closed_plan
from plait._ops.multiply import multiply
from plait._runtime.arrays import describe
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.hook import untraced
from plait._runtime.numbers.scalars import kept_by_plan, on_device, planned_factor
from plait.distributed._matrix.product import DOING, Multipliers, Operator, Run, passed_on
from plait.distributed._ranks.arguments import refusing, with_own_team
from plait.distributed._ranks.exchange import needs_host


class ProductPlan(Plan):
    def __init__(
        self, operator: Operator, x: Any, out: Any, alpha: Any, beta: Any, options_of: Callable[[], Options], tune: bool
    ) -> None:
        self._team, stages = operator.team, operator.stages
        self._operator: Operator | None = operator
        with self._team.collective_errors(f"planning {DOING}") as facts:
            self._options = options = options_of()
            call, source = operator.checked(x, out, alpha, beta, options), describe(x, "x")
            place = call.place_for(options._replace(allocator=None))
            run = Run(operator, place, call.x, call.y, call.dtype, 0)
            with place.allocating("making a plan") as xp:
                planned = partial(plan, multiply, tune=tune, **passed_on(options))
                taken, shape = xp.zeros((len(stages.take), *run.x.shape[1:]), run.x.dtype), run.y.array.shape
                arrived = xp.zeros(
                    (stages.after.shape[1], *shape[1:]), (run.y.array if stages.before is not None else run.x).dtype
                )
                self._plans = (
                    planned(stages.own, run.x, out=run.y.array),
                    planned(before, taken, out=run.new_rows(before.shape[0]))
                    if (before := stages.before) is not None
                    else None,
                    planned(stages.after, arrived, out=run.new_rows(len(stages.put))),
                )
            self._x_kind = source.shape, source.dtype, source.device
            self._y_kind = shape[::-1] if call.flipped else shape, call.dtype, (call.y or source).device
            self._device, self._transposes = call.device, call.flipped
            self._alpha, self._beta = kept_by_plan(alpha), kept_by_plan(beta)
            self._title = f"{DOING} with {operator.name}, on rank {self._team.rank} of {self._team.size}"
            route = ", through the host" if needs_host(place) else ""
            self._traffic = (
                f"Sends {sum(each.stop - each.start for each in stages.sends):,} entries of each vector to "
                f"{len(stages.sends)} ranks, and receives {len(arrived):,} from {len(stages.receives)}{route}"
            )
            facts |= run.facts
            facts["deterministic="] = bool(options.deterministic)
        self._name = f"number {self._team.next_number()}"

    @untraced
    @refusing(with_own_team)
    def __call__(self, x: Any, /, *, out: Any = None, alpha: Any = None, beta: Any = None, stream: Any = None) -> Any:
        """Runs the product on x. The scalars and the stream default to the planned ones."""
        with self._team.collective_errors(DOING) as facts:
            if (operator := self._operator) is None:
                raise closed_plan()
            source = as_planned(x, "x", self._x_kind)
            target = None if out is None else as_planned(out, "out", self._y_kind)
            if self._transposes:
                source, target = source.transposed(), target and target.transposed()
            alpha, beta = self._alpha if alpha is None else alpha, self._beta if beta is None else beta
            dtype, device = self._y_kind[1], self._device
            scalars = on_device(
                alpha=planned_factor(alpha, "alpha", dtype, device), beta=planned_factor(beta, "beta", dtype, device)
            )
            options = self._options if stream is None else self._options._replace(stream=stream_handle(stream))
            run = Run(operator, options.place(device, source, target, *scalars.values()), source, target, dtype, beta)
            run.pack(Multipliers(*self._plans), alpha)
            facts |= run.facts
            facts["the plan"] = self._name
        return run.finish(out)

    @property
    def backend(self) -> str:
        return self._plans[0].backend

    @property
    def workspace_bytes(self) -> int:
        return sum(each.workspace_bytes for each in self._plans if each)

    def explain(self) -> str:
        own, before, after = self._plans
        blocks = "Its own columns:", own.explain(), "The other ranks' columns:", (before or after).explain()
        return "\n".join([self._title, self._traffic, *blocks])

    def close(self) -> None:
        self._operator = None
        for each in filter(None, self._plans):
            each.close()

    def __repr__(self) -> str:
        return f"<plait.Plan by {self.backend}: {self._title}>"
