"""A contraction of two tensors as one batched product of cuBLAS, with copies only where strides force them."""

from __future__ import annotations

from functools import partial

from plait._backends.cublas.product import gemm_kernel
from plait._backends.shared.contractions.gemm import Product, products
from plait._backends.shared.contractions.gemm_times import copying_seconds, gemm_seconds
from plait._backends.shared.contractions.staging import with_copies
from plait._backends.shared.cublas import open_cublas
from plait._core.choice import Candidate, Declined
from plait._problems.step import Offers, Step
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.contraction_types import LIBRARY_CODES
from plait._runtime.numbers.halves import is_half


def offers(step: Step) -> Offers:
    if step.dtype.name not in LIBRARY_CODES:
        return [Declined(f"cuBLAS has no products of {step.dtype}")]
    if not step.has_reuse:
        return [Declined("the step is no product of matrices")]
    later = products(step)
    if not (first := next(later, None)):
        return [Declined("a matrix would have 2^31 rows or columns")]
    if isinstance(library := open_cublas(step.gpu, step.dtype), str):
        return [Declined(library)]
    # More copies may buy a faster product, which only timing can tell.
    found: dict[str, Product | None] = {"gemm": first}
    if first.gemm.batch.extent > step.sizes[3]:  # it loops over a mode
        found["whole gemm"] = next((each for each in later if each.gemm.batch.extent == step.sizes[3]), None)
    if is_half(step.dtype) and first.alignment < ALIGNMENT:
        found["aligned gemm"] = next((each for each in products(step, True) if each.alignment == ALIGNMENT), None)
    most_seconds = (gemm_seconds(step, first) + copying_seconds(step, first)) / 2  # of copying: half of the product's
    return [
        Candidate(name, partial(with_copies, step, each.copies, partial(gemm_kernel, library)), each is not first)
        for name, each in found.items()
        if each and copying_seconds(step, each) < most_seconds
    ]
