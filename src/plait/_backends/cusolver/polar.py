"""The Hermitian factor H of A = X H, whose eigenvalues are A's singular values, by matrix products alone.

Newton and Schulz's iteration X <- X (a - b X^H X) starts from A, and takes every singular value above the rounding to
1. Each step is scaled so that the small ones grow by 2.5 (Chen and Chow, 2014). It only ever multiplies X by a matrix
of condition below 20, so unlike the eigenvalues of A^H A it loses no digits. It needs no inverse, and so does not
perturb a singular matrix. Its steps are known beforehand, so the host never waits for one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from plait._backends.cusolver.products import Products
from plait._kernels import kernel
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import blocks_for, launch
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_TILE = 32  # as in triangles.cu. Padded to it, a product is also a quarter faster.
# At the square root of 3 the largest values would fall to zero, and their rounding would grow with them afterwards.
_MOST_STRETCH = 1.68
_LAUNCH_SECONDS = 20e-6  # what a step costs for one more batch, however small


class _Batch(NamedTuple):
    members: list[int]
    columns: int
    rows: int


@cache
def steps_for(dtype: DType) -> list[tuple[float, float]]:
    """Gives a and b of each step."""
    steps, least = [], (rounding := float(np.finfo(dtype).eps))
    while least < 1 - 2 * rounding:
        stretch = min(math.sqrt(3 / (1 + least + least**2)), _MOST_STRETCH)
        steps.append((a := 1.5 * stretch, b := 0.5 * stretch**3))
        least *= a - b * least**2
    return steps


def _batches(gpu: Gpu, matrices: Sequence[Array]) -> Iterator[_Batch]:
    """Pads matrices to one shape while that wastes less time than the launches for another batch would take."""
    allowance = _LAUNCH_SECONDS * gpu.products_a_second(matrices[0].dtype) / 2
    batch, useful = _Batch([], 0, 0), 0
    for number in sorted(range(len(matrices)), key=lambda number: matrices[number].shape, reverse=True):
        columns, rows = (_TILE * blocks_for(side, _TILE) for side in matrices[number].shape)
        joined = _Batch([*batch.members, number], max(batch.columns, columns), max(batch.rows, rows))
        useful += rows * columns**2
        if len(joined.members) * joined.rows * joined.columns**2 - useful > allowance:
            yield batch
            joined, useful = _Batch([number], columns, rows), rows * columns**2
        batch = joined
    yield batch


def _make_hermitian(place: Place, matrices: Array, shift: float, noise: float) -> None:
    assert place.gpu
    size = matrices.shape[-1]
    blocks = matrices.size // size**2 * blocks_for(size, _TILE) ** 2
    launch(place.gpu, kernel("make_hermitian", matrices.dtype), blocks, place.stream, matrices, size, shift, noise)


def _iterate(place: Place, products: Products, x: Array) -> Array:
    assert place.gpu
    count, columns, rows = x.shape
    following, factor = place.xp.empty_like(x), place.xp.empty((count, columns, columns), x.dtype)
    # cuBLAS has no batches of the product that does half the work.
    is_large = rows * columns**2 / 2 > _LAUNCH_SECONDS * place.gpu.products_a_second(x.dtype)
    for a, b in steps_for(x.dtype):
        if is_large:
            for member in range(count):
                products.lower_gram(x[member], factor[member], -b)
        else:
            products.multiply(x, x, factor, -b, adjoint=True)
        _make_hermitian(place, factor, a, 0.0)
        products.multiply(x, factor, following)
        x, following = following, x
    return x


def queue_negated_factors(place: Place, products: Products, matrices: Sequence[Array], outs: Sequence[Array]) -> None:
    """Writes -H for each tall matrix, whose norm is at most 1. Its eigenvalues rise as the singular values fall."""
    assert place.gpu
    for batch in _batches(place.gpu, matrices):
        x = place.xp.zeros((len(batch.members), batch.columns, batch.rows), matrices[0].dtype)
        for padded, number in zip(x, batch.members, strict=True):
            columns, rows = matrices[number].shape
            padded[:columns, :rows] = matrices[number]
        for padded, number in zip(_iterate(place, products, x), batch.members, strict=True):
            products.multiply(padded, matrices[number], outs[number], -1, adjoint=True)
            # cuSOLVER's eigenvectors lose their orthogonality where the square of a column underflows, as it does for
            # a graded matrix. Noise that is far below the rounding of the whole keeps every column above that.
            _make_hermitian(place, outs[number], 0.0, float(np.finfo(x.dtype).eps) / (8 * batch.columns))
