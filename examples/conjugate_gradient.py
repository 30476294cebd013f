"""Conjugate gradients on a Poisson problem, with and without preconditioners, on a GPU if there is one."""

import numpy as np

import plait
from plait import linalg


def poisson(side: int, device: str) -> plait.SparseMatrix:
    line = plait.diags([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side)).to(device)
    identity = plait.eye(side, device=device)
    return plait.kron(line, identity) + plait.kron(identity, line)


if __name__ == "__main__":
    A = poisson(100, "auto")
    b = np.ones(A.shape[0])
    for M in (None, linalg.chebyshev(A), linalg.ic0(A)):
        with plait.plan(linalg.solve, A, b, method="cg", preconditioner=M) as solver:
            residual = abs(A @ solver(b) - b).max()
            print(f"{solver.iterations} iterations, largest residual {residual:.1e}: {M.explain() if M else 'plain'}")
