"""A contraction of two tensors as one batched product of cuBLAS, with copies only where strides force them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._backends.shared.contractions.gemm import Gemm, Product, as_gemm, products
from plait._backends.shared.contractions.gemm_times import copying_seconds, gemm_seconds
from plait._backends.shared.contractions.staging import with_copies
from plait._core.choice import Candidate, Declined
from plait._core.cost_model import SHORTEST_KERNEL_SECONDS
from plait._core.kernel import FunctionKernel, GpuKernel, Strides
from plait._errors import DeviceError, PlaitError
from plait._problems.step import Offers, Step, rounded_up
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.cuda.bindings import nvmath_bindings
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars, sum_dtype
from plait._runtime.numbers.halves import is_half

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

LEAST_SCRATCH = 16 << 10  # with less, cuBLAS's manual allows a product to fail
_DEFAULT_ALGORITHM = -1
_LONG_SUM = 1024


class _Library(NamedTuple):
    api: Any
    handle: int
    lock: threading.Lock  # the handle's stream and workspace are set for each call


@cache
def _open(gpu: Gpu) -> _Library | str:
    try:
        api, _ = nvmath_bindings("cublas", gpu.architecture, lambda api: api.get_property(0))
    except PlaitError as error:
        return str(error)
    try:
        handle = api.create()
    except api.cuBLASError as error:
        return f"cuBLAS does not start on this GPU: {error}"
    api.set_math_mode(handle, api.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
    return _Library(api, handle, threading.Lock())


def offers(step: Step) -> Offers:
    if step.dtype.name not in LIBRARY_CODES:
        return [Declined(f"cuBLAS has no products of {step.dtype}")]
    if not step.has_reuse:
        return [Declined("the step is no product of matrices")]
    later = products(step)
    if not (first := next(later, None)):
        return [Declined("a matrix would have 2^31 rows or columns")]
    if isinstance(library := _open(step.gpu), str):
        return [Declined(library)]
    # More copies may buy a faster product, which only timing can tell.
    found: dict[str, Product | None] = {"gemm": first}
    if first.gemm.batch.extent > step.sizes[3]:  # it loops over a mode
        found["whole gemm"] = next((each for each in later if each.gemm.batch.extent == step.sizes[3]), None)
    if is_half(step.dtype) and first.alignment < ALIGNMENT:
        found["aligned gemm"] = next((each for each in products(step, True) if each.alignment == ALIGNMENT), None)
    most_seconds = (gemm_seconds(step, first) + copying_seconds(step, first)) / 2  # of copying: half of the product's
    return [
        Candidate(name, partial(with_copies, step, each.copies, partial(_gemm_kernel, library)), each is not first)
        for name, each in found.items()
        if each and copying_seconds(step, each) < most_seconds
    ]


def _gemm_kernel(library: _Library, step: Step) -> GpuKernel:
    gemm = as_gemm(step)
    assert gemm
    api, handle, lock = library
    left, right = (1, 0) if gemm.swapped else (0, 1)
    operations = [
        2 if step.tensors[tensor].conjugated else int(matrix.transposed)
        for tensor, matrix in zip((left, right), gemm.matrices, strict=False)
    ]
    code = LIBRARY_CODES[step.dtype.name]
    a, b, c = ((code, each.leading, stride) for each, stride in zip(gemm.matrices, gemm.batch.strides, strict=True))
    scalars = HostScalars(sum_dtype(step.dtype))
    compute = api.ComputeType.COMPUTE_64F if scalars.is_double else api.ComputeType.COMPUTE_32F
    start = handle, *operations, gemm.rows, gemm.columns, gemm.terms, scalars.alpha
    end = *c, gemm.batch.extent, compute, _DEFAULT_ALGORITHM
    scratch_bytes = _scratch_bytes(step, gemm)

    def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        with lock:
            scalars.set(alpha, beta)
            try:
                api.set_stream(handle, stream)  # which also gives the handle its own workspace back
                if scratch_bytes:
                    api.set_workspace(handle, addresses[3], scratch_bytes)
                api.gemm_strided_batched_ex(
                    *start, addresses[left], *a, addresses[right], *b, scalars.beta, addresses[2], *end
                )
            except api.cuBLASError as error:
                raise DeviceError(f"cuBLAS reports {error}") from None

    shape = f"{gemm.rows} x {gemm.terms} x {gemm.columns}" + f", {gemm.batch.extent} times" * (gemm.batch.extent > 1)
    return FunctionKernel(run, f"gemm {shape}", scratch_bytes)


def _scratch_bytes(step: Step, gemm: Gemm) -> int:
    """Sizes the workspace for the parts of a long sum. With no room for the least it is 0, and cuBLAS uses its own."""
    if step.whole_room < LEAST_SCRATCH:
        return 0
    advised = (32 if step.gpu.architecture >= 90 else 4) << 20  # by the manual
    wanted = max(rounded_up(step.bytes_of(2) * min(gemm.terms // 64, 1024)), LEAST_SCRATCH)
    # Only with all that it advises does it take its best kernels for a long sum.
    is_long = gemm.terms >= _LONG_SUM and step.least_seconds > SHORTEST_KERNEL_SECONDS
    return min(advised if is_long else wanted, advised, step.whole_room)
