"""A contraction with sparse operands, prepared for a plan or for a loop of single calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from plait._core.prepared import Prepared, as_planned, closed_plan, kinds_of
from plait._einsum.dense.constants import checked_constants, copied_in
from plait._einsum.dense.gpu.workspace import HeldWorkspace
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import pool_framework_of
from plait._einsum.schedule.report import summary
from plait._einsum.sparse.call import UNPLANNED, Call
from plait._einsum.sparse.fast_calls import FastCalls
from plait._einsum.sparse.request import SparseRequest, checked_result, request_for
from plait._einsum.sparse.slices import Slices
from plait._errors import InvalidTypeError
from plait._matrix.matrix import SparseMatrix, matrix
from plait._runtime.arrays import Dense, StreamFramework, describe
from plait._runtime.devices import device_name
from plait._runtime.host.interrupts import fork_safe_lock
from plait._runtime.places import Place


class PreparedSparseContraction(Prepared):
    def __init__(
        self,
        subscripts: Subscripts,
        operands: Sequence[Any],
        keywords: Keywords,
        *,
        planned: bool = True,
        tune: bool = False,
        mutable: bool = False,
        constants: Any = None,
    ) -> None:
        """Unless it is `planned`, it serves single calls: it leaves its matrices as they are, and enters no graph."""
        request, dense, target = request_for(subscripts, operands, keywords, copy=True)
        alpha, beta, progress, options = keywords.alpha, keywords.beta, keywords.progress, request.options
        constants, model = checked_constants(constants, len(operands)), request.model(dense)
        self._progress = progress
        self._out_kind = request.network.shape, request.dtype, (target if isinstance(target, Dense) else model).device
        given = dict(zip((at for at, each in enumerate(request.matrices) if each is None), dense, strict=True))
        variables = {at: each for at, each in given.items() if at not in constants}
        self.kinds = kinds_of({f"operand {at}": each for at, each in variables.items()})
        # These stand in for the constants, to give the result its kind.
        self._constant_kinds = [each.stand_in(each.device) if at in constants else None for at, each in given.items()]

        place = options.place(request.device, model, *dense)
        if planned:
            request = replace(request, matrices=_own_matrices(place, request.matrices, constants))
            self.claims = [each._claims() for each in request.matrices if each is not None]
        self._planned, self._variable_slots = planned, [slot for slot, at in enumerate(given, 1) if at in variables]
        self._constants = [
            describe(copied_in(each, place), "a constant") if at in constants else None for at, each in given.items()
        ]
        examples = _among(self._constants, [*variables.values()])
        with Call(request, examples, model, target, alpha, beta if target is not None else 0, place.stream) as call:
            self._strides = [array.strides for array in call.arrays[1:]]
            tune = tune and not options.deterministic
            slices = call.slices(progress, constants, kept=True, planned=planned, tune=tune, mutable=mutable)
            place.wait()
            self.taken_as_finite = {each for steps in slices.step_lists.values() for each in steps.taken_as_finite}
            held = [slices, self._constants] if slices.memory.nbytes or constants else []
            self._workspace = HeldWorkspace(place, held) if place.gpu else None
        self.lock, self._fast_calls = fork_safe_lock(), None
        is_whole = slices.slicing.count == 1
        if place.gpu and self._workspace and pool_framework_of(model) and is_whole and _has_one_stream(request, model):
            (lowered,), kind = slices.step_lists.values(), Dense(model.framework, None, *self._out_kind)
            self._fast_calls = FastCalls(place.gpu, request, lowered, self._workspace, kind)
            if len(variables) == len(given) and model.device == kind.device == request.device:
                self.fast_call = lowered.lone_product(model.framework)
        self._prepared: tuple[SparseRequest, Slices] | None = request, slices
        self.title, self._backend, self._explanation = request.title, *_report(request, slices, self.workspace_bytes)

    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        if not (prepared := self._prepared):
            raise closed_plan()
        request, slices = prepared
        target = self._checked(request, out) if request.is_sparse else None
        fast = self._fast_calls
        if fast and (result := fast.run(operands, out, alpha, beta, stream)) is not None:
            return result
        variables = self.as_planned(operands)
        model = request.model(_among(self._constant_kinds, variables))
        target = self._checked(request, out) if target is None else target
        with Call(request, _among(self._constants, variables), model, target, alpha, beta, stream) as call:
            may_copy = slices.merges_operands and self._strides != [array.strides for array in call.arrays[1:]]
            result = call.run(slices, self._progress, partial(self._in_turn, call.place), may_copy=may_copy)
            if fast and call.is_direct:
                with self.lock:
                    if self._prepared:
                        fast.learn(operands, result, alpha, beta, call.arrays, self._variable_slots)
        return result

    def _checked(self, request: SparseRequest, out: Any) -> Dense | SparseMatrix | None:
        if out is not None and not request.is_sparse and not isinstance(out, SparseMatrix):
            return as_planned(out, "out", self._out_kind)
        target = checked_result(request.title, request.network, request.is_sparse, out)
        if target is not None and target.dtype != request.dtype:
            raise InvalidTypeError(
                f"the plan gives {request.dtype}, but out is {out.dtype}. Convert it, or make another plan."
            )
        return target

    def _in_turn(self, place: Place, run: Callable[[], Any]) -> Any:
        results = []
        with self.lock:
            if not self._prepared:
                raise closed_plan()
            if not place.gpu or not self._workspace:
                return run()
            if not self._planned:
                place.gpu.refuse_capture(place.stream, UNPLANNED)
            self._workspace.run(0, place.stream, place.gpu.is_capturing(place.stream), lambda _: results.append(run()))
        return results[0]

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def workspace_bytes(self) -> int:
        if not (prepared := self._prepared):
            return 0
        steps = [step for lowered in prepared[1].step_lists.values() for step in lowered.steps]
        return prepared[1].memory.nbytes + sum(step.workspace_bytes for step in steps)

    def explain(self) -> str:
        return "\n".join([self._explanation[0] + "; closed" * (not self._prepared), *self._explanation[1:]])

    def close(self) -> None:
        with self.lock:
            prepared, self._prepared, self._constants = self._prepared, None, []
            self._fast_calls = self.fast_call = None
            if self._workspace:
                self._workspace.close()
            for lowered in prepared[1].step_lists.values() if prepared else []:
                for step in lowered.steps:
                    step.close()


def _among(constants: list[Dense | None], variables: list[Dense]) -> list[Dense]:
    rest = iter(variables)
    return [constant or next(rest) for constant in constants]


def _has_one_stream(request: SparseRequest, model: Dense) -> bool:
    """Says whether no matrix reads its values from a framework other than the operands', with streams of its own."""
    frameworks = (
        external_values.framework
        for each in request.matrices
        if each is not None and (external_values := each._view.storage.external_values)
    )
    return all(type(each) is type(model.framework) for each in frameworks if isinstance(each, StreamFramework))


def _own_matrices(
    place: Place, matrices: Sequence[SparseMatrix | None], constants: Collection[int]
) -> tuple[SparseMatrix | None, ...]:
    """The constant ones are copied, and the others leave any memory that was lent to them."""
    with replace(place, allocator=None).allocating("making a plan"):  # what belongs to a matrix is no workspace
        place.wait()  # a matrix is copied on its own stream
        own = tuple(matrix(each) if each is not None and at in constants else each for at, each in enumerate(matrices))
        for each in (each for each in own if each is not None):
            each._make_writable(place)
    return own


def _report(request: SparseRequest, slices: Slices, nbytes: int) -> tuple[str, list[str]]:
    """Gives the back end with the most flops, and what `explain` says."""
    steps = [step for step in slices.step_lists[slices.slicing.extents].steps if step.formula]
    lines = [
        f"{request.title}: {'sparse ' * request.is_sparse}{request.dtype} on {device_name(request.device)}",
        *summary(slices.order.source, slices.slicing.count * sum(step.flops for step in steps), nbytes, slices.slicing),
    ]
    for number, step in enumerate(steps, 1):
        title, *details = step.explain()
        lines += [
            f"  {number}. {step.formula}: {title}; {step.flops:.3g} flops",
            *(f"       {each}" for each in details),
        ]
    main = max(steps, key=lambda step: (step.is_sparse, bool(step.backend), step.flops))
    return main.backend if request.backend == "auto" else request.backend, lines
