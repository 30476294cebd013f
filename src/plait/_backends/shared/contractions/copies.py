"""The steps that put a packed copy in the place of a tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from plait._core.kernel import Run
from plait._problems.step import Mode, Step, Tensor, restrided
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.halves import is_half


def packed(step: Step, copies: Mapping[int, Sequence[int]]) -> Step:
    """Gives the step on its copies. `copies` has the places of each one's modes in the step, fastest first.

    An `ALIGN` among them makes the next mode's stride a multiple of 16 bytes.
    """
    modes, tensors = step.modes, [*step.tensors]
    for tensor, order in copies.items():
        modes, tensors[tensor] = restrided(modes, tensor, order, ALIGNMENT // step.dtype.itemsize), Tensor(step.dtype)
    return replace(step, modes=modes, tensors=tuple(tensors))


def copy_step(step: Step, on_copies: Step, tensor: int, *, fills: bool = True) -> Step:
    """Gives the step that fills a tensor's copy, or else empties it."""
    source, target = (step, on_copies) if fills else (on_copies, step)
    modes = [
        Mode(step.modes[at].extent, (source.modes[at].strides[tensor], target.modes[at].strides[tensor]))
        for at in on_copies.places_of(tensor)
    ]
    return Step(step.gpu, tuple(modes), (source.tensors[tensor], target.tensors[tensor]), room=0)


def scales_when_emptied(step: Step) -> bool:
    """Says whether the output's copy takes the bare sums. Halves might not hold those, so theirs takes the result."""
    return not is_half(step.dtype)


def if_beta(fill: Run) -> Run:
    """Gives a run that fills the output's copy only where the old output is needed."""

    def run(addresses: Sequence[int], strides: Any, alpha: Any, beta: Any, stream: int) -> None:
        if beta:
            fill(addresses, strides, 1, 0, stream)

    return run
