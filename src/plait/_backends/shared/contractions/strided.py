"""A step of one or two inputs by strided.cu, on extents that change with each run."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait._backends.shared.contractions.launches import OneLaunch, conjugation_bits
from plait._kernels import kernel
from plait._problems.sizes import Sizes
from plait._problems.step import OUTPUT, Mode, Step, by_stride, merged, volume
from plait._runtime.cuda.launch import BLOCK
from plait._runtime.numbers.contraction_types import accumulator_dtype

MOST_MODES = 12
_FIRST_SIZE = 8 * 17  # in the arguments: after `Operands<2>` and the six fields that never change


class Strided(OneLaunch):
    """Its runs take the addresses of two inputs, of which the second may be idle, and a call's sizes as `strides`."""

    def __init__(self, step: Step, sizes: Sizes) -> None:
        kept, summed = modes_for(step)
        varying = [volume(kept), volume(summed)]
        for extent, strides in kept + summed:
            varying += extent, strides[0], strides[step.inputs - 1], strides[OUTPUT]
        largest = max(range(step.inputs), key=step.bytes_of)
        sums_along_memory = any(not mode.strides[OUTPUT] for mode in step.modes_of(largest)[:1])
        blocks = step.gpu.resident_threads // BLOCK
        fields = [
            blocks * BLOCK,
            step.inputs,
            conjugation_bits(step),
            int(sums_along_memory),
            len(kept),
            len(kept + summed),
        ]
        name = kernel("strided", step.tensors[0].dtype, accumulator_dtype(step.dtype), step.dtype)
        with_two_inputs = replace(step, tensors=(step.tensors[0], *step.tensors[-2:]))
        super().__init__(with_two_inputs, "strided", name, blocks, fields + [0] * (2 + 4 * MOST_MODES))
        self._pick, self._write_sizes = sizes.picker(varying), struct.Struct(f"<{len(varying)}q").pack_into

    def run(self, addresses: Sequence[int], strides: Any, alpha: Any, beta: Any, stream: int) -> None:
        self._write_sizes(self._buffer, _FIRST_SIZE, *self._pick(strides))
        OneLaunch.run(self, addresses, (), alpha, beta, stream)


def modes_for(step: Step) -> tuple[list[Mode], list[Mode]]:
    """Gives the kept and the summed modes, fastest first. The kernel takes `MOST_MODES` in all."""
    largest, none = max(range(step.inputs), key=step.bytes_of), [Mode(1, (0,) * len(step.tensors))]
    return merged(by_stride(step.kept, OUTPUT)) or none, merged(by_stride(step.summed, largest)) or none
