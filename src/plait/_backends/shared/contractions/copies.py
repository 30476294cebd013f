"""The steps that put a packed copy in the place of a tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from plait._problems.step import Mode, Step, Tensor, restrided
from plait._runtime.arrays import ALIGNMENT


def packed(step: Step, copies: Mapping[int, Sequence[int]]) -> Step:
    """Gives the step on its copies. `copies` has the places of each one's modes in the step, fastest first.

    An `ALIGN` among them makes the next mode's stride a multiple of 16 bytes.
    """
    modes, tensors = step.modes, [*step.tensors]
    for tensor, order in copies.items():
        modes, tensors[tensor] = restrided(modes, tensor, order, ALIGNMENT // step.dtype.itemsize), Tensor(step.dtype)
    return replace(step, modes=modes, tensors=tuple(tensors))


def copy_step(step: Step, on_copies: Step, tensor: int) -> Step:
    """Gives the step that fills an input's copy, or that empties the output's."""
    source, target = (step, on_copies) if tensor < step.inputs else (on_copies, step)
    modes = [
        Mode(step.modes[at].extent, (source.modes[at].strides[tensor], target.modes[at].strides[tensor]))
        for at in on_copies.places_of(tensor)
    ]
    return Step(step.gpu, tuple(modes), (source.tensors[tensor], target.tensors[tensor]), room=0)
