"""A batched product of cuBLAS whose extents change with each run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from plait._backends.cublas import _DEFAULT_ALGORITHM, _Library, _open
from plait._backends.cublas.gemm import as_gemm, cheapest_copies
from plait._core.kernel import FunctionKernel, GpuKernel
from plait._errors import DeviceError
from plait._problems.sizes import Sizes
from plait._problems.step import Step
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars, sum_dtype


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
