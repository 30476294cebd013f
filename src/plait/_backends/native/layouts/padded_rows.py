"""A copy of some columns of X in packed, aligned rows (padded_rows.cu), for kernels that cannot read it as it lies."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from plait._backends.shared.matrices.launches import VectorsLaunch
from plait._kernels import kernel
from plait._problems.dense_results import MultiplyProblem
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.cuda.launch import blocks_for

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


class PaddedRows:
    def __init__(self, gpu: Gpu, problem: MultiplyProblem, row_bytes: int, more_rows: int = 0) -> None:
        """Call while `allocating`. The copy is of the result's type, and `more_rows` of zeros follow it."""
        self._gpu, self._rows, self._dtypes = gpu, problem.shape[1], problem.layouts[:2]
        self._buffer = gpu.xp.zeros((self._rows + more_rows) * row_bytes, np.uint8)
        self.address, self.nbytes = gpu.address(self._buffer), int(self._buffer.nbytes)
        self.strides = row_bytes, problem.layouts.y_dtype.itemsize

    def filling(self, width: int) -> VectorsLaunch:
        """Gives the launch that copies the first `width` columns of its input. Its output is this copy."""
        runs = self.strides[0] // ALIGNMENT
        name = kernel("pad_rows", *self._dtypes)
        return VectorsLaunch(self._gpu, name, blocks_for(self._rows * runs), self._rows, width, runs)
