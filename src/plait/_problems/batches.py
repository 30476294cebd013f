"""The problems on a pattern whose values, like all other operands, come with each run and have leading axes.

Each operand is a *stack*: a matrix for each member of the batch. Values and vectors are one column. On a GPU, a kernel
gets a stride for each axis, which is 0 where the operand is broadcast. On the host it gets broadcast arrays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from plait._matrix.pattern import Pattern
from plait._problems.base import MatrixProblem
from plait._runtime.arrays import Array, DType
from plait._runtime.devices import device_name


@dataclass(frozen=True, eq=False)
class BatchProblem(MatrixProblem):
    pattern: Pattern
    order: Array | None  # where each entry's value is stored. On the host the values come in the pattern's order.
    batch: tuple[int, ...]
    width: int  # of the dense operands
    dtypes: tuple[DType, ...]  # of the inputs and the result
    variant: str
    deterministic: bool

    dense_places: ClassVar[tuple[int, ...]] = ()  # of the inputs that have that width
    gives_values: ClassVar[bool] = True

    @property
    def members(self) -> int:
        return math.prod(self.batch)

    @property
    def is_extreme(self) -> bool:
        return self.variant in ("max", "min")

    def __str__(self) -> str:
        (rows, columns), variant = self.pattern.shape, f" ({self.variant})" if self.variant else ""
        return (
            f"a {self.name}{variant} on {device_name(self.place.device)}, where A is {rows} x {columns} with "
            f"{self.pattern.nnz} entries, the leading axes are {self.batch}, the width is {self.width} and the result "
            f"is {self.dtypes[-1]}"
        )


class BatchProductProblem(BatchProblem):
    """alpha A X + beta Y, of the values and X. The variant is how a row's terms are reduced, maybe "conjugated"."""

    name = "product with leading axes or a reduction"
    dense_places, gives_values = (1,), False


class BatchSampledProblem(BatchProblem):
    """alpha U W.T + beta C, at the entries."""

    name = "sampled product with leading axes"
    dense_places = 0, 1


class ChosenProductProblem(BatchProblem):
    """W Z over the terms of A X that gave its maximum or minimum. The inputs are A's values, X, that result, W's and Z.

    In the variant "transposed" it is W.T Z, and the pattern is the transposed one.
    """

    name = "gradient of a maximum"
    dense_places, gives_values = (1, 2, 4), False


class ChosenSampledProblem(BatchProblem):
    """U W.T at the entries, over those terms. The inputs are A's values, X, the maximum or minimum, U and W."""

    name = "gradient of a maximum's values"
    dense_places = 1, 2, 3, 4


class SampledAddProblem(BatchProblem):
    """u[i] + v[j] at each entry (i, j)."""

    name = "sampled sum"


class SoftmaxProblem(BatchProblem):
    name = "softmax"


class SoftmaxGradientProblem(BatchProblem):
    """p * (g - the row's sum of p * g), of two arrays of values in the pattern's order."""

    name = "gradient of a softmax"
