"""Sparse products and contractions over the ranks of an MPI job, started with `mpiexec -n N python ...`.

Every rank of the communicator makes the same calls in the same order. What fails on one rank raises on all.
"""

from plait.distributed._einsum.einsum import einsum
from plait.distributed._matrix.matrix import DistributedMatrix, matrix, multiply
from plait.distributed._matrix.partition import share

__all__ = ["DistributedMatrix", "einsum", "matrix", "multiply", "share"]


def __dir__() -> list[str]:
    return __all__
