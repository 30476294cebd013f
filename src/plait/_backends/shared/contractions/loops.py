"""Any step by loop.cu. Every back end uses it for copies and conversions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from plait._backends.shared.contractions.launches import OneLaunch, conjugation_bits
from plait._backends.shared.contractions.spaces import Space, divisor, encode, following, interleaved
from plait._core.kernel import GpuKernel
from plait._core.program import Launch, Program, Slot
from plait._kernels import kernel
from plait._problems.step import OUTPUT, Mode, Step, Tensor, by_stride, restrided, rounded_up, volume
from plait._runtime.cuda.launch import BLOCK, WARP, blocks_for, lanes_for
from plait._runtime.numbers.contraction_types import accumulator_dtype

MOST_INPUTS = 4
_ITEMS = 4  # loads that a thread has in flight, for each input
_SECTOR_BYTES = 32
_FEWEST_TERMS_A_PART = 32  # for each thread
_RUNS = (32, 16, 8)  # of neighbours in the output of a transposition
_MOST_PARTIAL_SUMS = 1 << 26


def loop_kernel(step: Step) -> GpuKernel:
    largest = max(range(step.inputs), key=step.bytes_of)
    outputs, terms = max(volume(step.kept), 1), volume(step.summed)
    threads = step.gpu.resident_threads
    fastest = next(iter(step.modes_of(largest)), None)
    lanes = 1
    if fastest and not fastest.strides[OUTPUT] and terms * step.tensors[0].dtype.itemsize > _SECTOR_BYTES:
        lanes = lanes_for(terms / _ITEMS)
    elif outputs * WARP <= threads:
        lanes = lanes_for(terms / _ITEMS) if outputs < WARP else min(lanes_for(terms / _ITEMS), _ITEMS)
    parts = min(blocks_for(threads, outputs * lanes), terms // (lanes * _FEWEST_TERMS_A_PART))
    return in_parts(step, parts, lambda step, parts: _one_launch(step, largest, lanes, parts))


def _one_launch(step: Step, largest: int, lanes: int, parts: int) -> GpuKernel:
    kept, summed = _kept_space(step, largest), following(step.summed, largest)
    if lanes > 1 or summed.size >= 2 * _ITEMS:
        outputs, terms = 1, _ITEMS
    else:
        outputs, terms = _ITEMS, int(summed.size != 1)
    groups, item_strides = _items(step, kept, outputs)
    encoded = encode(step, [kept, summed])
    types = step.tensors[0].dtype, accumulator_dtype(step.dtype), step.dtype
    name = kernel("loop", encoded.index_dtype, encoded.capacity, *types, step.inputs, outputs, terms)
    fields = [
        *encoded.spaces,
        *(kept.size, summed.size, groups * parts, *item_strides),
        *parts_fields(step, kept.size, blocks_for(summed.size, parts)),
        *(lanes.bit_length() - 1, conjugation_bits(step)),
        *encoded.modes,
    ]
    description = "loop" + f", {lanes} lanes a sum" * (lanes > 1)
    return OneLaunch(step, description, name, blocks_for(groups * parts, BLOCK // lanes), fields)


def _items(step: Step, kept: Space, outputs: int) -> tuple[int, list[int]]:
    """Gives the number of groups of lanes, and the strides between a group's outputs: it looks up only its first."""
    if not kept.modes or not kept.size:
        return kept.size, [0] * (len(step.tensors) + 1)
    extent, strides = kept.modes[-1]
    jump = blocks_for(extent, outputs)
    if outputs > 1 and extent >= WARP * WARP:
        jump = rounded_up(jump, WARP)  # so that the later outputs are as aligned as the first
    return kept.size // extent * jump, [stride * jump for stride in strides]


def _kept_space(step: Step, largest: int) -> Space:
    """Orders the kept modes as the output lies, unless that would read a large input against its memory order."""
    read = by_stride([mode for mode in step.kept if mode.strides[largest]], largest)
    if not read or read[0] is step.modes_of(OUTPUT)[0] or 2 * step.bytes_of(largest) < step.bytes_of(OUTPUT):
        return following(step.kept, OUTPUT)
    if volume(step.summed) >= 2 * _ITEMS:
        return following(step.kept, largest)
    # Short runs read best, but each that starts within a sector makes the cache fetch the rest of it.
    are_aligned = read[0].strides[OUTPUT] * step.dtype.itemsize % _SECTOR_BYTES == 0
    space = interleaved(step.kept, OUTPUT, _RUNS[0], largest)
    if are_aligned and space.first_run == space.modes[0].extent == _RUNS[0] and not step.summed:
        # A thread's outputs go along the run, so that a block still covers a square and a warp whole sectors.
        (_, strides), short = space.modes[0], _RUNS[0] // _ITEMS
        items = Mode(_ITEMS, tuple(stride * short for stride in strides))
        return space._replace(modes=[Mode(short, strides), *space.modes[1:], items])
    for run in _RUNS[-1:] if are_aligned else _RUNS:
        if (space := interleaved(step.kept, OUTPUT, run, largest)).first_run == run:
            break
    return space


def parts_fields(step: Step, size: int, terms: int) -> list[int]:
    """Gives the fields of `Parts` in modes.cuh."""
    return [*divisor(size), terms, volume(step.kept)]


def in_parts(step: Step, parts: int, build: Callable[[Step, int], GpuKernel]) -> GpuKernel:
    """Cuts the sum into as many of `parts` as there is room for. `build` writes their results side by side."""
    partial, outputs = Tensor(accumulator_dtype(step.dtype)), volume(step.kept)
    parts = min(parts, min(step.whole_room // partial.dtype.itemsize, _MOST_PARTIAL_SUMS) // max(outputs, 1))
    if parts <= 1:
        return build(step, 1)
    order, used = step.places_of(OUTPUT), rounded_up(parts * outputs * partial.dtype.itemsize)
    packed = restrided(step.modes, OUTPUT, order)
    first = build(replace(step, modes=packed, tensors=(*step.tensors[:OUTPUT], partial)), parts)
    modes = [Mode(packed[at].extent, (packed[at].strides[OUTPUT], step.modes[at].strides[OUTPUT])) for at in order]
    tensors = partial, step.tensors[OUTPUT]
    second = loop_kernel(Step(step.gpu, (*modes, Mode(parts, (outputs, 0))), tensors, step.room - used))
    *inputs, output, sums = map(Slot, range(step.inputs + 2))
    adding = Launch(second, [sums, output], is_scaled=True, scratch=Slot(sums.buffer, used))
    launches = Launch(first, [*inputs, sums]), adding
    return Program(step.gpu, launches, f"{first.description}, {parts} parts", used + second.scratch_bytes)
