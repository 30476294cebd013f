"""Chooses the path of block_sparse.cu for each output block, and how long sums are shared out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from plait._backends.native.contractions.tilings import DEPTH
from plait._blocks.sectors import Integers
from plait._problems.block_step import BlockStep
from plait._runtime.cuda.launch import BLOCK, WARP, lanes_for

STRIPS, TALL_TILES, WARP_TILES, BLOCK_TILES = range(4)
WARPS = BLOCK // WARP
STAGES, ELEMENTS_A_LANE = 3, 4  # as in block_sparse.cu
_PANEL_PADDING_BYTES, _STATIC_SHARED_BYTES = 32, 2048

# These were fitted on an H100, in the time that the path of elements takes for one term.
START_TERMS, TILE_START_TERMS, TILE_TERM, STRIP_TERM = 4.5, 9, 0.7, 1.2
LARGE = {True: (96, 0.7), False: (48, 0.6)}  # for block tiles, with and without tensor cores: least terms and fill
_BUSY_WARPS = 32  # on a multiprocessor
_FEWEST_STEPS_A_PART = 64


class Tile(NamedTuple):
    """This mirrors `TileOf` in block_sparse.cu."""

    high: int
    wide: int
    rows: int
    columns: int
    tall_rows: int
    strip_rows: int
    strip_columns: int = 4


class Paths(NamedTuple):
    paths: Integers | int  # of each output block's tiles
    warps: Integers  # for each output block
    swapped: bool  # whether the second input gives the tiles' rows
    term_lanes: int
    cost: float = 0.0
    has_tiles: bool = False
    has_block_tiles: bool = False

    @property
    def name(self) -> str:
        return "tiles" if self.has_tiles else "elements"


def tile_of(step: BlockStep) -> Tile:
    return Tile(32, 16, 64, 64, 48, 96) if step.output.dtype.itemsize == 16 else Tile(32, 32, 128, 64, 64, 192)


def has_tensor_cores(step: BlockStep) -> bool:
    assert step.place.gpu
    return step.output.dtype.char in "dD" and step.place.gpu.architecture >= 80


def padded(step: BlockStep, lines: int) -> int:
    """Gives the elements from term to term of a panel that lies along its lines, as panel.cuh has them."""
    return lines + _PANEL_PADDING_BYTES // (1 if has_tensor_cores(step) else 2) // step.output.dtype.itemsize


def paths_for(step: BlockStep) -> list[Paths]:
    """Gives the paths for each instance of the kernel that can take the step, the likely fastest first."""
    (rows, columns, _, _), terms = step.volumes, step.terms
    swapped = len(step.inputs) == 2 and bool(columns @ terms > rows @ terms)
    lanes = _term_lanes(step, int(swapped))
    at_once = ELEMENTS_A_LANE * WARP // lanes
    warps = (step.outputs + (at_once - 1)) // at_once
    if len(step.inputs) == 1 or step.output.dtype.kind not in "fc":
        return [Paths(0, warps, swapped, lanes)]
    starts = step.starts[1:] - step.starts[:-1] + 1  # each product has one, and so has the block
    elements = Paths(0, warps, swapped, lanes, float(warps @ (terms / lanes + START_TERMS * starts)))
    return sorted([elements, _with_tiles(step, elements, TILE_START_TERMS * starts)], key=lambda each: each.cost)


def _with_tiles(step: BlockStep, elements: Paths, starting: Integers) -> Paths:
    """Gives each block its cheapest kind of tile."""
    assert step.place.gpu
    tile, (rows, columns) = tile_of(step), step.volumes[1::-1] if elements.swapped else step.volumes[:2]
    square = _tiles(step, rows, columns, tile.high, tile.wide)
    tall = _tiles(step, rows, columns, tile.tall_rows, tile.wide // 2)
    paths, warps = WARP_TILES - (tall < square), np.minimum(tall, square)
    costs = warps * (step.terms * TILE_TERM + starting)

    kept, other = step.spaces.kept, int(not elements.swapped)
    if kept and kept[0].strides[other] is None and not step.lies_along_terms(1 - other):
        strips = _tiles(step, rows, columns, tile.strip_rows, tile.strip_columns)
        is_strip = (own := strips * (step.terms * STRIP_TERM + 0.6 * starting)) < costs
        paths[is_strip], warps, costs = STRIPS, np.where(is_strip, strips, warps), np.minimum(own, costs)

    fewest_terms, least_fill = LARGE[has_tensor_cores(step)]
    shared_bytes = STAGES * DEPTH * (padded(step, tile.rows) + padded(step, tile.columns)) * step.output.dtype.itemsize
    is_large = step.volumes[3][step.starts[:-1]] >= fewest_terms
    has_large = shared_bytes + _STATIC_SHARED_BYTES <= step.place.gpu.most_shared_bytes and bool(is_large.any())
    if has_large:
        together = WARPS * _tiles(step, rows, columns, tile.rows, tile.columns)
        is_large &= (paths == WARP_TILES) & (warps > least_fill * together)
        paths[is_large], warps, has_large = BLOCK_TILES, np.where(is_large, together, warps), bool(is_large.any())
    return Paths(paths, warps, *elements[2:4], float(costs.sum()), True, has_large)


def _tiles(step: BlockStep, rows: Integers, columns: Integers, high: int, wide: int) -> Integers:
    tiles = (rows + (high - 1)) // high * ((columns + (wide - 1)) // wide)
    return tiles * step.volumes[2] if step.spaces.batches else tiles


def _term_lanes(step: BlockStep, larger: int) -> int:
    """Lanes share a sum where that makes their loads neighbours, or where the outputs are too few to fill a warp."""
    if not step.spaces.terms:
        return 1
    outputs, blocks, products = max(float(step.outputs.sum()), 1), len(step.outputs), len(step.factors[0])
    terms = step.multiplications / outputs * blocks / products  # of a typical product
    wanted = WARP if step.lies_along_terms(larger) else ELEMENTS_A_LANE * WARP * blocks / outputs / 2
    return lanes_for(min(wanted, terms / 8))


def parts_for(step: BlockStep, paths: Paths) -> int:
    """Gives the number of parts into which each sum is cut, so that few outputs with long sums fill the GPU."""
    assert step.place.gpu
    wanted = _BUSY_WARPS * step.place.gpu.multiprocessors // max(int(paths.warps.sum()), 1)
    if wanted < 2:
        return 1
    steps = int(step.terms.max()) // (4 if paths.has_tiles else paths.term_lanes)
    return max(min(wanted, steps // _FEWEST_STEPS_A_PART), 1)
