"""Writes the table that block_table.cuh reads, and launches block_sparse.cu on it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plait._backends.native.blocks.paths import (
    STAGES,
    WARPS,
    Paths,
    has_tensor_cores,
    padded,
    tile_of,
)
from plait._backends.native.contractions.tilings import DEPTH
from plait._backends.shared.contractions.launches import OperandsLaunch
from plait._blocks.sectors import Integers, offsets_of
from plait._kernels import kernel
from plait._problems.block_step import Blocks, BlockStep, Mode
from plait._runtime.cuda.launch import blocks_for
from plait._runtime.numbers.contraction_types import accumulator_dtype

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_MOST_FOR_INT32 = 2**31 - 2**10  # a lane's number may pass the end by less than a tile


class TableLaunch(OperandsLaunch):
    def __init__(self, step: BlockStep, paths: Paths, parts: int = 1, part_stride: int = 0) -> None:
        """With several `parts`, each writes its own result, `part_stride` elements after the one before."""
        gpu, spaces, count = step.place.gpu, step.spaces, len(step.inputs)
        assert gpu
        inputs = [1, 0] if paths.swapped else range(count)
        pieces = _pieces(step, paths, inputs, parts)
        warps, reach = int(pieces[0][-1]), max(step.reach, parts * part_stride, *pieces[-1][-1:])
        index = _INT32 if reach <= _MOST_FOR_INT32 else _INT64
        with step.place.allocating("preparing a contraction of blocks") as xp:
            self._table = xp.asarray(np.concatenate(pieces, axis=None, dtype=index))
        addresses = [gpu.address(self._table)]
        for piece in pieces[:-1]:
            addresses.append(addresses[-1] + piece.size * index.itemsize)
        if count == 1:
            addresses.insert(3, 0)

        rows, columns, batches = (_mask(spaces.kept, each) for each in spaces[2:])
        panels, stage_size = _panels(step, inputs) if paths.has_block_tiles else ([0] * 10, 0)
        blocks = blocks_for(warps, WARPS)
        fields = [
            *addresses,
            *(warps, part_stride, len(step.output.offsets), len(spaces.kept), len(spaces.kept) + len(spaces.terms)),
            *((columns, rows) if paths.swapped else (rows, columns)),
            *(batches, paths.swapped, sum(step.inputs[at].is_conjugate << bit for bit, at in enumerate(inputs))),
            *(step.adds, paths.term_lanes, parts, blocks, *panels, stage_size),
        ]
        dtype = step.output.dtype
        name = kernel(
            "block_sparse", index, count, step.inputs[0].dtype, accumulator_dtype(dtype), dtype, int(paths.has_tiles)
        )
        shared_bytes = STAGES * stage_size * dtype.itemsize
        super().__init__(gpu, count + 1, dtype, name, max(blocks, 1) * parts, fields, shared_bytes)
        self.description = paths.name

    @property
    def workspace_bytes(self) -> int:
        return int(self._table.nbytes)


def _pieces(step: BlockStep, paths: Paths, inputs: Sequence[int], parts: int) -> list[Integers]:
    """Gives the arrays that `BlockTable` points to, in its order."""
    kept, terms, starts = step.spaces.kept, step.spaces.terms, step.starts
    own = [step.output.offsets, starts[:-1], starts[1:], paths.paths]
    outputs = _records(step.output, [*own, *(mode.strides[-1] for mode in kept), *(mode.extents for mode in kept)])
    warps = paths.warps
    if paths.has_tiles:
        # Block tiles must start with a thread block. Long sums go first, and those that share a factor go together.
        order = np.lexsort((step.factors[inputs[0]][starts[:-1]], -np.frexp(step.terms)[1], np.negative(paths.paths)))
        outputs, warps = outputs.take(order, axis=0), warps[order]
    records = []
    for at in inputs:
        extents = [*[None] * len(kept), *(None if at else mode.extents for mode in terms)]
        strides = [mode.strides[at] for mode in (*kept, *terms)]
        records.append(_records(step.inputs[at], [step.inputs[at].offsets, *strides, *extents]))
    factors = np.array([step.factors[at] for at in inputs]).T
    return [offsets_of(warps), outputs, *records, factors, offsets_of(step.volumes[3]) if parts > 1 else starts[:0]]


def _records(blocks: Blocks, fields: Sequence[Integers | int | None]) -> Integers:
    records = np.zeros((len(blocks.offsets), len(fields)), np.int64)
    for place, field in enumerate(fields):
        if field is not None:
            records[:, place] = field
    return records


def _mask(kept: Sequence[Mode], space: Sequence[Mode]) -> int:
    return sum(1 << bit for bit, mode in enumerate(kept) if any(mode is each for each in space))


def _panels(step: BlockStep, inputs: Sequence[int]) -> tuple[list[int], int]:
    """Gives the fields of both `PanelLayout`s, and the elements of a stage."""
    fields, start, tile = [], 0, tile_of(step)
    for at, lines in zip(inputs, (tile.rows, tile.columns), strict=True):
        along_terms = step.lies_along_terms(at)
        term_stride = lines if along_terms and has_tensor_cores(step) else padded(step, lines)
        fields += [start, along_terms, term_stride, 0, 0]
        start += term_stride * DEPTH
    return fields, start
