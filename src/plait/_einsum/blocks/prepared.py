"""A contraction with block tensors, prepared for a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from plait._blocks.layout import BlockLayout
from plait._blocks.tensor import BlockTensor
from plait._core.prepared import Prepared, closed_plan, kinds_of, require_kind
from plait._einsum.blocks.constants import fold
from plait._einsum.blocks.contraction import Contraction, leaves_of, order_of
from plait._einsum.blocks.formula import formula_for
from plait._einsum.blocks.lowering import MissingBlockError
from plait._einsum.blocks.request import operand_of, options_for, request_for, target_of
from plait._einsum.dense.constants import checked_constants
from plait._einsum.dense.gpu.workspace import HeldWorkspace
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import model_of
from plait._einsum.parse.signature import scalars_for
from plait._errors import InvalidTypeError, InvalidValueError
from plait._runtime.devices import device_name
from plait._runtime.memory import format_bytes
from plait._runtime.places import Place


class PreparedBlockContraction(Prepared):
    def __init__(
        self, subscripts: Subscripts, given: Sequence[Any], keywords: Keywords, tune: bool, constants: Any = None
    ) -> None:
        options, self._progress = options_for(keywords), keywords.progress
        operands, target = [operand_of(each, f"operand {at}") for at, each in enumerate(given)], target_of(keywords.out)
        formula = formula_for(subscripts, [each.kind for each in operands], target and target.kind)
        request, model = request_for(formula, operands, target and target.dense, keywords, options)
        scalars_for(request, keywords.alpha, keywords.beta, has_out=True)
        constants = checked_constants(constants, len(operands))
        variables = {f"operand {at}": each for at, each in enumerate(operands) if at not in constants}
        self.title, self.kinds = formula.title, kinds_of({name: each.dense for name, each in variables.items()})
        self._layouts = [each.layout for each in variables.values()]
        self._allocator, self._out_device = options.allocator, (target.dense if target else model).device
        self._model = None if any(each.dense is model for each in variables.values()) else model.stand_in(model.device)

        place = options.place(request.device, model, *(each.dense for each in operands), target and target.dense)
        with place.allocating("making a plan") as xp:
            order = order_of(request, leaves_of(request), constants, keywords.progress)
            request, order, self._constants, self._contracted_bytes = fold(request, order, operands, constants, place)
            examples = []
            if tune and place.gpu and not options.deterministic:
                examples = [xp.ascontiguousarray(place.fetch(each.dense)) for each in variables.values()]
                examples += (each.source for each in self._constants)
            self._workspace = HeldWorkspace(place, [*self._constants]) if place.gpu else None
            self._contraction = partial(Contraction, order=order, is_planned=True, workspace=self._workspace)
            first = self._contraction(request, place, model, examples=examples)
            place.wait()
        self._request, self._layout, self._shape, self._backend = request, first.layout, first.shape, first.backend
        self._explanation = [f"Result: {first.layout._summary if first.layout else 'dense'}", *first.explanation]
        if constants:
            held = format_bytes(sum(each.source.nbytes for each in self._constants))
            self._explanation.insert(1, f"Constants: {len(constants)}, held as {len(self._constants)} in {held}")
        # By what is conjugate, and by the layout of out.
        self._contractions: dict[tuple[Any, ...], Contraction] | None
        self._contractions = {(*request.conjugates[: len(variables)], first.layout): first}

    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        constants, contractions, arrays, key = self._constants, self._contractions, [], []
        if contractions is None:
            raise closed_plan()
        for given, (name, kind), layout in zip(operands, self.kinds.items(), self._layouts, strict=True):
            operand = operand_of(given, name)
            if operand.layout is not layout and operand.layout != layout:
                raise _other_layout(name, layout, operand.layout)
            arrays.append(require_kind(operand.dense, name, kind))
            key.append(operand.is_conjugate)
        request, target = self._request, target_of(out)
        if target:
            if bool(target.layout) != bool(self._layout):
                raise _other_layout("out", self._layout, target.layout)
            shape = target.dense.shape if target.layout else self._shape
            require_kind(target.dense, "out", (shape, request.types.result, self._out_device))
        alpha, beta = scalars_for(request, alpha, beta, out is not None)
        model, layout = self._model or model_of(arrays), target.layout if target else self._layout
        contraction = contractions.get((*key, layout)) or self._another(key, layout, model, stream)
        arrays += constants
        own = target and target.dense
        array = contraction.run(arrays, own, model, alpha, beta, stream, self._allocator, self._progress)
        return out if target else BlockTensor._of(layout, array) if layout else array

    def _another(
        self, conjugates: list[bool], layout: BlockLayout | None, model: Any, stream: int | None
    ) -> Contraction:
        """Prepares for operands that are conjugated otherwise, or for an out of another layout."""
        request = self._request
        formula = request.formula.into(layout) if layout else request.formula
        request = request._replace(formula=formula, conjugates=(*conjugates, *request.conjugates[len(conjugates) :]))
        place = Place.on(request.device, model, stream=stream, allocator=self._allocator)
        with place.allocating("a call whose operands are not laid out as planned"):
            made = self._contraction(request, place, model)
            place.wait()
        if (contractions := self._contractions) is None:
            raise closed_plan()
        return contractions.setdefault((*conjugates, layout), made)

    def call_on_arrays(self, call: Callable[..., Any], operand: Any, out: Any = None, **options: Any) -> Any:
        """The result takes the operand's layout too, or a solver would add up elements that do not belong together."""
        (layout,), result = self._layouts, self._layout
        if not layout and not result:
            return call(operand, out=out, **options)
        if not layout or not result or layout.ndim != result.ndim:
            raise InvalidValueError("a solver's operator must give a block tensor with its operand's axes")
        out = np.empty_like(operand, self._request.dtype) if out is None else out
        try:
            call(BlockTensor._of(layout, operand), out=BlockTensor._of(layout, out), **options)
        except MissingBlockError as error:
            raise InvalidValueError(
                f"{self.title} gives the block {error.key!r}, which its operand lacks, so a solver cannot iterate on "
                "the operand's data. Plan it on an operand that has the result's blocks too, such as T + 0 * plan(T)"
            ) from None
        return out

    @property
    def backend(self) -> str:
        asked = self._request.backend
        return self._backend if asked == "auto" else asked

    @property
    def workspace_bytes(self) -> int:
        if not (contractions := self._contractions):
            return 0
        scratch = max(each.nbytes for each in contractions.values())
        return self._contracted_bytes + scratch + sum(each.table_bytes for each in contractions.values())

    def explain(self) -> str:
        kind = f"{self._request.dtype} on {device_name(self._request.device)}" + "; closed" * (not self._contractions)
        return "\n".join([f"{self.title}: {kind}", *self._explanation])

    def close(self) -> None:
        self._contractions, self._constants = None, []
        if self._workspace:
            self._workspace.close()


def _other_layout(name: str, planned: BlockLayout | None, found: BlockLayout | None) -> Exception:
    wanted, given = (f"a block tensor of {each._summary}" if each else "a dense array" for each in (planned, found))
    given = "one with other sectors, other blocks or another order" if wanted == given else given
    error = InvalidValueError if planned and found else InvalidTypeError
    return error(f"the plan takes as {name} {wanted}, but this is {given}. Make another plan.")
