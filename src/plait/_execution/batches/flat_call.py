"""x @ A for one matrix and an x with leading axes, which are then only more rows."""

import math
from itertools import pairwise
from typing import Any

from plait._execution.batches.call import BatchCall
from plait._execution.dense_results.call import DenseResultCall
from plait._runtime.arrays import Dense, describe


def has_even_rows(x: Dense) -> bool:
    """Says whether the leading axes merge with the rows. On the host, a copy for that pays."""
    axes = [(extent, stride) for extent, stride in zip(x.shape[:-1], x.strides, strict=False) if extent != 1]
    return all(outer == extent * stride for (_, outer), (extent, stride) in pairwise(axes))


class FlatCall(BatchCall):
    """It runs as an ordinary product, whose prepared kernels are better for that side."""

    def run(self) -> Any:
        (x,), (matrix,) = self.dense.values(), self.matrices
        rows = describe(x.source.reshape(math.prod(x.shape[:-1]), x.shape[-1]), "x")
        call = DenseResultCall(self.operation, (rows, matrix), None, *self.scalars, self.options)
        return call.run().reshape(self.shape)
