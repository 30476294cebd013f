"""Generated systems for the solvers. A generator takes an array module (NumPy or CuPy) and a grid's side."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array


def diffusion(xp: Any, conductivity: Array, of_axes: Sequence[float] = (1, 1, 1)) -> SparseMatrix:
    """Makes finite volumes for cells of these conductivities, times `of_axes` along each axis. The border is at 0."""
    cells = xp.arange(conductivity.size, dtype="int32").reshape(conductivity.shape)
    parts = []
    for axis, factor in enumerate(of_axes[: cells.ndim]):
        own, k = xp.moveaxis(cells, axis, 0), factor * xp.moveaxis(conductivity, axis, 0)
        low, high, face = own[:-1], own[1:], 2 * k[:-1] * k[1:] / (k[:-1] + k[1:])
        parts += [(low, high, -face), (high, low, -face), (low, low, face), (high, high, face)]
        parts += [(own[end], own[end], k[end]) for end in (0, -1)]
    rows, columns, values = (xp.concatenate([one.ravel() for one in each]) for each in zip(*parts, strict=True))
    return SparseMatrix.from_coo(rows, columns, values, (cells.size, cells.size))


def jumps(xp: Any, side: int, patch: int = 8) -> SparseMatrix:
    """Makes diffusion in cubes of `patch` cells a side, whose conductivity is 1 or 1e6 at random."""
    count = math.ceil(side / patch)
    of_patches, which = 1e6 ** np.random.default_rng(0).integers(0, 2, (count,) * 3), np.arange(side) // patch
    return diffusion(xp, xp.asarray(of_patches[np.ix_(which, which, which)]))


def anisotropic(xp: Any, side: int, of_axes: Sequence[float] = (1, 1, 1e3)) -> SparseMatrix:
    return diffusion(xp, xp.ones((side,) * 3), of_axes)


def _stiffness(poisson_ratio: float = 0.3) -> Array:
    """Gives that of a trilinear unit cube, by Gauss's rule. Its axes are a corner and a direction, twice."""
    corners, lame = np.array([*itertools.product((0, 1), repeat=3)]), 2 * poisson_ratio / (1 - 2 * poisson_ratio)
    points = 0.5 + (corners - 0.5) / math.sqrt(3)
    factors = np.where(corners, points[:, None], 1 - points[:, None])
    gradients = factors.prod(axis=2, keepdims=True) / factors * (2 * corners - 1)
    pairs = np.einsum("qai,qbj->aibj", gradients, gradients) / 8
    return lame * pairs + pairs.transpose(0, 3, 2, 1) + np.einsum("akbk,ij->aibj", pairs, np.eye(3))


def elastic_cube(xp: Any, side: int) -> tuple[SparseMatrix, Array]:
    """Makes linear elasticity for a cube of side³ free nodes that is clamped at one face, and its rigid-body modes."""
    nodes = xp.arange(-(side**2), side**3, dtype="int32").reshape(side + 1, side, side)  # negative where clamped
    offsets = itertools.product((0, 1), repeat=3)
    corners = xp.stack([nodes[i : side + i, j : side - 1 + j, k : side - 1 + k].ravel() for i, j, k in offsets], axis=1)
    unknowns = (3 * corners[:, :, None] + xp.arange(3, dtype="int32")).reshape(-1, 24)
    entries = xp.broadcast_arrays(unknowns[:, :, None], unknowns[:, None], xp.asarray(_stiffness().reshape(24, 24)))
    is_free = (entries[0] >= 0) & (entries[1] >= 0)
    rows, columns, values = (each[is_free] for each in entries)
    x, y, z = xp.indices((side,) * 3, float).reshape(3, -1)
    modes = xp.zeros((side**3, 3, 6))
    modes[:, :, :3] = xp.eye(3)
    for mode, (first, second) in enumerate(itertools.combinations(range(3), 2), start=3):
        modes[:, first, mode], modes[:, second, mode] = -(x, y, z)[second], (x, y, z)[first]
    return SparseMatrix.from_coo(rows, columns, values, (3 * side**3,) * 2), modes.reshape(-1, 6)
