"""A batched product of cuBLAS whose extents change with each run."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from plait._backends.cublas.product import gemm_kernel
from plait._backends.shared.contractions.gemm import cheapest_copies
from plait._backends.shared.cublas import open_cublas
from plait._core.kernel import GpuKernel
from plait._problems.sizes import Sizes
from plait._problems.step import Step, rounded_up, volume
from plait._runtime.numbers.halves import is_half

_TILE = 64, 32, 16  # rows, columns and terms, to which cuBLAS pads a product
_SECONDS_A_TERM = 2e-8  # of one block


def lost_seconds(step: Step) -> list[tuple[float, int]]:
    """Estimates how much longer than it need a product takes, as weights and the sizes that they multiply."""
    rows, columns, terms, batches = map(volume, step.groups)
    padded = [
        rounded_up(length, tile) if length > 1 else 1
        for length, tile in zip((max(rows, columns), min(rows, columns), terms), _TILE, strict=True)
    ]
    excess = math.prod(padded) / (rows * columns * terms) - 1
    losses = [(excess / step.gpu.products_a_second(step.dtype), volume(step.modes))]
    has_few_tiles = batches * padded[0] * padded[1] < step.gpu.multiprocessors * _TILE[0] * _TILE[1]
    if has_few_tiles and (batches > 1 or is_half(step.dtype)):  # it cuts no such sum into parts
        losses.append((_SECONDS_A_TERM, terms))
    return losses


def resizable_gemm(step: Step) -> tuple[dict[int, list[int]], Callable[[Step, Sizes], GpuKernel]] | None:
    """Gives the copies that the step needs, and a function that builds its kernel on them; or None, to decline."""
    if (copies := cheapest_copies(step)) is None or isinstance(library := open_cublas(step.gpu, step.dtype), str):
        return None
    return copies, partial(gemm_kernel, library)
