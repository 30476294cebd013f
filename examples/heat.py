"""Heat flows through a plate that conducts better where it is warm: linear triangles, and implicit steps in time.

The left edge is held at 1 and the right one at 0, and the others are insulated. The mesh, the matrices, the multigrid
levels and the temperatures are all made on the GPU, if there is one, and stay there.
"""

from typing import Any

import numpy as np

import plait
from plait import linalg


def mesh(side: int, xp: Any) -> tuple[Any, Any]:
    """Gives the points of a unit square, on wavy lines, and the corners of its triangles."""
    x, y = xp.indices((side, side)).reshape(2, -1) / (side - 1)
    wave = 0.08 * xp.sin(np.pi * x) * xp.sin(2 * np.pi * y)
    cells = xp.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    triangles = xp.concatenate([cells + xp.array([0, side, side + 1]), cells + xp.array([0, side + 1, 1])])
    return xp.stack([x + wave, y - wave], axis=1), triangles


def temperatures(side: int, steps: int, dt: float, xp: Any) -> tuple[Any, Any]:
    """Gives each point's x, and its temperature after those steps."""
    points, triangles = mesh(side, xp)
    edges = xp.roll(points[triangles], 1, axis=1) - xp.roll(points[triangles], -1, axis=1)  # each faces its corner
    areas = abs(edges[:, 0, 0] * edges[:, 1, 1] - edges[:, 0, 1] * edges[:, 1, 0])[:, None, None] / 2
    stiffness, mass = (edges[:, :, None] * edges[:, None]).sum(axis=3) / (4 * areas), areas / 3 * xp.eye(3)
    rows, columns = xp.repeat(triangles, 3, axis=1).ravel(), xp.tile(triangles, 3).ravel()

    # A held point's row and column keep only their diagonal entry, so its temperature never changes.
    nodes = xp.arange(side**2)
    is_free, T = (nodes >= side) & (nodes < side * (side - 1)), 1.0 * (nodes < side)
    is_kept = (is_free[rows] & is_free[columns]) | (rows == columns)
    K = plait.SparseMatrix.from_coo(rows, columns, stiffness.ravel(), (side**2, side**2))
    A = plait.SparseMatrix.from_coo(rows, columns, (mass + dt * stiffness).ravel() * is_kept, K.shape)
    M = linalg.amg(A)
    with plait.plan(linalg.solve, A, T, method="cg", preconditioner=M) as solver:
        for step in range(steps):
            conduction = (1 + 4 * T[triangles].mean(axis=1))[:, None, None] * stiffness
            K.assemble(conduction.ravel())  # it adds up the triangles' entries, in the order of `from_coo`
            A.assemble((mass + dt * conduction).ravel() * is_kept)
            M.update()
            T += solver(-dt * (K @ T) * is_free)
            if step % 5 == 0:
                print(f"step {step}: mean temperature {float(T.mean()):.4f}, {solver.iterations} iterations")
    return points[:, 0], T


def steady(x: Any) -> Any:
    """In the end, the integral of the conductivity, T + 2 T², falls along a straight line."""
    return ((25 - 24 * x) ** 0.5 - 1) / 4


if __name__ == "__main__":
    if plait.matrix([[1.0]], device="auto").device == "cpu":
        xp, side = np, 80
    else:
        import cupy as xp

        side = 1000
    x, T = temperatures(side, 21, 0.05, xp)
    print(f"{side**2:,} points, within {float(abs(T - steady(x)).max()):.0e} of the steady state")
