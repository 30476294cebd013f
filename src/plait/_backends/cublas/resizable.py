"""A batched product of cuBLAS whose extents change with each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from plait._backends.cublas import _DEFAULT_ALGORITHM, _Library, _open
from plait._backends.shared.contractions.gemm import as_gemm, cheapest_copies
from plait._core.kernel import FunctionKernel, GpuKernel
from plait._errors import DeviceError
from plait._problems.sizes import Sizes
from plait._problems.step import Step, rounded_up, volume
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars, sum_dtype
from plait._runtime.numbers.halves import is_half

_TILE = 64, 32, 16  # rows, columns and terms, to which cuBLAS pads a product
_SECONDS_A_TERM = 2e-8  # of one block


def lost_seconds(step: Step) -> list[tuple[float, int]]:
    """Estimates how much longer than it need a product takes, as weights and the sizes that they multiply."""
    rows, columns, terms, batches = map(volume, step.groups)
    padded = [
        rounded_up(length, tile) if length > 1 else 1
        for length, tile in zip((max(rows, columns), min(rows, columns), terms), _TILE, strict=True)
    ]
    excess = math.prod(padded) / (rows * columns * terms) - 1
    losses = [(excess / step.gpu.products_a_second(step.dtype), volume(step.modes))]
    has_few_tiles = batches * padded[0] * padded[1] < step.gpu.multiprocessors * _TILE[0] * _TILE[1]
    if has_few_tiles and (batches > 1 or is_half(step.dtype)):  # it cuts no such sum into parts
        losses.append((_SECONDS_A_TERM, terms))
    return losses


def resizable_gemm(step: Step) -> tuple[dict[int, list[int]], Callable[[Step, Sizes], GpuKernel]] | None:
    """Gives the copies that the step needs, and a function that builds its kernel on them; or None, to decline."""
    if (copies := cheapest_copies(step)) is None or isinstance(library := _open(step.gpu), str):
        return None
    return copies, partial(_gemm_kernel, library)


def _gemm_kernel(library: _Library, step: Step, sizes: Sizes) -> GpuKernel:
    gemm = as_gemm(step)
    assert gemm
    api, handle, lock = library
    left, right = (1, 0) if gemm.swapped else (0, 1)
    first, second = (
        2 if step.tensors[tensor].conjugated else int(matrix.transposed)
        for tensor, matrix in zip((left, right), gemm.matrices, strict=False)
    )
    code, scalars = LIBRARY_CODES[step.dtype.name], HostScalars(sum_dtype(step.dtype))
    compute = int(api.ComputeType.COMPUTE_64F if scalars.is_double else api.ComputeType.COMPUTE_32F)
    leading = [matrix.leading for matrix in gemm.matrices]
    pick = sizes.picker([gemm.rows, gemm.columns, gemm.terms, *leading, *gemm.batch.strides, gemm.batch.extent])

    def run(addresses: Sequence[int], strides: Any, alpha: Any, beta: Any, stream: int) -> None:
        rows, columns, terms, lead_a, lead_b, lead_c, jump_a, jump_b, jump_c, batches = pick(strides)
        with lock:
            scalars.set(alpha, beta)
            try:
                api.set_stream(handle, stream)  # which also gives the handle its own workspace back
                api.gemm_strided_batched_ex(
                    handle, first, second, rows, columns, terms, scalars.alpha,
                    addresses[left], code, lead_a, jump_a, addresses[right], code, lead_b, jump_b, scalars.beta,
                    addresses[2], code, lead_c, jump_c, batches, compute, _DEFAULT_ALGORITHM,
                )  # fmt: skip
            except api.cuBLASError as error:
                raise DeviceError(f"cuBLAS reports {error}") from None

    return FunctionKernel(run)
