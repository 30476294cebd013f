"""What a step becomes under `vmap`: one call with more axes if its operation has a rule here, and otherwise a loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from plait._core.operation import Spec
from plait._einsum.operation import Contraction
from plait._frameworks.step import Step
from plait._linalg.solve import LinearSolve
from plait._matrix.matrix import SparseMatrix
from plait._ops.chosen import Chosen
from plait._ops.gather import Gather
from plait._ops.multiply import Extreme, Mean, Multiply, MultiplyFromLeft
from plait._ops.sampled import Sampled
from plait._ops.sampled_add import SampledAdd
from plait._ops.softmax import Softmax, SoftmaxGradient
from plait._ops.solve import Solve
from plait._runtime.numbers.sparse_types import named_dtype

Result = tuple[Any, int]  # with its mapped axis


@dataclass
class Mapped:
    step: Step
    operands: Sequence[Any]  # as the mapped function sees them
    arrays: Sequence[Any]  # each operand's or its values, with the mapped axis. A constant matrix may have none.
    axes: Sequence[int | None]
    size: int
    run: Callable[..., Any]  # applies the step to other arrays, or else another operation with its options

    def in_one_call(self) -> Result | None:
        """Gives None if the framework must loop over the members."""
        rule = _RULES.get(type(self.step.operation))
        return rule(self) if rule else None

    @property
    def takes_batches(self) -> bool:
        """Another back end, if it was asked for by name, would refuse them."""
        return self.step.options.get("backend", "auto") in ("auto", "native", "scipy")

    def is_matrix(self, place: int) -> bool:
        return isinstance(self.operands[place], SparseMatrix)

    def in_front(self) -> list[Any]:
        pairs = zip(self.arrays, self.axes, strict=True)
        return [array if axis is None else self.step.arrays.moved(array, axis, 0) for array, axis in pairs]

    def check(self) -> None:
        """Refuses the members' shapes, which might fit by chance with the mapped axis."""
        operation: Any = self.step.operation
        operation.check(
            [
                each if isinstance(each, SparseMatrix) else Spec((*each.shape,), named_dtype(each.dtype))
                for each in self.operands
            ]
        )


def _with_leading_axes(call: Mapped, rank: int = 2, whole: Sequence[int] = ()) -> Result | None:
    """The axes before a dense operand's last `rank` broadcast. The operands at `whole` must have the result's."""
    call.check()
    if not call.takes_batches:
        return None
    arrays, counts = call.in_front(), []
    for place, operand in enumerate(call.operands):
        counts.append(len(operand.shape) - (2 if call.is_matrix(place) else rank))
    for place, (array, axis) in enumerate(zip(arrays, call.axes, strict=True)):
        if axis is not None or place in whole:
            array = call.step.arrays.xp.broadcast_to(array, (call.size, *array.shape)) if axis is None else array
            arrays[place] = array[(slice(None), *[None] * (max(counts) - counts[place]))]
    return call.run(arrays), 0


def _product(call: Mapped) -> Result | None:
    dense = int(call.is_matrix(0))
    matrix, is_left = call.operands[1 - dense], not dense
    if call.operands[dense].ndim != 1:
        return _with_leading_axes(call)
    call.check()
    arrays = call.in_front()
    if call.axes[1 - dense] is None and matrix.ndim == 2:  # the vectors are the columns or rows of one array
        arrays[dense] = arrays[dense] if is_left else arrays[dense].T
        return call.run(arrays), dense
    if not call.takes_batches:
        return None
    added, between = -2 if is_left else -1, (slice(None), *[None] * (matrix.ndim - 2))
    if call.axes[dense] is not None:
        arrays[dense] = arrays[dense][between]
    arrays[dense] = arrays[dense][..., None, :] if is_left else arrays[dense][..., None]
    return call.run(arrays).squeeze(added), 0


def _with_another_label(call: Mapped) -> Result | None:
    """A matrix has no room for one, as an operand or as the result."""
    operation: Any = call.step.operation
    (terms, output), mapped = operation.subscripts, [axis is not None for axis in call.axes]
    if operation.is_sparse or any(own and call.is_matrix(place) for place, own in enumerate(mapped)):
        return None
    label = max((each for term in terms for each in term), default=0) + 1
    terms = tuple((label, *term) if own else term for term, own in zip(terms, mapped, strict=True))
    return call.run(call.in_front(), Contraction((terms, (label, *output)), False), **call.step.all_options), 0


def _with_more_columns(call: Mapped) -> Result | None:
    """A first guess has the shape of one member."""
    (values, b), shape = call.arrays, call.operands[1].shape
    if (
        call.axes[0] is not None
        or call.axes[1] is None
        or len(shape) not in (1, 2)
        or call.step.all_options.get("x0") is not None
    ):
        return None
    b = call.step.arrays.moved(b, call.axes[1], -1)
    return call.run([values, b.reshape(shape[0], math.prod(b.shape[1:]))]).reshape(b.shape), len(shape)


_RULES: dict[type, Callable[[Mapped], Result | None]] = {
    **dict.fromkeys((Multiply, MultiplyFromLeft, Mean, Extreme, Solve), _product),
    **dict.fromkeys((Sampled, Softmax, Gather), _with_leading_axes),
    SampledAdd: partial(_with_leading_axes, rank=1),
    SoftmaxGradient: partial(_with_leading_axes, whole=(0, 1)),
    Chosen: partial(_with_leading_axes, whole=(2,)),
    Contraction: _with_another_label,
    LinearSolve: _with_more_columns,
}
