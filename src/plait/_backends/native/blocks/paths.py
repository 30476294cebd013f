"""Chooses the path of block_sparse.cu for each output block, and how long sums are shared out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait._backends.native.contractions.tilings import DEPTH
from plait._blocks.sectors import Integers
from plait._problems.block_step import BlockStep
from plait._runtime.cuda.launch import BLOCK, WARP, lanes_for

ELEMENTS, WARP_TILES, BLOCK_TILES = range(3)
WARPS = BLOCK // WARP
STAGES, ELEMENTS_A_LANE = 3, 4  # as in block_sparse.cu
_PANEL_PADDING_BYTES, _STATIC_SHARED_BYTES = 32, 2048

# These were fitted on an H100. A warp's time for a piece counts as its terms plus a start, times the path's weight.
START_TERMS = 24
TILE_WEIGHT = 0.6
LEAST_TILED_SHARE = 0.15  # of the elements' time that tiles must save, since their instance has fewer warps
FEWEST_TERMS_FOR_BLOCK_TILES, LEAST_FILL = 48, 0.55
_BUSY_WARPS = 32  # on a multiprocessor
_FEWEST_STEPS_A_PART = 64


class Tile(NamedTuple):
    """This mirrors `TileOf` in block_sparse.cu."""

    high: int
    wide: int
    rows: int
    columns: int


class Paths(NamedTuple):
    paths: Integers | int  # of each output block, or of all
    warps: Integers  # for each output block
    swapped: bool  # whether the second input gives the tiles' rows
    term_lanes: int
    has_tiles: bool
    has_block_tiles: bool


def tile_of(step: BlockStep) -> Tile:
    return Tile(32, 16, 64, 64) if step.output.dtype.itemsize == 16 else Tile(32, 32, 128, 64)


def has_tensor_cores(step: BlockStep) -> bool:
    assert step.place.gpu
    return step.output.dtype.char in "dD" and step.place.gpu.architecture >= 80


def padded(step: BlockStep, lines: int) -> int:
    """Gives the elements from term to term of a panel that lies along its lines, as panel.cuh has them."""
    return lines + _PANEL_PADDING_BYTES // (1 if has_tensor_cores(step) else 2) // step.output.dtype.itemsize


def may_tile(step: BlockStep) -> bool:
    return len(step.inputs) == 2 and step.output.dtype.kind in "fc" and bool(step.spaces.terms)


def choose_paths(step: BlockStep, tiles: bool | None = None) -> Paths:
    """`tiles` demands or forbids the instance with tiles. By default a rule decides."""
    assert step.place.gpu
    (rows, columns, batches, _), terms, tile = step.volumes, step.terms, tile_of(step)
    swapped = len(step.inputs) == 2 and bool(columns @ terms > rows @ terms)
    lanes = _term_lanes(step, int(swapped))
    at_once = ELEMENTS_A_LANE * WARP // lanes
    as_elements = (step.outputs + (at_once - 1)) // at_once
    only_elements = Paths(ELEMENTS, as_elements, swapped, lanes, has_tiles=False, has_block_tiles=False)
    if tiles is False or not may_tile(step):
        return only_elements

    rows, columns = (columns, rows) if swapped else (rows, columns)
    as_tiles = _tiles(rows, columns, tile.high, tile.wide, batches if step.spaces.batches else None)
    of_elements = as_elements * (terms / lanes + START_TERMS)
    saved = of_elements - as_tiles * (terms * TILE_WEIGHT + 2 * START_TERMS)
    if not tiles and np.maximum(saved, 0).sum() <= LEAST_TILED_SHARE * of_elements.sum():
        return only_elements
    is_tiled = saved > 0
    paths, warps = is_tiled.astype(np.int64), np.where(is_tiled, as_tiles, as_elements)

    shared_bytes = STAGES * DEPTH * (padded(step, tile.rows) + padded(step, tile.columns)) * step.output.dtype.itemsize
    together = WARPS * _tiles(rows, columns, tile.rows, tile.columns, batches if step.spaces.batches else None)
    is_large = (step.volumes[3][step.starts[:-1]] >= FEWEST_TERMS_FOR_BLOCK_TILES) & (as_tiles > LEAST_FILL * together)
    is_large &= is_tiled
    has_large = shared_bytes + _STATIC_SHARED_BYTES <= step.place.gpu.most_shared_bytes and bool(is_large.any())
    if has_large:
        paths, warps = paths + is_large, np.where(is_large, together, warps)
    return Paths(paths, warps, swapped, lanes, has_tiles=True, has_block_tiles=has_large)


def _tiles(rows: Integers, columns: Integers, high: int, wide: int, batches: Integers | None) -> Integers:
    tiles = (rows + (high - 1)) // high * ((columns + (wide - 1)) // wide)
    return tiles if batches is None else tiles * batches


def lies_along_terms(step: BlockStep, place: int) -> bool:
    """Says whether the input's fastest label is a summed one."""
    fastest = next((label for label in reversed(step.inputs[place].labels) if label not in step.units), None)
    return fastest is not None and fastest not in step.output.labels


def _term_lanes(step: BlockStep, larger: int) -> int:
    """Lanes share a sum where that makes their loads neighbours, or where the outputs are too few to fill a warp."""
    if not step.spaces.terms:
        return 1
    outputs, blocks, products = float(step.outputs.sum()), len(step.outputs), len(step.factors[0])
    terms = float(step.outputs @ step.terms) / max(outputs, 1) * blocks / products  # of a typical product
    wanted = WARP if lies_along_terms(step, larger) else ELEMENTS_A_LANE * WARP * blocks / max(outputs, 1) / 2
    return lanes_for(min(wanted, terms / 8))


def parts_for(step: BlockStep, paths: Paths, warps: int) -> int:
    """Gives the number of parts into which each sum is cut, so that few outputs with long sums fill the GPU."""
    assert step.place.gpu
    wanted = _BUSY_WARPS * step.place.gpu.multiprocessors // max(warps, 1)
    if wanted < 2 or (not step.spaces.terms and len(step.factors[0]) == len(step.outputs)):
        return 1
    steps = int(step.terms.max()) // (4 if paths.has_tiles else paths.term_lanes)
    return max(min(wanted, steps // _FEWEST_STEPS_A_PART), 1)
