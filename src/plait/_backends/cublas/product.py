"""The call of cuBLAS's batched product, on a step that needs no copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.shared.contractions.gemm import as_gemm
from plait._backends.shared.cublas import ADJOINT, DEFAULT_ALGORITHM, Cublas, advised_scratch
from plait._core.cost_model import SHORTEST_KERNEL_SECONDS
from plait._core.kernel import FunctionKernel, GpuKernel
from plait._problems.sizes import Sizes
from plait._problems.step import Step, rounded_up
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars, accumulator_dtype

LEAST_SCRATCH = 16 << 10  # with less, cuBLAS's manual allows a product to fail
_LONG_SUM = 1024


def gemm_kernel(library: Cublas, step: Step, sizes: Sizes | None = None) -> GpuKernel:
    """With `sizes`, each run gets its extents in the place of the strides, and cuBLAS uses its own workspace."""
    gemm = as_gemm(step)
    assert gemm
    api, handle = library.api, library.handle
    left, right = (1, 0) if gemm.swapped else (0, 1)
    first, second = (
        ADJOINT if step.tensors[tensor].conjugated else int(matrix.transposed)
        for tensor, matrix in zip((left, right), gemm.matrices, strict=False)
    )
    code, scalars = LIBRARY_CODES[step.dtype.name], HostScalars(accumulator_dtype(step.dtype))
    compute = library.compute_type(scalars)
    leading = [matrix.leading for matrix in gemm.matrices]
    numbers = gemm.rows, gemm.columns, gemm.terms, *leading, *gemm.batch.strides, gemm.batch.extent
    pick, scratch_bytes = (sizes.picker(numbers), 0) if sizes else (None, _scratch_bytes(step, gemm.terms))

    def multiply(addresses: Sequence[int], strides: Any, alpha: Any, beta: Any) -> None:
        rows, columns, terms, lead_a, lead_b, lead_c, jump_a, jump_b, jump_c, batches = (
            pick(strides) if pick else numbers
        )
        scalars.set(alpha, beta)
        api.gemm_strided_batched_ex(
            handle, first, second, rows, columns, terms, scalars.alpha,
            addresses[left], code, lead_a, jump_a, addresses[right], code, lead_b, jump_b, scalars.beta,
            addresses[2], code, lead_c, jump_c, batches, compute, DEFAULT_ALGORITHM,
        )  # fmt: skip

    def run(addresses: Sequence[int], strides: Any, alpha: Any, beta: Any, stream: int) -> None:
        scratch = (addresses[3], scratch_bytes) if scratch_bytes else None
        library.queue(stream, scratch, multiply, addresses, strides, alpha, beta)

    shape = f"{gemm.rows} x {gemm.terms} x {gemm.columns}" + f", {gemm.batch.extent} times" * (gemm.batch.extent > 1)
    return FunctionKernel(run, f"gemm {shape}", scratch_bytes)


def _scratch_bytes(step: Step, terms: int) -> int:
    """Sizes the workspace for the parts of a long sum. With no room for the least it is 0, and cuBLAS uses its own."""
    if step.whole_room < LEAST_SCRATCH:
        return 0
    advised = advised_scratch(step.gpu)
    wanted = max(rounded_up(step.bytes_of(2) * min(terms // 64, 1024)), LEAST_SCRATCH)
    # Only with all that it advises does it take its best kernels for a long sum.
    is_long = terms >= _LONG_SUM and step.least_seconds > SHORTEST_KERNEL_SECONDS
    return min(advised if is_long else wanted, advised, step.whole_room)
