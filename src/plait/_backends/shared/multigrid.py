"""What multigrid's two back ends take and give. Their `multigrid` packages have the same functions."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array

# These are in multigrid/nodes.cuh too.
MOST_NEIGHBOURS = (
    1024  # of a node that joins others; with more it starts an aggregate, and its row of P is not smoothed
)
COUPLED = 1.1  # of a diagonal entry, that its row must sum to; the smoother alone serves the other rows
SAME_SIGN = 0.05  # the weight of a real entry with the diagonal's sign, as stretched elements have along them
ROOT = 1 << 30  # the key of a node that starts an aggregate; other keys are below it
DEPENDENT = 1e-9  # what is left of a near-null vector in an aggregate, when it only repeats the earlier ones there


class BlockMatrix(NamedTuple):
    """`pattern` has an entry for each block. A block row's unknowns are a node.

    On a GPU the values are in the order of the plain CSR matrix, and on the host their shape is (entries, *block).
    """

    pattern: Pattern
    block: tuple[int, int]
    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape[0] * self.block[0], self.pattern.shape[1] * self.block[1]


class Diagonal(NamedTuple):
    """A row is void if its diagonal entry is within the noise that is given for it, or else if it has only zeros."""

    inverse: Array  # zero for a void row
    sizes: Array
    sums: Array  # of each row's magnitudes
    scales: Array  # that bring the diagonal to 1 from both sides; zero for a row that is not `COUPLED`
    bound: float  # Gershgorin's, for A over its diagonal; not finite if that is not
    may_narrow: bool  # whether a cycle gains by reading the matrix in single precision, and that resolves it


class Aggregates(NamedTuple):
    of_nodes: Array  # -1 for a node that is in none
    total: int


class Tentative(NamedTuple):
    """A node's block of the tentative prolongator is its rows of `modes` times its aggregate's `factors`.

    Both are in double precision. Both are None where the constant is the only mode; a block is then 1.
    """

    aggregates: Aggregates
    modes: Array
    factors: Array

    @property
    def width(self) -> int:
        return 1 if self.modes is None else self.modes.shape[1]


class Kind(IntEnum):
    """These are the steps of a cycle, as in cycle.cu. W is the diagonal matrix of the `weights`."""

    PRODUCT = 0  # y = A x
    ADD = 1  # y += factor A x
    RESIDUAL = 2  # y = b - A x
    SWEEP = 3  # y = x + factor W (b - A x)
    TWO_SWEEPS = 4  # a sweep whose x is `first` W b, which a sweep from zero gives


class Step(NamedTuple):
    kind: Kind
    a: BlockMatrix
    x: Array
    y: Array
    b: Array = None
    weights: Array = None  # of the type of A
    factor: float = 1.0
    first: float = 0.0
