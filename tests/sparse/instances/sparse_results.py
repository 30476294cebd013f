"""Instances of the kernels that build matrices, and that select their values."""

from plait._backends.shared.matrices.values import longest_span
from plait._kernels import kernel
from tests.sparse.instances.dtypes import (
    C128,
    I32,
    I64,
    INDEX_PAIRS,
    PRODUCTS,
    U8,
    VALUES,
)

_ON_INDICES = ["running_sum", "measure_rows", "expand_rows"]
_ON_INDICES += ["count_entries", "deal_entries", "sort_runs", "merge_runs", "mark_firsts", "keep_firsts"]

INSTANCES = [
    *(kernel("select_values", index, value, y) for index in (I32, I64) for value, _, y in PRODUCTS),
    *(kernel(name, index, value) for name in ("sum_values", "merge_sum") for index in (I32, I64) for value in VALUES),
    *(kernel(name, index) for name in _ON_INDICES for index in (I32, I64)),
    *(
        kernel(name, *indices)
        for name in ("product_pattern", "count_products", "check_compressed", "check_coordinates")
        for indices in INDEX_PAIRS
    ),
    *(
        kernel(name, *indices, value)
        for name in ("product_scatter", "product_rows")
        for indices in INDEX_PAIRS
        for value in VALUES
    ),
    *(kernel("product_values", *indices, value, longest_span(value)) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel("masked_product", *indices, value) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel("entrywise_product", value, has_b) for value in VALUES for has_b in (0, 1)),
    *(kernel("zero_rows", word, 4) for word in (U8, C128)),
    kernel("copy_with_zeros", C128, 8),
]
