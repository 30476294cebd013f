"""Generated matrices. `SUITE` has ten families that users bring, each at size 1 many times an H100's L2 cache.

A generator takes an array module (NumPy or CuPy) and `size`, a factor on the number of rows.
Of those only `poisson7` and `heisenberg` have few distinct values, as they do in real use.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from plait._matrix.matrix import SparseMatrix
from plait._ops.entries.constructors import diags, eye
from plait._ops.entries.stacking import kron
from plait._runtime.arrays import Array


def _with_random_values(xp: Any, rows: Array, cols: Array, shape: tuple[int, int]) -> SparseMatrix:
    return SparseMatrix.from_coo(rows, cols, xp.random.default_rng(7).random(rows.size) + 0.5, shape)


def _grid_edges(xp: Any, side: int, offsets: Sequence[tuple[int, ...]]) -> tuple[Array, Array]:
    node = xp.arange(side**3, dtype="int32")
    position = (node // side**2, node // side % side, node % side)
    rows, cols = [], []
    for offset in offsets:
        inside = xp.ones(node.size, dtype=bool)
        for axis, step in zip(position, offset, strict=True):
            inside &= (axis + step >= 0) & (axis + step < side)
        rows.append(node[inside])
        cols.append(node[inside] + (offset[0] * side + offset[1]) * side + offset[2])
    return xp.concatenate(rows), xp.concatenate(cols)


_CUBE = list(itertools.product((-1, 0, 1), repeat=3))


def poisson7(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a constant-coefficient Laplacian on a 3-D grid."""
    side = round(200 * size ** (1 / 3))
    rows, cols = _grid_edges(xp, side, [o for o in _CUBE if sum(map(abs, o)) <= 1])
    return SparseMatrix.from_coo(rows, cols, xp.where(rows == cols, 6.0, -1.0), (side**3, side**3))


def convection(xp: Any, size: float = 1.0, peclet: float = 0.1, dimensions: int = 3) -> SparseMatrix:
    """Makes upwind differences for diffusion in a flow along a grid's diagonal, with a cell's Péclet number."""
    side, device = round((8e6 * size) ** (1 / dimensions)), "cpu" if xp.__name__ == "numpy" else "cuda"
    whole = line = diags([-1 - peclet, 2 + peclet, -1.0], [-1, 0, 1], (side, side)).to(device)
    for _ in range(dimensions - 1):
        whole = kron(whole, eye(side, device=device)) + kron(eye(whole.shape[0], device=device), line)
    return whole


def stencil27(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a variable-coefficient 27-point stencil."""
    side = round(128 * size ** (1 / 3))
    return _with_random_values(xp, *_grid_edges(xp, side, _CUBE), (side**3, side**3))


def elasticity(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a matrix of hexahedral finite elements with three unknowns a node, so of dense 3x3 blocks."""
    side = round(64 * size ** (1 / 3))
    rows, cols = _grid_edges(xp, side, _CUBE)
    block = list(itertools.product(range(3), repeat=2))
    rows = xp.concatenate([3 * rows + i for i, _ in block])
    cols = xp.concatenate([3 * cols + j for _, j in block])
    return _with_random_values(xp, rows, cols, (3 * side**3, 3 * side**3))


def mesh(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes an unstructured 3-D mesh: irregular neighbours, numbered with locality but in no grid order."""
    side = round(150 * size ** (1 / 3))
    random = xp.random.default_rng(1)
    rows, cols = _grid_edges(xp, side, _CUBE)
    keep = (rows < cols) & (random.random(rows.size) < 0.55)
    node = xp.arange(side**3)
    number = xp.argsort(xp.argsort(node + 2000 * random.random(node.size)))
    rows, cols = number[rows[keep]], number[cols[keep]]
    rows, cols = xp.concatenate([rows, cols, node]), xp.concatenate([cols, rows, node])
    return _with_random_values(xp, rows, cols, (node.size, node.size))


def road(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a road network: two or three neighbours a node, and some rows empty."""
    side = round(4000 * math.sqrt(size))
    node = xp.arange(side * (side - 1))
    random = xp.random.default_rng(2)
    east, south = (node[random.random(node.size) < 0.62] for _ in range(2))
    rows, cols = xp.concatenate([east, south]), xp.concatenate([east + 1, south + side])
    return _with_random_values(xp, xp.concatenate([rows, cols]), xp.concatenate([cols, rows]), (side**2, side**2))


def social(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a power-law graph (R-MAT with Graph500's parameters), with its vertices in random order."""
    scale = 22 + round(math.log2(size))
    random = xp.random.default_rng(3)
    rows, cols = (xp.zeros(16 << scale, dtype="int32") for _ in range(2))
    for _ in range(scale):
        draw = random.random(rows.size)
        rows = 2 * rows + (draw >= 0.76)
        cols = 2 * cols + (((draw >= 0.57) & (draw < 0.76)) | (draw >= 0.95))
    number = xp.argsort(random.random(1 << scale))
    return _with_random_values(xp, number[rows], number[cols], (1 << scale, 1 << scale))


def uniform(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a matrix with uniformly random columns, which has no locality at all."""
    n = round(2_000_000 * size)
    random = xp.random.default_rng(4)
    return _with_random_values(xp, random.integers(0, n, 24 * n), random.integers(0, n, 24 * n), (n, n))


def heisenberg(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes the Hamiltonian of a periodic spin-1/2 chain in its zero-magnetisation sector."""
    sites = 24 + round(math.log2(size))
    states = xp.arange(1 << sites, dtype="int32")
    states = states[sum((states >> i) & 1 for i in range(sites)) == sites // 2]
    index = xp.arange(states.size)
    rows, cols, diagonal = [], [], xp.zeros(states.size)
    for i in range(sites):
        j = (i + 1) % sites
        differ = ((states >> i) ^ (states >> j)) & 1 == 1
        diagonal += xp.where(differ, -0.25, 0.25)
        rows.append(index[differ])
        cols.append(xp.searchsorted(states, states[differ] ^ (1 << i | 1 << j)))
    values = xp.concatenate([xp.full(sum(r.size for r in rows), 0.5), diagonal])
    return SparseMatrix.from_coo(
        xp.concatenate([*rows, index]), xp.concatenate([*cols, index]), values, (states.size, states.size)
    )


def circuit(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes a circuit: short local rows, and a few supply nets whose rows and columns touch a tenth of all nodes."""
    n = round(5_000_000 * size)
    random = xp.random.default_rng(5)
    node = xp.arange(n)
    near = random.integers(0, n, 3 * n)
    rows = xp.concatenate([near, xp.repeat(xp.arange(8) * (n // 8), n // 10)])
    cols = xp.concatenate([(near + random.integers(1, 400, near.size)) % n, random.integers(0, n, 8 * (n // 10))])
    return _with_random_values(xp, xp.concatenate([rows, cols, node]), xp.concatenate([cols, rows, node]), (n, n))


def wide_lp(xp: Any, size: float = 1.0) -> SparseMatrix:
    """Makes set-covering constraints: few rows, each with thousands of entries."""
    m, n = round(16_000 * size), round(4_000_000 * size)
    random = xp.random.default_rng(6)
    cols = xp.repeat(xp.arange(n), 10)
    rows = (cols * m // n + random.integers(0, max(m // 20, 1), cols.size)) % m
    return _with_random_values(xp, rows, cols, (m, n))


SUITE = {
    make.__name__: make
    for make in (poisson7, stencil27, elasticity, mesh, road, social, uniform, heisenberg, circuit, wide_lp)
}
