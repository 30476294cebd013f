"""A rough model of cuBLAS's time for a step, with its copies. Cycles are those of one multiprocessor."""

from plait._backends.shared.contractions.gemm import Product, copied_bytes
from plait._core.cost_model import COPYING_SHARE
from plait._problems.step import Step, overlapped, rounded_up
from plait._runtime.arrays import ALIGNMENT
from plait._runtime.numbers.halves import is_half

_START_SECONDS, _COPY_SECONDS = 3.5e-6, 2.7e-6
_COPYING_CYCLES = 0.45  # for each element, which sets the time for small ones
_SLOWER_IF_TRANSPOSING = 1.3
_OVER_LEAST_PRODUCTS, _OVER_LEAST_BYTES = 1.15, 1.4
_START_AS_TERMS = 108  # the start and the end of a tile take as long as so many bytes of terms
# Its kernels for halves whose lines do not start on 16 bytes wait for their loads, the longer the shorter those are.
_UNALIGNED_CYCLES, _UNALIGNED_OVER_LEAST_BYTES = 4e-4, 2.4
# It cuts no sum of halves or of a batch into parts, and others into few.
_TERM_CYCLES, _SPLIT_TERM_CYCLES = 20, 1.5


def copying_seconds(step: Step, product: Product) -> float:
    gpu, nbytes = step.gpu, 0.0
    for tensor, order in product.copies.items():
        transposes = order[:1] != step.places_of(tensor)[:1]
        nbytes += copied_bytes(step, (tensor,)) * (_SLOWER_IF_TRANSPOSING if transposes else 1)
    cycles = nbytes / step.dtype.itemsize * _COPYING_CYCLES / gpu.multiprocessors
    moving = max(nbytes / (COPYING_SHARE * gpu.bytes_a_second), cycles / gpu.cycles_a_second)
    return len(product.copies) * _COPY_SECONDS + moving


def gemm_seconds(step: Step, product: Product) -> float:
    gpu, gemm, itemsize = step.gpu, product.gemm, step.dtype.itemsize
    narrow, wide = sorted((gemm.rows, gemm.columns))
    padded = wide * gemm.terms * 1.0
    if narrow > 1:
        tiles = rounded_up(wide, 32 if itemsize == 16 else 64) * rounded_up(narrow, 64 if itemsize == 2 else 32)
        padded = tiles * (gemm.terms + _START_AS_TERMS / itemsize)
    each, over_least_bytes = _OVER_LEAST_PRODUCTS / gpu.products_a_second(step.dtype), _OVER_LEAST_BYTES
    if is_half(step.dtype) and product.alignment < ALIGNMENT:
        each += _UNALIGNED_CYCLES * ALIGNMENT / product.alignment / gpu.multiprocessors / gpu.cycles_a_second
        over_least_bytes = _UNALIGNED_OVER_LEAST_BYTES
    term_cycles = _TERM_CYCLES if gemm.batch.extent > 1 or is_half(step.dtype) else _SPLIT_TERM_CYCLES
    busy = overlapped(
        gemm.batch.extent * padded * each,
        over_least_bytes * step.least_seconds_of_each[1],
        gemm.terms * term_cycles / gpu.cycles_a_second,
    )
    return _START_SECONDS + copying_seconds(step, product) + busy
