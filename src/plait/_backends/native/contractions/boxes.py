"""A contraction of two tensors by boxes.cu: the box, its layout in shared memory, and the arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import permutations

import numpy as np

from plait._backends.native.contractions.patches import UNPADDED_SHARE, Patch, shared_itemsizes, takes_whole_matrices
from plait._backends.native.contractions.walks import (
    Box,
    bank_passes,
    coordinates,
    grid_fields,
    resident_blocks,
    simplified,
    walk,
)
from plait._backends.shared.contractions.launches import OneLaunch, conjugation_bits, with_inputs_swapped
from plait._backends.shared.contractions.spaces import divisor
from plait._core.kernel import GpuKernel
from plait._kernels import kernel
from plait._problems.step import Step, packed_strides, rounded_up
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for
from plait._runtime.numbers.contraction_types import accumulator_dtype

_A, _B, _C = range(3)
_ROWS, _COLUMNS, _TERMS, _BATCHES = range(4)
_GROUPS_OF = ((_BATCHES, _ROWS, _TERMS), (_BATCHES, _COLUMNS, _TERMS), (_BATCHES, _ROWS, _COLUMNS))  # as in `Matrices`
_PADS = np.array([(inner, outer) for outer in range(4) for inner in range(16)]).T
_MOST_PADDING = 1.2
_LINE_BYTES = 128
_FEWEST_BYTES = 8192  # of a box, unless the step has no more
_BOXES_A_BLOCK, _MOST_WAVES = 6, 4


def boxes_kernel(step: Step, patch: Patch) -> GpuKernel:
    """Builds the kernel for a step that `fits_a_box`, with its narrow side as the columns."""
    rows, columns, _, _ = step.sizes
    return with_inputs_swapped(step, partial(_one_launch, patch)) if columns > rows else _one_launch(patch, step)


def _box(step: Step, groups: Sequence[list[int]], resident: int) -> Box:
    """Gives the largest box with all the terms and columns that leaves every multiprocessor enough blocks."""
    gpu, itemsizes = step.gpu, shared_itemsizes(step)
    box = Box(step, groups[_TERMS] + groups[_COLUMNS] + groups[_ROWS] * takes_whole_matrices(step))
    narrow_bytes = box.size_of(_B) * itemsizes[_B]
    while resident > 1 and 2.5 * narrow_bytes > gpu.most_shared_bytes // resident:
        resident -= 1
    even_share = max(sum(map(step.bytes_of, (_A, _B, _C))) // (resident * gpu.multiprocessors), _FEWEST_BYTES)
    box.grow(itemsizes, min(int(UNPADDED_SHARE * gpu.most_shared_bytes) // resident, even_share + narrow_bytes))
    return box


def _one_launch(patch: Patch, step: Step) -> GpuKernel:
    step, itemsizes, resident = simplified(step), shared_itemsizes(step), patch.resident_for(step)
    groups = [[place for place, mode in enumerate(step.modes) if mode in group] for group in step.groups]
    box = _box(step, groups, resident)
    rows, columns, terms, batches = extents = [math.prod(box.extents[place] for place in group) for group in groups]
    down, across = blocks_for(rows, patch.rows), blocks_for(columns, patch.columns)
    patches, lanes = down * across * batches, 1
    while not patch.on_cores and lanes < WARP and 2 * lanes * patches <= BLOCK and 16 * lanes <= terms:
        lanes *= 2
    if patch.on_cores:
        q, g = coordinates([4, 8])
        read = [(0 * g, g, q), (0 * g, g, q), (0 * g, g, 2 * q)]
        loads = patches * blocks_for(terms, 4)
        accesses = 2 * patch.down * loads, patch.across * loads, 4 * patch.down * patch.across * patches
    else:
        term, row, column, batch = coordinates([lanes, down, across, batches])
        read = [(batch, row, term), (batch, column, term), (batch, row, column)]
        loads = patches * terms // WARP
        accesses = patch.down * loads, patch.across * loads, patch.down * patch.across * patches * lanes // WARP

    # Within a group, the modes count in the order of the largest tensor that has them.
    within = np.zeros((4, len(step.modes)), int)
    for number, group in enumerate(groups):
        leader = max((tensor for tensor in (_A, _B, _C) if number in _GROUPS_OF[tensor]), key=step.bytes_of)
        order = [place for place in box.places_of(leader) if place in group]
        within[number, order] = packed_strides(box.extents[place] for place in order)

    matrices: list[int] = []
    walks, used, b_varies = [], 0, bool(groups[_BATCHES])
    for tensor, own in enumerate(_GROUPS_OF):
        strides, sizes = _layouts([extents[group] for group in own])
        layouts, itemsize = strides @ within[[*own]], itemsizes[tensor]
        costs = accesses[tensor] * bank_passes(strides, np.array(read[tensor]), itemsize) + sizes * itemsize / 256
        is_read_once = tensor == _B and not b_varies
        best = np.argmin(costs if is_read_once else costs + box.walking_cost(tensor, layouts, itemsize))
        matrices += used, *(strides[best] * itemsize).tolist()
        walks.append(walk(box, tensor, layouts[best], itemsize))
        used += rounded_up(int(sizes[best]) * itemsize, _LINE_BYTES)

    # More blocks than fit at once even out the multiprocessors' work, but each should repay its start.
    at_once = resident_blocks(step, resident, used)
    blocks = min(box.count, at_once * min(max(box.count // (at_once * _BOXES_A_BLOCK), 1), _MOST_WAVES))
    fields = [
        *(b_varies, conjugation_bits(step), rows, columns, terms, patches, lanes.bit_length() - 1),
        *(*divisor(down), *divisor(across), *matrices, *grid_fields(box, walks, blocks)),
    ]
    name = kernel("boxes", step.tensors[_A].dtype, accumulator_dtype(step.dtype), step.dtype, *patch, resident)
    description = f"boxes {rows} x {terms} x {columns}" + f", {batches} times" * (batches > 1)
    return OneLaunch(step, description, name, blocks, fields, used)


def _layouts(extents: Sequence[int]) -> tuple[Array, Array]:
    """Gives the strides and the sizes of a batch of matrices, in each order of its axes and with each padding."""
    axes = [axis for axis, extent in enumerate(extents) if extent > 1]
    pads = _PADS if len(axes) == 3 else _PADS[:, :16]
    orders = [*permutations(axes)]
    strides, sizes = np.zeros((len(orders), pads.shape[1], 3), int), np.ones((len(orders), pads.shape[1]), int)
    for number, order in enumerate(orders):
        for axis, pad in zip(order, (0, *pads), strict=False):
            strides[number, :, axis] = sizes[number] + pad
            sizes[number] = strides[number, :, axis] * extents[axis]
    are_small = sizes <= _MOST_PADDING * math.prod(extents) + 64
    return strides[are_small], sizes[are_small]
