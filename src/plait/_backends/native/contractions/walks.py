"""Cuts a step into boxes, and writes each tensor's walk through a box as walks.cuh reads it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait._backends.shared.contractions.spaces import divisor
from plait._problems.step import OUTPUT, Mode, Step, by_stride, merged, rounded_up
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for

_MOST_STEPS, _MOST_THREAD_MODES, MOST_GRID_MODES = 32, 8, 12  # as in walks.cuh
MOST_ELEMENTS = _MOST_STEPS * BLOCK // 2  # of a tensor in a box: a walk keeps at least half of the threads busy
WIDE_BYTES = 16
_ALIGNMENTS = (512, 128, 32, 16)
_BANK_BYTES = 4
_NOWHERE = 1 << 62  # as in walks.cuh, where the guard is the upper half of this field
_NARROW_COST = 2  # the instructions of a step that moves one element, as passes through the banks


def simplified(step: Step) -> Step:
    """Gives the step with its modes merged where they can be."""
    return replace(step, modes=(*merged(by_stride(step.kept, OUTPUT)), *merged(by_stride(step.summed, 0))))


class Box:
    """A box has a range of each of a step's modes, whose length is in `extents`. Modes go by their places."""

    def __init__(self, step: Step, whole: Sequence[int]) -> None:
        self.step = step
        self.extents = [mode.extent if place in whole else 1 for place, mode in enumerate(step.modes)]
        self._places = [step.places_of(tensor) for tensor in range(len(step.tensors))]

    def places_of(self, tensor: int) -> list[int]:
        """Gives the tensor's modes that the box has more than one element of, fastest first."""
        return [place for place in self._places[tensor] if self.extents[place] > 1]

    def size_of(self, tensor: int) -> int:
        return math.prod(self.extents[place] for place in self._places[tensor])

    @property
    def cut(self) -> list[int]:
        """These modes take several boxes, in an order that lets neighbours, and boxes that share B, run together."""
        places = [place for place in self._places[OUTPUT] if self.extents[place] < self.step.modes[place].extent]
        return sorted(places, key=lambda place: (bool(self.step.modes[place].strides[1]), self.extents[place] == 1))

    def count_along(self, place: int) -> int:
        return blocks_for(self.step.modes[place].extent, self.extents[place])

    @property
    def count(self) -> int:
        return math.prod(map(self.count_along, self.cut))

    def grow(self, itemsizes: Sequence[int], most_bytes: int) -> None:
        """Lengthens the shortest run of neighbours in any tensor, for as long as the box fits."""
        modes, tensors = self.step.modes, range(len(self.step.tensors))

        def fits() -> bool:
            sizes = [*map(self.size_of, tensors)]
            return max(sizes) <= MOST_ELEMENTS and sum(map(int.__mul__, sizes, itemsizes)) <= most_bytes

        weights = [self.step.bytes_of(tensor) for tensor in tensors]
        while runs := [(run[0] / weights[tensor], run[1]) for tensor in tensors if (run := self._run(tensor))]:
            place = min(runs)[1]
            low, high = self.extents[place], min(2 * self.extents[place], modes[place].extent)
            self.extents[place] = high
            if not fits():
                while high - low > 1:
                    self.extents[place] = middle = (low + high) // 2
                    low, high = (middle, high) if fits() else (low, middle)
                self.extents[place] = low
                break
        for place in self.cut:
            # Even ranges waste least, and those of whole sectors keep the boxes as aligned as their tensors.
            stride = min(abs(stride) for stride in modes[place].strides if stride) * self.step.dtype.itemsize
            units = [nbytes // math.gcd(nbytes, stride) for nbytes in _ALIGNMENTS]
            least = units[-1] if self.extents[place] >= units[-1] else 1
            unit = next((unit for unit in units if self.extents[place] >= 4 * unit), least)
            self.extents[place] -= self.extents[place] % unit
            self.extents[place] = rounded_up(blocks_for(modes[place].extent, self.count_along(place)), unit)

    def _run(self, tensor: int) -> tuple[int, int] | None:
        """Gives the elements up to the tensor's first cut mode, and that mode."""
        length = 1
        for place in self._places[tensor]:
            length *= self.extents[place]
            if self.extents[place] < self.step.modes[place].extent:
                return length, place
        return None

    def wide_run(self, tensor: int) -> list[int]:
        """Gives the tensor's first modes if they form runs that start on 16 bytes in every box, or else none."""
        kind, modes, places = self.step.tensors[tensor], self.step.modes, self.places_of(tensor)
        width, length = WIDE_BYTES // kind.dtype.itemsize, 1
        jumps = [modes[place].strides[tensor] * self.extents[place] for place in self.cut]
        if width == 1 or kind.alignment < WIDE_BYTES or any(jump % width for jump in jumps):
            return []
        for count, place in enumerate(places, 1):
            if modes[place].strides[tensor] != length:
                break
            length *= self.extents[place]
            if not length % width and not any(modes[later].strides[tensor] % width for later in places[count:]):
                return places[:count]
            if place in self.cut:
                break
        return []

    def are_wide(self, tensor: int, layouts: Array) -> Array:
        """Says for each layout, which is a row of strides in shared memory, whether steps can move 16 bytes."""
        run, width = self.wide_run(tensor), WIDE_BYTES // self.step.tensors[tensor].dtype.itemsize
        if not run:
            return np.zeros(len(layouts), bool)
        are_alike = layouts[:, run] == [self.step.modes[place].strides[tensor] for place in run]
        return are_alike.all(1) & ~(layouts[:, self.places_of(tensor)[len(run) :]] % width).any(1)

    def walking_cost(self, tensor: int, layouts: Array, itemsize: int) -> Array:
        """Estimates for each layout the passes through the banks that a walk takes."""
        places = self.places_of(tensor)
        lanes = coordinates([self.extents[place] for place in places])
        narrow = bank_passes(layouts[:, places], lanes, itemsize) + _NARROW_COST
        return np.where(self.are_wide(tensor, layouts), itemsize / _BANK_BYTES, narrow) * self.size_of(tensor) / WARP


def coordinates(extents: Sequence[int]) -> Array:
    """Gives each lane's coordinates, where a warp counts through the extents with the first one fastest."""
    strides = np.cumprod([1, *extents])[:-1, None]
    return np.arange(WARP) // strides % np.array(extents, int)[:, None]


def bank_passes(layouts: Array, lanes: Array, itemsize: int) -> Array:
    """Gives for each row of strides the passes that shared memory needs to serve the lanes at those coordinates."""
    word = max(itemsize, _BANK_BYTES)
    banks = WARP * _BANK_BYTES // word  # and as many lanes are served together
    words = np.sort(layouts @ lanes[:, :banks] * itemsize // word)
    is_new = np.ones(words.shape, bool)
    is_new[:, 1:] = words[:, 1:] != words[:, :-1]
    slots = words % banks + banks * np.arange(len(words))[:, None]
    return np.bincount(slots[is_new], minlength=words.size).reshape(words.shape).max(1) * (WARP // banks)


class Walk(NamedTuple):
    fields: list[int]
    lacking: dict[int, int]  # for each cut mode, what its last box adds to the guard


def _runs(box: Box, tensor: int, layout: Array, held_itemsize: int) -> list[tuple[int, int, int, int]]:
    """Joins modes that carry on in both memories. A run has its extent, two strides in bytes and its last place."""
    runs: list[tuple[int, int, int, int]] = []
    cut, itemsize = box.cut, box.step.tensors[tensor].dtype.itemsize
    for place in box.places_of(tensor):
        extent = box.extents[place]
        far, near = box.step.modes[place].strides[tensor] * itemsize, int(layout[place]) * held_itemsize
        if runs and runs[-1][3] not in cut and (far, near) == (runs[-1][0] * runs[-1][1], runs[-1][0] * runs[-1][2]):
            inner, far, near, _ = runs.pop()
            extent *= inner
        runs.append((extent, far, near, place))
    return runs or [(1, 0, 0, -1)]


def walk(box: Box, tensor: int, layout: Array, held_itemsize: int) -> Walk:
    """Plans a tensor's walk. `layout` has each mode's stride in shared memory, in elements of `held_itemsize`.

    The threads spread over the first runs, and step through the rest. One run may be shared between the two.
    """
    cut, runs = box.cut, _runs(box, tensor, layout, held_itemsize)
    width = WIDE_BYTES // box.step.tensors[tensor].dtype.itemsize if box.are_wide(tensor, layout[None])[0] else 1
    length, *_, last = runs[0]
    may_be_short = last in cut and length // box.extents[last] * box.step.modes[last].extent % width != 0

    # A spot's offset in shared memory and its guard are added as one number.
    thread_modes: list[Mode] = []
    steps, threads, shift, top_bits, lacking = [(0, 0)], 1, 32, 3 * _NOWHERE, {}
    for number, (extent, far, near, place) in enumerate(runs):
        unit = 1 if number else width
        count = blocks_for(extent, unit)
        jumps = blocks_for(count, BLOCK // threads if len(steps) == 1 else 1)
        side = BLOCK if jumps > 1 and not number else blocks_for(count, jumps)
        bias, covered = 0, side * jumps * unit
        if not number or place in cut or covered > extent:
            bits = covered.bit_length() if not number else (covered - 1).bit_length()
            near, bias = near + (1 << shift), (1 << bits) - extent << shift
            if place in cut:
                lacking[place] = -box.step.modes[place].extent % box.extents[place] * (extent // box.extents[place])
                lacking[place] <<= shift
            top_bits, shift = top_bits | 1 << shift + bits, shift + bits + 1
        if side > 1:
            thread_modes.append(Mode(side, (far * unit, near * unit)))
            threads *= side
        far, near = far * side * unit, near * side * unit
        steps = [(first + far * jump, second + near * jump + bias) for jump in range(jumps) for first, second in steps]
    assert 1 << shift <= _NOWHERE and len(steps) <= _MOST_STEPS
    fields = [threads, len(thread_modes), len(steps), int(width > 1), int(may_be_short), top_bits >> 32]
    fields += [field for extent, strides in thread_modes for field in (*divisor(extent), *strides)]
    fields += [0] * 4 * (_MOST_THREAD_MODES - len(thread_modes))
    fields += [field for step in steps for field in step] + [0, _NOWHERE] * (_MOST_STEPS - len(steps))
    return Walk(fields, lacking)


def grid_fields(box: Box, walks: Sequence[Walk], blocks: int) -> list[int]:
    """Gives the fields of `Grid`, and then of each `Walk`."""
    cut = box.cut
    fields = [box.count, blocks, len(cut)]
    for place in cut:
        fields += divisor(box.count_along(place))
        for stride, kind, own in zip(box.step.modes[place].strides, box.step.tensors, walks, strict=True):
            fields += stride * box.extents[place] * kind.dtype.itemsize, own.lacking.get(place, 0)
    fields += [0] * (MOST_GRID_MODES - len(cut)) * (2 + 2 * len(walks))
    return fields + [field for own in walks for field in own.fields]


def resident_blocks(step: Step, wanted: int, shared_bytes: int) -> int:
    """Gives the blocks that the whole GPU holds at once."""
    gpu, reserved = step.gpu, 1024  # of shared memory, for each block
    by_memory = (gpu.most_shared_bytes + reserved) // (shared_bytes + reserved)
    return min(gpu.multiprocessors * min(wanted, by_memory), gpu.resident_threads // BLOCK)
