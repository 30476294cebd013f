"""`distributed.einsum`, and its plan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from plait._core.plan import Plan, plan, planned_by
from plait._core.prepared import as_planned, closed_plan
from plait._einsum.dense.constants import checked_constants
from plait._einsum.einsum import einsum as local_einsum
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import model_of
from plait._errors import InvalidTypeError
from plait._runtime.arrays import as_array
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.hook import untraced
from plait._runtime.memory import Allocator
from plait.distributed._einsum.contraction import DOING, Run, SharedContraction, described, fetched
from plait.distributed._ranks.arguments import refusing, with_given_comm, with_own_team
from plait.distributed._ranks.team import team_of


class _EinsumPlan(Plan):
    """This plan has an ordinary plan for each shape of this rank's slices."""

    def __init__(
        self, *, arguments: Sequence[Any], comm: Any, tune: bool, mutable: bool, constants: Any = None, **given: Any
    ) -> None:
        team, keywords = team_of(comm), Keywords(**given)
        self._shared = shared = SharedContraction(team, arguments, keywords, tune)
        self._team = team
        self._alpha, self._beta, self._is_closed = keywords.alpha, keywords.beta, False
        self._plans: dict[tuple[int, ...], Plan] = {}
        with team.collective_errors(f"planning {DOING}") as facts:
            _, operands, out = described(arguments, keywords.out)
            fixed, model = checked_constants(constants, len(operands)), model_of(operands)
            facts["constants"] = sorted(fixed)
            self._kinds = {
                number: (each.shape, each.dtype, each.device)
                for number, each in enumerate(operands)
                if number not in fixed
            }
            self._out_kind = shared.request.network.shape, shared.request.dtype, (out or model).device
            self._stand_ins = [model.stand_in(model.device) for each in fixed if operands[each] is model]
            place = shared.place(model, *operands, out, stream=shared.options.stream)
            self._constants = fetched(team, place, {number: operands[number] for number in sorted(fixed)}, facts)
            with place.allocating("making a plan"):
                self._constants = {number: array.copy(order="K") for number, array in self._constants.items()}
                arrays = [self._constants[n] if n in fixed else place.fetch(each) for n, each in enumerate(operands)]
                # On a GPU each plan keeps its workspace.
                workspaces = len({each.extents for each in shared.slices}) if place.gpu else 1
                for piece, parts, terms in shared.own_slices(arrays, shared.new_terms(place)):
                    if piece.extents not in self._plans:
                        planner, limit = partial(plan, local_einsum, tune=tune), shared.limit.nbytes // workspaces
                        self._plans[piece.extents] = shared.on_slice(planner, parts, terms, 1, max(limit, 1))
                place.wait()
        self._number = team.next_number()

    @untraced
    @refusing(with_own_team)
    def __call__(self, *operands: Any, out: Any = None, alpha: Any = None, beta: Any = None, stream: Any = None) -> Any:
        """Takes the operands that are not constants. The scalars and the stream default to the planned ones."""
        shared = self._shared
        with shared.team.collective_errors(DOING) as facts:
            if self._is_closed:
                raise closed_plan()
            if len(operands) != len(self._kinds):
                raise InvalidTypeError(f"the plan takes {len(self._kinds)} operands, but got {len(operands)}")
            variables = {
                number: as_planned(as_array(operand), f"operand {number}", kind)
                for operand, (number, kind) in zip(operands, self._kinds.items(), strict=True)
            }
            target = None if out is None else as_planned(out, "out", self._out_kind)
            model = model_of([*variables.values(), *self._stand_ins])
            handle = shared.options.stream if stream is None else stream_handle(stream)
            alpha, beta = self._alpha if alpha is None else alpha, self._beta if beta is None else beta
            facts["the plan"] = f"number {self._number}"
            run = Run(shared, model, variables, target, alpha, beta, handle, facts)
            arrays = run.arrays | self._constants
        return run.finish(
            [arrays[number] for number in sorted(arrays)],
            lambda piece, parts, terms, beta: self._plans[piece.extents](*parts, out=terms, beta=beta),
        )

    @property
    def backend(self) -> str:
        """Gives the back end of this rank's slices. A rank with no slice gives the one that was asked for."""
        return next((each.backend for each in self._plans.values()), self._shared.options.backend)

    @property
    def workspace_bytes(self) -> int:
        return sum(each.workspace_bytes for each in self._plans.values())

    def explain(self) -> str:
        shared = self._shared
        title = f"distributed.{shared.request.title}, on rank {shared.team.rank} of {shared.team.size}"
        slices = f"Slices among the ranks: {shared.slicing}; this rank has {len(shared.slices)}"
        return "\n".join([title, slices, *(each.explain() for each in self._plans.values())])

    def close(self) -> None:
        self._is_closed, self._constants = True, {}
        for each in self._plans.values():
            each.close()

    def __repr__(self) -> str:
        return f"<plait.Plan by {self.backend}: distributed.{self._shared.request.title}>"


@planned_by(_EinsumPlan, options=["constants"], refuse=with_given_comm)
@untraced
@refusing(with_given_comm)
def einsum(
    *arguments: Any,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    optimize: Any = "auto",
    memory_limit: int | None = None,
    comm: Any = None,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> Any:
    """Contracts as `plait.einsum` does, with the work cut into slices that the ranks share.

    Every rank passes the same dense operands and scalars, and the same `out` unless beta is 0, and gets the whole
    result. `memory_limit` holds for each rank. Rank 0 settles the order. For operands on the CPU, `device="cuda"` and
    `"auto"` deal a host's GPUs out to its ranks.
    """
    team = team_of(comm)
    keywords = Keywords(
        out, alpha, beta, optimize, memory_limit,
        backend=backend, device=device, stream=stream, allocator=allocator, deterministic=deterministic,
    )  # fmt: skip
    shared = SharedContraction(team, arguments, keywords, tune=False)
    with team.collective_errors(DOING) as facts:
        _, operands, target = described(arguments, out)
        numbered = dict(enumerate(operands))
        run = Run(shared, model_of(operands), numbered, target, alpha, beta, shared.options.stream, facts)
    return run.finish(
        [*run.arrays.values()],
        lambda piece, parts, terms, beta: shared.on_slice(local_einsum, parts, terms, beta, shared.limit.nbytes),
    )
