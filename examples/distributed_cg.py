"""Conjugate gradients on a 3-D Poisson problem, of which each rank builds only its own rows.

mpiexec -n 4 python -m mpi4py examples/distributed_cg.py [SIDE] [DEVICE]
"""

import sys
from typing import Any

import numpy as np
import scipy.sparse
from mpi4py import MPI

from plait import distributed, linalg


def poisson_rows(side: int, own: slice) -> Any:
    nodes = np.arange(own.start, own.stop)
    rows, columns = [nodes], [nodes]
    for stride in (1, side, side**2):
        for step, edge in (-stride, 0), (stride, side - 1):
            inside = nodes[nodes // stride % side != edge]
            rows.append(inside)
            columns.append(inside + step)
    row, column = np.concatenate(rows), np.concatenate(columns)
    values = np.where(row == column, 6.0, -1.0)
    return scipy.sparse.csr_array((values, (row - own.start, column)), shape=(len(nodes), side**3))


def ones_on(device: str, count: int) -> Any:
    if device == "cpu":
        return np.ones(count)
    import cupy

    cupy.cuda.Device(int(device.removeprefix("cuda:"))).use()
    return cupy.ones(count)


if __name__ == "__main__":
    side, device = int(sys.argv[1]) if sys.argv[1:] else 50, sys.argv[2] if sys.argv[2:] else "auto"
    own = distributed.share(side**3)
    A = distributed.matrix(poisson_rows(side, own), device=device)
    b = A @ ones_on(A.device, own.stop - own.start)
    x, info = linalg.cg(A, b, rtol=1e-10, M=linalg.ic0(A))  # each rank factorises its own block
    error = A.comm.allreduce(float(abs(x - 1).max()) if len(x) else 0.0, MPI.MAX)
    if A.comm.rank == 0:
        print(f"{A.comm.size} ranks, the first on {A.device}: info {info}, largest error {error:.1e}")
